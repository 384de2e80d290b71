"""Holding a phone steady, seeing it throttle, and restoring its settings."""

import os

import pytest

import deploykit
from deploykit.bench.samples import read_samples
from deploykit.bench.throttling import calibration_core
from deploykit.devices.changes import Changes, restore_settings
from deploykit.devices.preparation import prepared
from deploykit.devices.probing.facts import Facts, probe
from deploykit.devices.runner.protocol import CoreTicks
from deploykit.devices.sensing.sensors import cpufreq_file
from deploykit.formats.config.target import Cluster
from tests.support.android import CPUS, NO_FIXED_MODE, POWER, SETTINGS, doubts
from tests.support.commands import assert_exits
from tests.support.runs import bench as bench_on_host

FIXED_MODE = "cmd power set-fixed-performance-mode-enabled"
ASLEEP = {"/android/power": POWER.format(wakefulness="Asleep", saver="OFF")}


def test_a_sleeping_phone_is_woken_and_held_and_then_left_as_it_was(android, bench, tmp_path):
    android.write(ASLEEP)
    android.give_fixed_mode()
    row, _ = bench()
    assert (row.clocks, row.conditions.screen_on, doubts(row)) == ("fixed", True, set())
    assert android.changes() == [
        f"{FIXED_MODE} true",
        "settings put global stay_on_while_plugged_in 15",
        "settings put system screen_off_timeout 86400000",
        "input keyevent KEYCODE_WAKEUP",
        "input keyevent KEYCODE_SLEEP",
        "settings put system screen_off_timeout 30000",
        "settings delete global stay_on_while_plugged_in",
        f"{FIXED_MODE} false",
    ]
    assert "fixed clocks" in (tmp_path / "report.html").read_text()


def test_a_phone_that_is_left_alone_gets_warnings_instead(android, bench):
    android.write({"/android/power": POWER.format(wakefulness="Asleep", saver="ON")})
    row, _ = bench(keep_awake=False, rate_hz=1000)
    assert (row.clocks, doubts(row)) == ("free", {"screen_off", "battery_saver"})
    assert android.changes() == []


def test_the_settings_of_a_job_that_crashed_are_restored_by_the_next(android, monkeypatch):
    with android.connect() as shell:
        facts = probe(shell)
        android.give_fixed_mode()
        with monkeypatch.context() as crash:
            crash.setattr(Changes, "undo", lambda _: None)
            with prepared(shell, facts, deploykit.BenchOptions()):
                pass
        assert android.settings() != SETTINGS
        with prepared(shell, facts, deploykit.BenchOptions(clocks="free", keep_awake=False)):
            assert android.settings() == SETTINGS
        assert f"{FIXED_MODE} false" in android.changes()
        assert shell.shell("getprop security.perf_harden").output.strip() == "1"


def test_a_setting_that_cannot_be_restored_is_kept_for_later_and_named(android, caplog):
    folder = f"{android.root.root}/restore"
    Changes(android.root).make("true", "[ -e /android/mended ]")
    android.write({f"{folder}/notes.txt": "mine"})
    restore_settings(android.root)
    assert "could not be restored" in caplog.text
    android.write({"/android/mended": ""})
    restore_settings(android.root)
    assert android.root.shell(f"ls {folder}").output.split() == ["notes.txt"]


def test_a_phone_without_the_fixed_mode_is_not_said_to_have_it(android, bench):
    android.write({"/usr/bin/cmd": NO_FIXED_MODE})
    row, _ = bench(clocks="fixed", keep_awake=False)
    assert (row.clocks, doubts(row)) == ("free", {"not_fixed"})


@pytest.mark.parametrize(
    ("held", "hidden", "pin", "clocks"),
    [
        ("", False, None, "free"),
        ("2 3", False, None, "free"),
        ("2 3", True, None, "free"),
        ("2 3", True, "big", "fixed"),
        ("0 1 2 3", True, None, "fixed"),
    ],
)
def test_clocks_are_fixed_only_where_every_core_in_use_is_seen_to_be_held(
    held, hidden, pin, clocks, android, bench, after_runs, tmp_path
):
    android.give_fixed_mode(held)
    if hidden:
        android.hide_first_limit()
    modes = []
    after_runs(lambda *_: modes.append(android.changes()[-1]))
    row, _ = bench(pin=pin, keep_awake=False)
    assert (row.clocks, doubts(row)) == (clocks, set())
    assert ("fixed clocks" in (tmp_path / "report.html").read_text()) == (clocks == "fixed")
    assert modes == [f"{FIXED_MODE} {'true' if clocks == 'fixed' else 'false'}"]


@pytest.mark.parametrize("clocks", ["fixed", "locked"])
def test_clocks_that_move_during_the_rounds_were_not_held(clocks, android, bench, after_runs):
    android.give_fixed_mode()
    android.give_su()
    after_runs(lambda *_: android.write({cpufreq_file(0, "scaling_cur_freq"): 1_800_000}))
    row, _ = bench(clocks=clocks, rounds=2, keep_awake=False)
    assert (row.clocks, doubts(row)) == ("free", {"not_fixed"})
    assert any("to 1800 MHz" in caveat.message for caveat in row.warnings)


def test_root_locks_and_watches_the_cluster_whose_limit_the_shell_may_not_read(
    android, bench, after_runs
):
    android.give_su()
    android.hide_first_limit()
    seen = []

    def limits():
        return android.root.shell(f"cat {CPUS}/cpu0/cpufreq/scaling_m??_freq").output.split()

    after_runs(lambda *_: seen.append(limits()))
    assert bench(clocks="locked", keep_awake=False)[0].clocks == "locked"
    assert (seen, limits()) == ([["1800000", "1800000"]], ["1800000", "300000"])
    after_runs(lambda *_: android.write({cpufreq_file(0, "scaling_max_freq"): 800_000}))
    row, _ = bench(clocks="locked", keep_awake=False, cooldown_s=0)
    assert (row.clocks, doubts(row)) == ("free", {"throttled", "not_fixed"})


@pytest.mark.parametrize(("busy", "found"), [(5, {"throttled"}), (2, set())])
def test_a_hidden_limit_shows_in_the_frequency_of_a_busy_core(
    busy, found, android, bench, after_runs
):
    android.hide_first_limit()
    frequencies = [1_800_000]

    def staged(_, done):
        """Core 0 is busy for this many of the five ticks of each sample."""
        khz, first = frequencies.pop() if frequencies else 900_000, done.samples[0]
        samples = [
            first.model_copy(
                update={
                    "time_ns": at * 50_000_000,
                    "cores": (CoreTicks(busy=busy * at, total=5 * at), *first.cores[1:]),
                    "sensors": (khz, *first.sensors[1:]),
                }
            )
            for at in range(8)
        ]
        return done.model_copy(update={"samples": tuple(samples)})

    after_runs(staged)
    row, _ = bench(rounds=2, cooldown_s=0, keep_awake=False)
    assert (doubts(row), row.conditions.frequency_limit_percent) == (found, None)


def test_root_locks_each_cluster_and_unlocks_it_even_after_an_error(android):
    steps = {0: "300000 1000000 1800000 ", 2: "300000 1100000 1400000 2400000 "}
    for core, text in steps.items():
        for each in (core, core + 1):
            android.write({cpufreq_file(each, "scaling_available_frequencies"): text})

    def limits():
        files = f"{CPUS}/cpu[03]/cpufreq/scaling_m??_freq"
        return list(map(int, android.root.shell(f"cat {files}").output.split()))

    def fail_while_locked():
        options = deploykit.BenchOptions(clocks="locked", keep_awake=False)
        with prepared(android.root, probe(android.root), options) as preparation:
            assert preparation.clocks == "locked"
            assert limits() == [1_000_000, 1_000_000, 1_400_000, 1_400_000]
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_while_locked()
    assert limits() == [1_800_000, 300_000, 2_400_000, 300_000]


def test_locking_is_refused_without_root(android, tiny, tmp_path):
    result = bench_on_host(tmp_path, tiny, "--clocks", "locked", device=android.address)
    assert_exits(result, 3, "cannot be locked: that needs root", "Leave --clocks out")


def test_a_limit_that_falls_under_a_status_of_none_is_throttling(android, bench, after_runs):
    after_runs(lambda *_: android.write({cpufreq_file(3, "scaling_max_freq"): 800_000}))
    row, samples = bench(cooldown_s=0)
    assert [(done.signs, done.discarded) for done in samples.rounds] == [
        (("frequency limit",), True),
        (("frequency limit",), False),
    ]
    assert (row.conditions.thermal_status, row.conditions.frequency_limit_percent) == (0, 33.3)
    assert "by its frequency limit" in row.warnings[0].message


def test_a_limit_that_was_low_from_the_start_is_named(android, bench):
    android.write({cpufreq_file(3, "scaling_max_freq"): 800_000})
    assert doubts(bench(keep_awake=False)[0]) == {"capped"}


def test_the_calibration_loop_runs_on_the_fastest_core_in_use():
    # Some chips number their big cores first.
    clusters = (Cluster(name="little", cores=(4, 5, 6, 7)), Cluster(name="big", cores=(0, 1, 2, 3)))
    facts = Facts(model="", abis=(), features=(), cores=8, emulated=False, clusters=clusters)
    chosen = [calibration_core(facts, pinned, is_host=False) for pinned in ((), (4, 5), (1, 7))]
    assert chosen == [3, 5, 1]
    assert calibration_core(facts, (), is_host=True) is None


def test_a_slow_calibration_loop_repeats_the_round_once_it_has_recovered(
    tiny, tmp_path, after_runs, monkeypatch
):
    core = min(os.sched_getaffinity(0))
    monkeypatch.setattr("deploykit.bench.session.calibration_core", lambda *_, **__: core)
    monkeypatch.setattr("deploykit.bench.session._COOLING_POLL_S", 0)
    times = iter([1050, 1500, 1400, 1000, 1020])

    def slow_down(job, measurement):
        assert measurement.calibration_after_ns
        before = None if job.usual_calibration_ns else 1000
        staged = {"calibration_before_ns": before, "calibration_after_ns": next(times)}
        return measurement.model_copy(update=staged)

    after_runs(slow_down)
    assert_exits(bench_on_host(tmp_path, tiny, "--rounds", "2"), 0)
    run = deploykit.load_run(tmp_path)
    assert [(done.signs, done.discarded) for done in read_samples(run, run.rows[0]).rounds] == [
        ((), False),
        (("calibration loop",), True),
        ((), False),
    ]
    assert (doubts(run.rows[0]), list(times)) == (set(), [])


def test_a_device_that_slept_is_marked_and_gives_no_sustained_speed(tiny, tmp_path, after_runs):
    after_runs(lambda _, done: done.model_copy(update={"suspended_ns": 2_000_000_000}))
    result = bench_on_host(tmp_path, tiny, "--sustain", "1")
    assert_exits(result, 0, "suspended in 1 of 1 rounds", "as the device suspended meanwhile")
