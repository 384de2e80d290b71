import signal

import pytest

from tests.support.commands import assert_exits, invoke, rows_of
from tests.support.faults import ENDLESS, ONCE, background, leftovers, runner_pid, wait_until
from tests.support.stf import TOKEN, Stf

LEASE = "POST /user/devices"


@pytest.fixture
def stf(adb, phone, tmp_path, monkeypatch):
    adb("connect", phone.address)
    with Stf(phone.address, tmp_path) as farm:
        pool = f'[pools.farm]\nkind = "stf"\nurl = "{farm.url}"\nlease_s = 3'
        (tmp_path / "deploykit.toml").write_text(pool)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("STF_TOKEN", TOKEN)
        yield farm


def test_a_free_matching_device_is_leased_used_and_released(stf, tiny, tmp_path):
    stf.add("absent", present=False)
    stf.add("taken", owner={"name": "ci"})
    stf.add("old", abi="armeabi-v7a")
    stf.add("a b/é")
    stf.refusals = {"GET /devices": [503], LEASE: [403, 504]}
    result = invoke("push-and-bench", tiny, "--pool", "farm", "--verbose", "-o", "run")
    assert result.exit_code == 0, result.output
    assert [(it["device"]["id"], it["status"]) for it in rows_of(tmp_path / "run")] == [
        ("farm:a b/é", "ok")
    ]
    assert (stf.owned, stf.calls.count(LEASE)) == (set(), 3)
    written = b"".join(it.read_bytes() for it in (tmp_path / "run").rglob("*") if it.is_file())
    assert TOKEN.encode() not in written + result.output.encode()


def test_a_device_is_given_back_without_the_model_or_its_inputs(stf, phone, tiny):
    stf.add("one")
    with phone.connect() as shell:
        shell.shell(f"mkdir -p {shell.root}; chmod 777 {shell.root}")
        shell.shell(f"rm -rf {shell.root}/store/*/model {shell.root}/store/*/*input*")
        assert_exits(invoke("push-and-bench", tiny, "--pool", "farm", *ONCE), 0, "the model")
        left = shell.shell(f"ls {shell.root}/store/*").output.split()
        assert "runner" in left
        assert not [name for name in left if name == "model" or "input" in name]
        assert shell.shell(f"stat -c %a {shell.root}").output.strip() == "700"


def test_a_device_that_proves_to_be_another_is_given_back(stf, tiny, tmp_path):
    stf.add("one")
    (tmp_path / "new.toml").write_text('abi = "arm64"\nfeatures = ["i8mm"]')
    assert_exits(
        invoke("push-and-bench", tiny, "--pool", "farm", "--target", "new.toml"), 3, "needs i8mm"
    )
    assert (stf.owned, stf.calls.count(LEASE)) == (set(), 1)


@pytest.mark.parametrize(
    ("model", "manufacturer"),
    [("Pixel 6", "GOOGLE"), (" phone", "VIRTUAL"), (" phone", "ACME")],
    ids=["another model", "manufacturer stripped", "brand stripped"],
)
def test_a_model_is_found_although_stf_strips_its_brand(model, manufacturer, stf, tiny, tmp_path):
    """STF's makeIdentity cuts off either prefix, and prints the manufacturer in capitals."""
    stf.add("one", model=model, manufacturer=manufacturer)
    (tmp_path / "mine.toml").write_text('abi = "arm64"\nmatch.model = "Virtual phone"')
    result = invoke("push-and-bench", tiny, "--pool", "farm", "--target", "mine.toml", *ONCE)
    fits = model == " phone"
    assert_exits(result, 0 if fits else 3)
    assert stf.calls.count(LEASE) == fits


def test_waits_are_bounded_and_a_token_is_never_shown(stf, tiny, monkeypatch):
    def run():
        return invoke("push-and-bench", tiny, "--pool", "farm", "--wait", "1", "--verbose")

    stf.add("taken", using=True)
    assert_exits(run(), 3, "stayed busy for 1 s")
    stf.refusals = {"GET /devices": [503] * 99}
    assert_exits(run(), 3, "503")
    monkeypatch.setenv("STF_TOKEN", "wrong-token")
    refused = run()
    assert_exits(refused, 3, "401", "Check the token in STF_TOKEN")
    assert "wrong-token" not in refused.output
    monkeypatch.delenv("STF_TOKEN")
    assert_exits(invoke("push-and-bench", tiny, "--pool", "farm"), 2, "STF_TOKEN")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_job_releases_its_lease(number, stf, phone, heavy):
    def as_at_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    stf.add("one")
    arguments = (heavy, "--pool", "farm", *ENDLESS)
    with phone.connect() as shell, background(*arguments, preexec_fn=as_at_a_terminal) as job:
        wait_until(lambda: runner_pid(shell))
        wait_until(lambda: stf.calls.count(f"{LEASE}/one/remoteConnect") > 2)  # Kept alive.
        job.send_signal(number)
        assert job.wait(60) == 128 + number
        assert (stf.owned, leftovers(shell)) == (set(), [])


def test_a_lease_lost_mid_run_fails_its_row(stf, phone, heavy, tmp_path):
    stf.add("one")
    with (
        phone.connect() as shell,
        background(heavy, "--pool", "farm", *ENDLESS, "-o", "run") as job,
    ):
        wait_until(lambda: runner_pid(shell))
        stf.owned.clear()
        assert job.wait(60) == 3
        assert leftovers(shell) == []
    (row,) = rows_of(tmp_path / "run")
    assert (row["status"], row["error"].splitlines()[0]) == (
        "device_failed",
        "farm:one: the lease was lost.",
    )
