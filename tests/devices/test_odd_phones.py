"""Parked cores, features that trap, odd serials and crashes, on running virtual phones."""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

import deploykit
from deploykit.devices.runner.crashes import relevant_lines
from deploykit.devices.runner.remote import RemoteRunner
from tests.support.commands import assert_exits, invoke, rows_of
from tests.support.faults import LEISURELY, ONCE, runner_pid, wait_until
from tests.support.relay import RenamingServer

SWITCH = "/real-sys/devices/system/cpu/cpu3/online"
# As Qualcomm's core_ctl does, it brings a core back once enough of the runner's threads are
# runnable. It starts no process, since that would be slow under emulation.
GOVERNOR = f"""while read online <{SWITCH} && [ $online = 0 ]; do
  runnable=0
  for thread in /proc/[1-9]??*/task/*; do
    read _ name state _ <$thread/stat
    case $name$state in '(ld-linux'*')R') runnable=$((runnable + 1));; esac
  done
  [ $runnable -ge 4 ] && echo 1 >{SWITCH}
done"""
LOGCAT = """--------- beginning of main
03-14 10:15:01.100  1200  1260 I ActivityManager: Start proc 17311:com.example.mail/u0a81
03-14 10:15:01.200  {pid}  {pid} F libc    : Fatal signal 11 (SIGSEGV), code 1 in tid {pid} (runner)
03-14 10:15:01.300  9001  9001 F DEBUG   : pid: {pid}, tid: {pid}, name: runner  >>> ./runner <<<
03-14 10:15:01.301  9001  9001 F DEBUG   :     #00 pc 000000000004f2a0  libexecutorch.so
03-14 10:15:02.000  9002  9002 F DEBUG   : pid: 17311, tid: 17311, name: mail  >>> mail <<<
03-14 10:15:02.001  9002  9002 F DEBUG   :     #00 pc 0000000000001000  libmail.so
"""


@pytest.fixture
def parked(android):
    """Core 3 is really offline, so the kernel refuses to pin a thread to it."""
    android.root.shell(f"mkdir /real-sys && mount -t sysfs sysfs /real-sys && echo 0 >{SWITCH}")
    yield android
    android.root.shell(f"echo 1 >{SWITCH}; umount -l /real-sys; rmdir /real-sys")


def test_a_parked_core_is_woken_for_the_pin_or_else_the_row_says_so(parked, tiny, tmp_path):
    def measure():
        options = ("--pin", "3", "--iterations", "5", *ONCE, "-o", tmp_path)
        assert_exits(invoke("push-and-bench", tiny, "--device", parked.address, *options), 0)
        (row,) = rows_of(tmp_path)
        return row["cores"], "not_pinned" in {warning["kind"] for warning in row["warnings"]}

    assert measure() == ([0, 1, 2], True)
    # Without setsid, mksh may open the command's terminal and so keep the command from ending.
    parked.root.shell(f"trap '' HUP; setsid sh -c {shlex.quote(GOVERNOR)} >/dev/null 2>&1 &")
    assert measure() == ([3], False)


@pytest.mark.parametrize("abi", ["arm64-v8a", "armeabi-v7a"])
def test_the_runner_finds_which_instructions_execute(abi, phone, old_phone):
    for machine, expected in ((phone, ("dotprod", "fp16")), (old_phone, ())):
        with machine.connect() as device:
            runner = RemoteRunner(device, deploykit.build_runner(abi))
            assert runner.executed_features() == {0: expected}


def test_a_listed_feature_that_traps_is_left_out_of_the_target(android, tmp_path):
    claim = "sed 's/asimddp/asimddp i8mm/' /proc/cpuinfo >/android/cpuinfo"
    android.root.shell(f"umask 022; {claim}; mount -o bind /android/cpuinfo /proc/cpuinfo")
    try:
        result = invoke("targets", "probe", "--device", android.address, "-o", tmp_path / "a.toml")
    finally:
        android.root.shell("umount /proc/cpuinfo")
    assert_exits(result, 0, "lists i8mm, but it traps on cores [0, 1, 2, 3]")
    assert deploykit.load_target(tmp_path / "a.toml").features == ("dotprod", "fp16")


def test_a_serial_with_a_space_is_found_and_measured(adb, phone, tiny, tmp_path, monkeypatch):
    """mDNS adds " (2)" to the name of a phone that announces itself a second time."""
    serial = "adb-0A1B2C3D-xYz123 (2)._adb-tls-connect._tcp"
    adb("connect", phone.address)
    with RenamingServer(os.environ["ANDROID_ADB_SERVER_PORT"], phone.address, serial) as server:
        monkeypatch.setenv("ADB_SERVER_SOCKET", f"tcp:127.0.0.1:{server.server_address[1]}")
        assert_exits(invoke("push-and-bench", tiny, *ONCE, "-o", tmp_path), 0)
    (row,) = rows_of(tmp_path)
    assert (row["status"], row["device"]["id"]) == ("ok", serial)


def test_a_crashed_runners_row_has_the_signal_its_output_and_logcat(android, tiny, tmp_path):
    def crash():
        pid = wait_until(lambda: runner_pid(android.root))
        wait_until(lambda: len(android.root.shell(f"ls /proc/{pid}/task").output.split()) > 1)
        logcat = f"#!/bin/sh\necho {shlex.quote(LOGCAT.format(pid=pid))}"
        android.write({"/usr/bin/logcat": logcat})
        android.root.shell(f"chmod 755 /usr/bin/logcat; kill -SEGV {pid}")

    with ThreadPoolExecutor() as threads:
        threads.submit(crash)
        where = ("--device", android.address, "--threads", "1", "-o", tmp_path)
        result = invoke("push-and-bench", tiny, *where, *LEISURELY)
    android.root.shell("rm /usr/bin/logcat")
    assert_exits(result, 3, "the runner died of SIGSEGV")
    (row,) = rows_of(tmp_path)
    for text in ("SIGSEGV", "runner: signal 11 on core", "Fatal signal 11", "libexecutorch.so"):
        assert text in row["error"]
    assert "mail" not in row["error"]


def test_a_kill_for_memory_is_quoted_from_logcat():
    killed = "03-14 10:15:01.100   412   412 I lowmemorykiller: Kill 'runner' (4711), uid 2000"
    other = "03-14 10:15:01.050  1200  1260 I Wifi    : scanned 4711 channels"
    assert relevant_lines(f"{other}\n{killed}\n", "4711") == [killed]
