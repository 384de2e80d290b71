"""`deploykit doctor --device`, and replays of the files that it writes.

To turn a bug report into a test, put its file into recordings/ and correct the file's `report`.
"""

import json
from importlib import metadata
from pathlib import Path

import pytest

import deploykit
from deploykit.devices.runner import bundle
from tests.support.android import BATTERY
from tests.support.commands import assert_exits, invoke
from tests.support.faults import leftovers

RECORDINGS = Path(__file__).with_name("recordings")
STAGED = RECORDINGS / "staged-android.json"


def report(diagnosis):
    return {check.name: f"{check.status}: {check.text}" for check in diagnosis.checks}


@pytest.fixture
def replay(tmp_path):
    """Judges the staged phone's recording after `change` has edited it."""

    def judged(change):
        content = json.loads(STAGED.read_text())
        change(content)
        (tmp_path / "changed.json").write_text(json.dumps(content))
        return invoke("doctor", "--replay", tmp_path / "changed.json")

    return judged


def test_a_phone_is_tested_restored_and_recorded_without_its_serials(android, tmp_path):
    android.set_properties(ro_serialno="R5CT90XYZAB", ro_product_model="Testa R5CT90XYZAB")
    android.write({"/android/battery": BATTERY.format(level=80) + "  Battery QR: GH43-0512A\n"})
    file = tmp_path / "testa.json"
    result = invoke("doctor", "--device", android.address, "-o", file)
    assert_exits(
        result,
        0,
        "ok clusters little 0-1 Cortex-A76 1800 MHz; big 2-3 Cortex-A76 2400 MHz",
        "ok features dotprod, fp16, executed on cores 0-3",
        "ok known result 3 runs",
        "ok pinning cores 0-1 and 2-3",
        "ok thermal zones cpu-big, skin",
        "ok battery 80%, charging",
        "no energy",
    )
    for secret in ("R5CT90XYZAB", "GH43", "127.0.0.1"):
        assert secret not in file.read_text()
    assert report(deploykit.doctor(replay=file)) == json.loads(file.read_text())["report"]
    with android.connect() as shell:
        assert shell.shell("getprop security.perf_harden").output == "1\n"
        assert leftovers(shell) == []


def test_without_torch_it_needs_an_artifact(old_phone, tiny, monkeypatch):
    deploykit.build_runner()
    real = metadata.version

    def without_torch(name):
        if name == "torch":
            raise metadata.PackageNotFoundError(name)
        return real(name)

    monkeypatch.setattr(metadata, "version", without_torch)
    device = ("--device", old_phone.address)
    assert_exits(invoke("doctor", *device), 3, "ok start", "FAIL known result", "--artifact")
    result = invoke("doctor", *device, "--artifact", tiny)
    assert_exits(result, 0, "ok known result", "ok instructions", "no latency it is emulated")


def test_a_runner_that_does_not_start_is_a_failure(phone, tiny, monkeypatch):
    denied = "echo 'sh: ./runner: Permission denied'; exit 2"
    monkeypatch.setattr(bundle.Bundle, "command", lambda *_: denied)
    result = invoke("doctor", "--device", "virtual", "--artifact", tiny)
    assert_exits(result, 3, "FAIL start", "Permission denied", "ok push")


def test_an_x86_emulator_still_gets_its_file(android, tmp_path):
    android.set_properties(ro_product_cpu_abilist="x86_64,arm64-v8a")
    result = invoke("doctor", "--device", android.address, "-o", tmp_path / "x86.json")
    assert_exits(result, 3, "FAIL start", "only by translation")
    assert deploykit.doctor(replay=tmp_path / "x86.json").exit_code == 3


@pytest.mark.parametrize("file", sorted(RECORDINGS.glob("*.json")), ids=lambda file: file.stem)
def test_a_recording_gives_its_report(file):
    assert report(deploykit.doctor(replay=file)) == json.loads(file.read_text())["report"]


def test_a_fault_of_one_cluster_is_named(replay):
    def counted_on_little_only(content):
        for trial in content["trials"][:2]:
            trial["instructions"] = 1000

    def big(**changes):
        return replay(lambda content: content["trials"][2].update(changes))

    assert_exits(
        replay(counted_on_little_only), 0, "no instructions it counts nothing on cores 2-3"
    )
    assert_exits(big(sqnr_db=3), 3, "on cores 2-3, the outputs are at 3 dB")
    assert_exits(big(granted=[2]), 0, "no pinning it gave cores 2 when asked for 2-3")
    trapping = replay(lambda content: content["executed"].update({"3": ["dotprod"]}))
    assert_exits(trapping, 3, "fp16 traps on cores 3")


def test_a_users_file_is_neither_overwritten_nor_replayed(tmp_path):
    mine = tmp_path / "mine.json"
    mine.write_text('{"precious": true}')
    assert_exits(invoke("doctor", "--device", "host", "-o", mine), 2, "no earlier self-test")
    assert_exits(invoke("doctor", "--replay", mine), 2, "doctor --device")
    assert_exits(invoke("doctor", "-o", mine), 2, "Add --device")
    assert mine.read_text() == '{"precious": true}'
