"""Reading a phone's state. The texts follow what real phones print, or Android's source."""

import pytest

from deploykit.bench.throttling import Throttling
from deploykit.devices.sensing.conditions import QUESTIONS, parse_state, parse_thermal
from deploykit.devices.sensing.sensors import CPUS, ZONES, find_sensors
from tests.support.android import BATTERY, POWER


def state(cores=(), **said):
    return parse_state(dict.fromkeys(QUESTIONS, "") | said, cores)


def thermal_dump(*sensors, status=0, overridden="false"):
    """The layout is that of ThermalManagerService.dumpInternal."""
    rows = "".join(
        f"\tTemperature{{mValue={value}, mType={kind}, mName={name}, mStatus={severity}}}\n"
        for value, kind, name, severity in sensors
    )
    return (
        f"IsStatusOverride: {overridden}\nThermal Status: {status}\nCached temperatures:\n"
        "HAL Ready: true\nHAL connection:\n\tThermalHAL 2.0 connected: yes\n"
        f"Current temperatures from HAL:\n{rows}Current cooling devices from HAL:\n"
    )


def limits(little, big):
    """A Pixel 6's little and big cores."""
    values = {0: (little, 1_803_000), 7: (big, 2_802_000)}
    return "".join(
        f"{CPUS}/cpu{core}/cpufreq/{name}_max_freq:{value}\n"
        for core, pair in values.items()
        for name, value in zip(("scaling", "cpuinfo"), pair, strict=True)
    )


def test_a_status_without_a_hal_is_unknown():
    thermal = parse_thermal("Thermal Status: 0\nCached temperatures:\nHAL Ready: false\n")
    assert (thermal.status, thermal.temperature_c) == (None, None)


def test_a_status_that_the_shell_has_overridden_is_unknown():
    assert parse_thermal(thermal_dump(overridden="true")).status is None
    assert parse_thermal(thermal_dump()).status == 0


def test_a_hot_cpu_counts_although_the_status_follows_only_the_skin():
    # Qualcomm's HAL calls a core severe from 95 °C, and the skin from 40 °C.
    thermal = parse_thermal(thermal_dump((96.1, 0, "CPU7", 3), (37.0, 3, "skin", 0)))
    assert (thermal.status, thermal.throttling, thermal.temperature_c) == (0, True, 96.1)


def test_a_low_battery_in_the_thermal_service_is_no_heat():
    thermal = parse_thermal(thermal_dump((9.0, 8, "soc", 3), (33.5, 0, "CPU0", 0)))
    assert (thermal.throttling, thermal.temperature_c) == (False, 33.5)


@pytest.mark.parametrize(("pinned", "signs"), [((), ("frequency limit",)), ((0,), ())])
def test_a_limit_that_falls_is_throttling_whatever_the_status_says(pinned, signs):
    watch = Throttling()
    for big in (2_802_000, 851_000):
        watch.note_state(state(pinned, thermal=thermal_dump(), limits=limits(1_803_000, big)))
    assert watch.signs == signs


def test_a_core_that_wakes_later_is_compared_with_its_own_first_limit():
    watch = Throttling()
    watch.note_state(state(limits=f"{CPUS}/cpu0/cpufreq/scaling_max_freq:1803000\n"))
    watch.note_state(state(limits=limits(1_803_000, 2_048_000)))
    assert watch.signs == ()
    watch.note_state(state(limits=limits(1_803_000, 851_000)))
    assert watch.signs == ("frequency limit",)


@pytest.mark.parametrize(
    ("power", "expected"),
    [
        (POWER.format(wakefulness="Dozing", saver="ON"), (False, True)),
        (POWER.format(wakefulness="Awake", saver="OFF"), (True, False)),
        ("  mWakefulness=Asleep\n  mLowPowerModeEnabled=false\n", (False, False)),  # Android 6.
        ("  getWakefulnessLocked()=Awake\n", (True, None)),  # A Galaxy A50 with Android 11.
        ("", (None, None)),
    ],
)
def test_the_screen_and_battery_saver_are_read(power, expected):
    conditions = state(power=power).conditions
    assert (conditions.screen_on, conditions.battery_saver) == expected


def test_a_frozen_battery_service_is_not_believed():
    frozen = BATTERY.format(level=50) + "  (UPDATES STOPPED -- use 'reset' to restart)\n"
    assert state(battery=frozen).conditions.battery_percent is None


@pytest.mark.parametrize(
    ("zones", "temperatures"),
    [
        # These are zones of a Snapdragon 865, whose `soc` read 72 while its cores were at 30 °C.
        (
            "cpu-0-0-usr gpuss-0-usr cpu-1-7-usr pm8150b-ibat-lvl0 pm8150b-vbat-lvl0 soc "
            "skin-therm-usr gpu-skin-avg-step battery",
            "cpu-0-0-usr cpu-1-7-usr skin-therm-usr",
        ),
        ("socd cpuss-0", "cpuss-0"),  # Later Snapdragons report the depth of discharge.
        ("soc_max mtktscpu", "soc_max mtktscpu"),  # On MediaTek's chips it is the chip.
    ],
)
def test_the_state_of_charge_is_not_taken_for_a_temperature(zones, temperatures):
    names = enumerate(zones.split())
    listing = "\n".join(f"{ZONES}/thermal_zone{zone}/type:{name}" for zone, name in names)
    assert [sensor.name for sensor in find_sensors((), listing)] == temperatures.split()
