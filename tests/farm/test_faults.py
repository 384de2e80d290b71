"""Each fault ends in the right status, in bounded time, with the finished results intact."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import deploykit
from deploykit.bench.samples import read_samples
from deploykit.devices import turns
from deploykit.devices.host import HostDevice
from deploykit.devices.store import Store
from deploykit.devices.virtual.machine import launch
from deploykit.support.errors import DeviceLostError
from tests.support.commands import assert_exits, invoke, rows_of
from tests.support.faults import (
    ENDLESS,
    LEISURELY,
    ONCE,
    background,
    leftovers,
    padded,
    runner_pid,
    wait_until,
)
from tests.support.models import linear_artifact
from tests.support.relay import Relay


@pytest.fixture
def shell(phone):
    """A second connection to the phone."""
    with phone.connect() as device:
        yield device


def statuses(folder):
    return [(it["name"], it["status"]) for it in rows_of(folder)]


def test_a_device_that_dies_mid_push_keeps_its_finished_row(phone, shell, tiny, tmp_path):
    Store(shell).put(deploykit.build_runner().files(), "the runner")
    large = padded(tiny, tmp_path / "large.pte", 6_000_000)
    with Relay(phone.port, dies_after_bytes=3_000_000) as relay:
        devices = ("--device", relay.address, "--device", "host")
        result = invoke("push-and-bench", tiny, large, *devices, *ONCE, "-o", tmp_path / "run")
    assert_exits(result, 3, "transfer", "to come back")
    assert [status for _, status in statuses(tmp_path / "run")] == [
        "ok",
        "device_failed",
        "ok",
        "ok",
    ]
    shell.shell(f"rm {shell.root}/claims/*")  # Else it takes two minutes to expire.
    assert invoke("push-and-bench", large, "--device", "virtual", *ONCE).exit_code == 0
    assert leftovers(shell) == []


def test_a_device_that_dies_mid_run_is_replaced_only_in_a_pool(phone, tiny, tmp_path):
    doomed = launch("cortex-a76")
    try:
        devices = f'devices = ["{doomed.address}", "{phone.address}"]'
        (tmp_path / "deploykit.toml").write_text(f'[pools.lab]\nkind = "devices"\n{devices}')
        arguments = (tiny, "--pool", "lab", *LEISURELY, "-o", "run")
        with doomed.connect() as watcher, background(*arguments, cwd=tmp_path) as job:
            wait_until(lambda: runner_pid(watcher))
            doomed.stop()
            output, _ = job.communicate(timeout=240)
    finally:
        doomed.stop()
    assert job.returncode == 0, output
    assert f"{doomed.address}: the connection was lost" in output
    assert [it["device"]["id"] for it in rows_of(tmp_path / "run")] == [phone.address]
    assert_exits(invoke("push-and-bench", tiny, "--device", doomed.address), 3, "cannot be reached")


def test_a_port_that_accepts_and_never_answers(tiny, tmp_path):
    with Relay() as silent:
        devices = ("--device", silent.address, "--device", "host")
        assert_exits(
            invoke("push-and-bench", tiny, *devices, *ONCE, "-o", tmp_path), 3, "timed out"
        )
    assert statuses(tmp_path) == [("tiny", "device_failed"), ("tiny", "ok")]


def test_a_full_data_partition_fails_only_what_does_not_fit(android, tiny, tmp_path):
    large = padded(tiny, tmp_path / "large.pte", 30_000_000)
    android.root.shell("mount -t tmpfs -o size=40m,uid=2000 small /data/local/tmp")
    try:
        where = ("--device", android.address, *ONCE, "-o", tmp_path / "run")
        assert_exits(invoke("push-and-bench", tiny, large, *where), 3, "no space for the model")
        assert leftovers(android.root) == []
    finally:
        android.root.shell("umount /data/local/tmp")
    assert statuses(tmp_path / "run") == [("tiny", "ok"), ("large", "device_failed")]


def test_a_file_corrupted_on_the_device_is_pushed_again(shell, tiny, tmp_path):
    folder = Store(shell).put(deploykit.build_runner().files(), "the runner")
    shell.shell(f"echo x 1<>{folder}/runner")
    result = invoke("push-and-bench", tiny, "--device", "virtual", *ONCE, "-o", tmp_path)
    assert_exits(result, 0, "Pushing the runner")


@pytest.mark.parametrize(
    ("sent", "status", "said"),
    [
        ("STOP", "timeout", "--timeout"),
        ("KILL", "runner_failed", "memory"),
        ("ILL", "runner_failed", "SIGILL"),
    ],
)
def test_a_runner_that_hangs_or_dies_fails_only_its_row(
    sent, status, said, shell, tiny, heavy, tmp_path
):
    def sabotage():
        shell.shell(f"kill -{sent} {wait_until(lambda: runner_pid(shell))}")

    settings = (*LEISURELY, "--timeout", "25", "-o", tmp_path)
    with ThreadPoolExecutor() as threads:
        threads.submit(sabotage)
        result = invoke("push-and-bench", heavy, tiny, "--device", "virtual", *settings)
    assert_exits(result, 3, said)
    assert statuses(tmp_path) == [("heavy", status), ("tiny", "ok")]
    assert leftovers(shell) == []


def test_a_killed_host_resumes_with_only_what_is_missing(shell, tiny, tmp_path_factory, tmp_path):
    second = linear_artifact(4, tmp_path_factory.mktemp("artifacts") / "second")
    arguments = (tiny, second, "--device", "virtual", *LEISURELY, "-o", tmp_path)
    with background(*arguments) as job:
        wait_until(
            lambda: (tmp_path / "results.json").exists() and rows_of(tmp_path) and runner_pid(shell)
        )
        job.kill()
    (before,) = rows_of(tmp_path)
    wait_until(lambda: not runner_pid(shell))
    # As two minutes later.
    shell.shell(
        f"""for it in {shell.root}/claims/*; do read a b pid <$it; echo 0 1 $pid >$it; done"""
    )
    result = invoke("push-and-bench", *arguments, "--resume")
    assert_exits(result, 0, "Keeping the earlier result of tiny")
    assert rows_of(tmp_path)[0] == before
    assert statuses(tmp_path) == [("tiny", "ok"), ("second", "ok")]
    assert leftovers(shell) == []


def test_sigterm_leaves_no_runner_or_claim(shell, heavy, tmp_path):
    with background(heavy, "--device", "virtual", *ENDLESS, "-o", tmp_path) as job:
        wait_until(lambda: runner_pid(shell))
        job.terminate()
        assert job.wait(60) == 128 + signal.SIGTERM
    assert leftovers(shell) == []


def test_a_killed_host_leaves_no_qemu(tiny, tmp_path):
    target = tmp_path / "a72.toml"
    target.write_text('extends = "arm64-baseline"\nemulated_cpu = "cortex-a72"')
    with background(tiny, "--device", "virtual", "--target", target) as job:
        children = Path(f"/proc/{job.pid}/task/{job.pid}/children")
        (child,) = wait_until(lambda: children.read_text().split())
        wait_until(lambda: Path(f"/proc/{child}/comm").read_text().startswith("qemu"))
    wait_until(lambda: not Path(f"/proc/{child}/exe").exists(), 30)


def test_two_jobs_that_race_for_a_phone_take_turns(phone, shell, heavy, tmp_path):
    options = deploykit.BenchOptions(rounds=3, profile=False)

    def job(name):  # Each has a connection of its own, as from two hosts.
        run = deploykit.push_and_bench(
            heavy, devices=[phone.address], bench_options=options, output=tmp_path / name
        )
        return [it.start_s for it in read_samples(run, run.rows[0]).rounds]

    with ThreadPoolExecutor() as threads:
        first, second = sorted(threads.map(job, "ab"))
    assert first[-1] < second[0]
    assert leftovers(shell) == []


def test_a_claim_is_honoured_while_it_lives_and_expires_after(phone, shell, monkeypatch):
    with phone.connect() as other:
        with turns.taking_turn(shell), pytest.raises(deploykit.DeviceError, match="--wait"):
            turns.taking_turn(other, wait_s=0).__enter__()
        monkeypatch.setattr(turns, "CLAIM_LIFE_S", 1)
        with (
            turns.taking_turn(shell) as idle,
            turns.taking_turn(other, wait_s=120),
            pytest.raises(DeviceLostError),
        ):
            idle.shell("true")


def test_an_expired_claim_lives_only_while_its_own_command_runs(phone, shell, monkeypatch):
    shell.shell(f"mkdir -p {shell.root}/claims; echo 0 1 1 >{shell.root}/claims/of-a-dead-job")
    monkeypatch.setattr(turns, "CLAIM_LIFE_S", 0)
    started, stop = f"{shell.root}/started", f"{shell.root}/stop"
    with (
        phone.connect() as other,
        ThreadPoolExecutor() as threads,
        turns.taking_turn(shell, wait_s=0) as turn,  # Although process 1 lives.
    ):
        command = f"sleep 2; touch {started}; until [ -e {stop} ]; do sleep 0.2; done"
        running = threads.submit(turn.shell, f"{command}; rm {started} {stop}")
        wait_until(lambda: not other.shell(f"[ -e {started} ]", check=False).exit_code)
        try:
            with pytest.raises(deploykit.DeviceError, match="--wait"):
                turns.taking_turn(other, wait_s=0).__enter__()
        finally:
            other.shell(f"touch {stop}")
            running.result()


def test_an_awkward_name_changes_no_command(phone, shell, tiny, tmp_path):
    name = 'it\'s "a" $(touch pwned); 模型 `x`'
    program = shutil.copy(tiny / "model.pte", tmp_path / f"{name}.pte")
    assert (
        invoke("push-and-bench", program, "--device", "virtual", "-o", tmp_path / name).exit_code
        == 0
    )
    assert statuses(tmp_path / name) == [(name, "ok")]
    assert shell.shell("find /data -name pwned").output == ""


def test_clean_empties_the_store(tiny):
    store = Path(HostDevice().root, "store")
    invoke("push-and-bench", tiny, "--device", "host", *ONCE)
    assert list(store.iterdir())
    assert "Freed" in invoke("clean", "--device", "host").output
    assert not list(store.iterdir())
