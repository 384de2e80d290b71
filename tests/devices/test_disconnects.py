"""A cable that comes loose for a moment costs neither a push nor a round."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

import deploykit
from deploykit.devices import store, turns
from deploykit.devices.base import DisconnectedError
from deploykit.devices.discovery import open_device
from deploykit.devices.runner import supervisor
from deploykit.devices.runner.protocol import Job
from deploykit.devices.runner.remote import RemoteRunner
from deploykit.devices.store import Store
from deploykit.support import progress
from tests.support.commands import assert_exits, invoke, rows_of
from tests.support.faults import LEISURELY, leftovers, padded, runner_pid, wait_until
from tests.support.relay import Relay

PIECE = 500_000


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, runner):
    runner.store.put(runner.bundle.files(), "the runner")
    monkeypatch.setattr(store, "PIECE_BYTES", PIECE)


@pytest.fixture
def shell(phone):
    with phone.connect() as device:
        yield device
        device.shell(f"rm -rf {device.root}/claims {device.root}/jobs")


@pytest.fixture
def paced(tiny):
    """A job of ten minutes."""
    artifact = deploykit.load_artifact(tiny)
    inputs = artifact.sample_inputs()
    return Job(program=artifact.program, inputs=inputs, rate_hz=10, iterations=6000)


@pytest.mark.parametrize("route", ["direct", "server", "android-6"])
def test_the_main_job_survives_a_cut_in_a_push_and_in_a_round(
    route, runner, tiny, tmp_path, request, monkeypatch
):
    monkeypatch.setenv("DEPLOYKIT_RECONNECT_S", "120")
    phone = request.getfixturevalue("old_phone" if route == "android-6" else "phone")
    large = padded(tiny, tmp_path / "large.pte", 6 * PIECE)
    runners, finished = set(), threading.Event()

    def cut_the_round():
        while not finished.wait(0.3):
            if (pid := runner_pid(shell)) and not runners:
                relay.cut(1)
            runners.update(pid.split())

    with phone.connect() as shell, Relay(phone.port) as relay, ThreadPoolExecutor() as threads:
        Store(shell).put(runner.bundle.files(), "the runner")
        if route == "server":
            request.getfixturevalue("adb")("connect", relay.address)
        relay.cut_after(int(4.5 * PIECE), seconds=1)
        threads.submit(cut_the_round)
        try:
            where = ("--device", relay.address, "-o", tmp_path / "run")
            result = invoke("push-and-bench", large, *where, *LEISURELY)
        finally:
            finished.set()
    assert_exits(result, 0, "transfer of", "the connection was lost. It was back after")
    (row,) = rows_of(tmp_path / "run")
    assert (row["status"], row["iterations"], relay.cuts) == ("ok", 150, 2)
    assert len(runners) == 1  # The round went on, and was not begun again.
    assert relay.carried_bytes < 7.5 * PIECE  # Only the broken piece was sent twice.
    with phone.connect() as shell:
        assert leftovers(shell) == []


def test_a_round_starts_afresh_if_adbd_took_it_down(phone, shell, runner, paced, monkeypatch):
    """Android's init kills the whole process group of a service that it restarts."""
    monkeypatch.setenv("DEPLOYKIT_RECONNECT_S", "120")

    def measure():
        with open_device(relay.address) as device, turns.taking_turn(device) as turn:
            return RemoteRunner(turn, runner.bundle).run(replace(paced, iterations=50))

    with ThreadPoolExecutor() as threads, Relay(phone.port) as relay:
        job = threads.submit(measure)
        wait_until(lambda: runner_pid(shell))
        group = shell.shell(f"cat {shell.root}/jobs/*/watcher").output.strip()
        relay.cut(900)
        shell.shell(f"kill -KILL -{group}")
        relay.cut(0)
        assert len(job.result().iterations) == 50
    assert leftovers(shell) == []


@pytest.mark.parametrize("damaged", [False, True])
def test_a_push_that_was_given_up_resumes_in_the_next_job(
    damaged, phone, shell, tmp_path, monkeypatch
):
    said = []

    @contextmanager
    def display(description, _):
        said.append(description)
        yield said.append

    local = tmp_path / "data"
    local.write_bytes(os.urandom(4 * PIECE))
    with (
        Relay(phone.port, dies_after_bytes=int(2.5 * PIECE)) as relay,
        pytest.raises(DisconnectedError),
    ):
        Store(open_device(relay.address)).put({"data": local}, "data")
    if damaged:
        shell.shell(f"for it in {shell.root}/store/*/.*.partial; do echo damage 1<>$it; done")
    monkeypatch.setattr(progress, "_display", display)
    with turns.taking_turn(shell) as turn:
        folder = Store(turn).put({"data": local}, "data")
    assert said[:3] == [
        f"Pushing data (2.0 MB, resuming at 1.0 MB) to {shell.id}",
        "1.5 of 2.0 MB",
        "2.0 of 2.0 MB",
    ]
    assert ("0.5 of 2.0 MB" in said) == damaged
    assert shell.pull(f"{folder}/data", 4 * PIECE) == local.read_bytes()
    assert shell.shell(f"ls -A {folder}").output == "data\n"


def test_an_abandoned_runner_keeps_the_turn_until_it_is_killed(
    phone, shell, runner, paced, monkeypatch
):
    monkeypatch.setattr(supervisor, "_SLACK_S", 4)
    monkeypatch.setattr(turns, "CLAIM_LIFE_S", 0)

    def measure():
        with open_device(relay.address) as device, turns.taking_turn(device) as turn:
            RemoteRunner(turn, runner.bundle).run(paced, timeout=900)

    with ThreadPoolExecutor() as threads, Relay(phone.port) as relay:
        job = threads.submit(measure)
        wait_until(lambda: runner_pid(shell))
        relay.cut(900)
        shell.shell("sleep 1.1")
        with pytest.raises(deploykit.DeviceError, match="--wait"):
            turns.taking_turn(shell, wait_s=0).__enter__()
        with pytest.raises(DisconnectedError):
            job.result()
    wait_until(lambda: not runner_pid(shell), 120)


def test_a_cut_at_the_start_of_a_push_through_a_server_is_a_disconnect(adb, phone, monkeypatch):
    adb("connect", phone.address)
    with open_device(phone.address) as device:
        # This is what adbutils reads from a connection that has closed.
        monkeypatch.setattr("adbutils.AdbConnection.read_string", lambda *_: "")
        with pytest.raises(DisconnectedError):
            device.push(Path(__file__), f"{device.root}/never")


def test_a_device_that_has_rebooted_is_not_carried_on_with(shell):
    with turns.taking_turn(shell) as turn:
        shell.shell(f"echo 99999999 99999999 1 >{turn.claim}")  # Its uptime is lower than before.
        with pytest.raises(deploykit.DeviceError, match="rebooted"):
            turn.shell("true")


def test_the_patience_must_be_a_number(tiny, monkeypatch):
    monkeypatch.setenv("DEPLOYKIT_RECONNECT_S", "long")
    result = invoke("push-and-bench", tiny, "--device", "host")
    assert_exits(result, 2, "DEPLOYKIT_RECONNECT_S cannot be 'long'")
