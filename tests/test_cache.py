"""A first build that is interrupted, or that two processes start at once."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest

from deploykit.devices.runner.bundle import read_bundle, verify
from tests.support.faults import wait_until
from tests.support.toolchain import UNOPTIMIZED


@pytest.fixture(autouse=True)
def unoptimized(tmp_path, monkeypatch):
    (tmp_path / "toolchain.cmake").write_text(UNOPTIMIZED)
    monkeypatch.setenv("CMAKE_TOOLCHAIN_FILE", str(tmp_path / "toolchain.cmake"))


@contextmanager
def building(cache):
    command = [sys.executable, "-m", "deploykit", "runner", "build", "--abi", "host"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"DEPLOYKIT_CACHE": str(cache), "TMPDIR": str(cache)}
    # A suite that was started in the background ignores SIGINT, and its children would too.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def folders(cache):
    return [it for it in cache.glob("runner/*") if it.is_dir()]


def interrupt_a_build(cache, number):
    with building(cache) as process:
        wait_until(lambda: list(cache.glob("deploykit-*/CMakeFiles")))
        os.killpg(process.pid, number)
        process.wait(60)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_leaves_nothing(number, tmp_path):
    interrupt_a_build(tmp_path, number)
    assert folders(tmp_path) == []


def test_after_a_killed_build_two_at_once_make_one_whole_runner(tmp_path):
    interrupt_a_build(tmp_path, signal.SIGKILL)
    assert [it.suffix for it in folders(tmp_path)] == [".partial"]
    with ExitStack() as stack:
        both = [stack.enter_context(building(tmp_path)) for _ in range(2)]
        said = [it.communicate(timeout=600) for it in both]
    (folder,) = folders(tmp_path)
    assert [printed.strip() for printed, _ in said] == [str(folder)] * 2
    assert sorted(progress.split()[0] for _, progress in said) == ["Building", "Waiting"]
    verify(read_bundle(folder), folder)
