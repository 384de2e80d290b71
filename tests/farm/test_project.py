import os
from xml.etree import ElementTree

import pytest

from tests.support.commands import assert_exits, invoke, rows_of

TARGETS = ["arm64-dotprod", "arm64-baseline", "arm32-neon"]


def test_a_bare_command_takes_two_models_to_three_targets(
    tiny, heavy, phone, tmp_path, monkeypatch
):
    (tmp_path / "pyproject.toml").write_text(
        f"""[tool.deploykit]
        targets = {TARGETS}
        pool = "virtual"
        budgets.instructions = 50_000_000
        [[tool.deploykit.models]]
        path = '{os.path.relpath(tiny, tmp_path)}'
        [[tool.deploykit.models]]
        path = '{heavy}'
        target_budgets.arm32-neon.instructions = 1000"""
    )
    monkeypatch.chdir(tmp_path)
    assert_exits(invoke("push-and-bench", "-o", "run"), 1, "1 over budget, of 6")
    rows = rows_of(tmp_path / "run")
    assert [(it["target"], it["name"]) for it in rows] == [
        (it, name) for it in TARGETS for name in ("tiny", "heavy")
    ]
    assert [it["abi"] for it in rows[::2]] == ["arm64-v8a", "arm64-v8a", "armeabi-v7a"]
    (failed,) = ElementTree.parse("run/junit.xml").findall(".//failure/..")
    assert failed.get("name") == "heavy (arm32-neon, 1 thread) on virtual:cortex-a53"
    assert (tmp_path / "run/report.html").read_text().count("<section>") == 3


def test_shards_cover_the_targets_once_and_merge(tiny, tmp_path):
    for name, limit in (("a", 9), ("b", 1e-6)):
        (tmp_path / f"{name}.toml").write_text(f'extends = "host"\nbudgets.size_mb = {limit}')
    bench = "bench = { threads = 1, rounds = 1 }"
    project = f"""models = '{tiny}'\ntargets = ["b.toml", "a.toml"]\ndevices = "host"\n{bench}"""
    (tmp_path / "deploykit.toml").write_bytes(
        b"\xef\xbb\xbf" + project.replace("\n", "\r\n").encode()
    )
    shards = [tmp_path / str(it) for it in (1, 2, 3)]
    codes = [
        invoke(
            "push-and-bench", "--project", tmp_path, "--shard", f"{it.name}/3", "-o", it
        ).exit_code
        for it in shards
    ]
    assert codes == [0, 1, 0]
    assert_exits(
        invoke("merge", *shards, shards[0], "-o", tmp_path / "all"), 1, "1 over budget, of 2"
    )
    for row, target in zip(rows_of(tmp_path / "all"), "ab", strict=True):
        assert row["target"] == target
        assert (tmp_path / "all" / row["artifact"] / "model.pte").is_file()


def test_a_resumed_run_is_judged_by_the_budgets_of_today(tiny, tmp_path):
    def resume(limit):
        bench = "bench = { threads = 1, rounds = 1, warmup = 0, iterations = 2 }"
        project = f"models = '{tiny}'\ndevices = 'host'\nbudgets.size_mb = {limit}\n{bench}"
        (tmp_path / "deploykit.toml").write_text(project)
        return invoke("push-and-bench", "--project", tmp_path, "--resume", "-o", tmp_path / "run")

    assert_exits(resume(9), 0, "Measuring")
    assert_exits(resume(1e-6), 1, "Keeping the earlier result", "over budget")
    assert_exits(resume(9), 0, "Keeping the earlier result")


def test_an_adb_servers_devices_are_matched_to_targets(adb, phone, baseline_phone, tiny, tmp_path):
    for it in (baseline_phone, phone):
        adb("connect", it.address)
    server = f"127.0.0.1:{os.environ['ANDROID_ADB_SERVER_PORT']}"
    (tmp_path / "p.toml").write_text(f'[pools.lab]\nkind = "adb"\nserver = "{server}"')
    targets = ("--target", "arm64-dotprod", "--target", "pixel-8", "--no-profile")
    pool = ("--project", tmp_path / "p.toml", "--pool", "lab", "-o", tmp_path / "run")
    assert_exits(
        invoke("push-and-bench", tiny, *targets, *pool), 3, "no device fits target pixel-8"
    )
    seen = [(it["device"]["id"], it["status"]) for it in rows_of(tmp_path / "run")]
    assert seen == [(phone.address, "ok"), ("lab", "device_failed")]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "No model is named"),
        ('model = "a.py"', "did you mean 'models'"),
        ('[[models]]\npath = "MODEL"\nbudget.size_mb = 1', "did you mean 'budgets'"),
        ('models = "MODEL"\n[pools.lab]\nkind = "stf"\ntoken = "x"', "did you mean 'token_env'"),
        ('models = "MODEL"\npool = "lab"', "There is no pool 'lab'"),
        ('models = "absent.py"', "absent.py does not exist"),
        (
            'targets = "host"\n[[models]]\npath = "MODEL"\ntargets = "hots"',
            "names the target 'hots'",
        ),
        ("format = 2", "newer deploykit"),
    ],
)
def test_a_bad_project_is_refused_with_its_cause(text, said, tiny, tmp_path):
    (tmp_path / "deploykit.toml").write_text(text.replace("MODEL", str(tiny)))
    assert_exits(invoke("push-and-bench", "--project", tmp_path), 2, said)
