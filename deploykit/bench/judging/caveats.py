"""Why a row's figures may mislead, and what to do about each reason."""

from collections.abc import Iterator, Sequence
from typing import Any

from deploykit.bench.judging import statistics
from deploykit.bench.samples import Round
from deploykit.bench.throttling import LOWERED_LIMIT
from deploykit.devices.preparation import Preparation
from deploykit.devices.runner.protocol import Job
from deploykit.devices.sensing.sensors import Sensor, frequency_sensors
from deploykit.formats.results import Caveat, Conditions, Doubt

_LOW_BATTERY_PERCENT, _BUSY_CORES, _DRIFT = 25, 0.5, 0.05
_CAPPED_PERCENT = 85
_WORST_WHEN_LOW = ("battery_percent", "charging", "screen_on", "frequency_limit_percent")
_REMEDIES = {
    Doubt.EMULATED: "Compare instructions, and measure time on a real device.",
    Doubt.THROTTLED: "Take it out of its case, raise --cooldown, or pace it with --rate.",
    Doubt.LOW_BATTERY: "Charge it: many phones lower their clocks on a low battery.",
    Doubt.BACKGROUND_LOAD: "Close other apps, and let updates and syncing finish.",
    Doubt.DRIFT: "Let the device rest; to judge a change use --baseline, which cancels drift.",
    Doubt.NOISY: "Raise --time-budget, or keep it on one cluster with --pin.",
    Doubt.NOT_PINNED: "Turn the screen on and battery saving off, or --pin other cores.",
    Doubt.CAPPED: "Let it cool, and turn off battery saver and the vendor's own power modes.",
    Doubt.NOT_FIXED: "Use --baseline, which cancels drift, or --clocks locked on a rooted phone.",
    Doubt.BATTERY_SAVER: "Turn it off: it lowers clocks and parks cores.",
    Doubt.SCREEN_OFF: "Unlock the phone, and leave --no-keep-awake out.",
    Doubt.SUSPENDED: "Plug it in or unlock it, and leave --no-keep-awake out.",
    Doubt.THREAD_POOL: "Judge CPU usage on one thread, or in the app.",
}


def caveats(
    rounds: Sequence[Round],
    job: Job,
    conditions: Conditions,
    preparation: Preparation,
    *,
    emulated: bool,
    unheld: str | None = None,
) -> tuple[Caveat, ...]:
    """`unheld` is from `unheld_clocks`."""
    found = list(_doubts(rounds, tuple(job.cores), conditions, emulated))
    if not emulated:
        found += _power_doubts(rounds, conditions, preparation)
        if unheld:
            message = f"The clocks did not stay {preparation.clocks}: {unheld}."
            found.append((Doubt.NOT_FIXED, message))
        if job.threads > 1 and not any(done.measurement.android_spin for done in rounds):
            message = "This runner's idle threads do not spin as an app's do, which skews CPU time."
            found.append((Doubt.THREAD_POOL, message))
    return tuple(Caveat(kind=kind, message=text, remedy=_REMEDIES[kind]) for kind, text in found)


def unheld_clocks(
    rounds: Sequence[Round], sensors: Sequence[Sensor], job: Job, preparation: Preparation
) -> str | None:
    """What shows that clocks which were fixed or locked did not stay so in these rounds."""
    if preparation.clocks not in ("fixed", "locked"):
        return None
    samples = [sample for done in rounds for sample in done.measurement.samples]
    for core, index in frequency_sensors(sensors, job.cores).items():
        seen = [khz for sample in samples for khz in sample.sensors[index : index + 1] if khz]
        if seen and core not in preparation.held_cores:
            return f"core {core} was parked when they were set, and woke later"
        if seen and min(seen) < LOWERED_LIMIT * max(seen):
            return f"core {core} ran at {min(seen) // 1000} to {max(seen) // 1000} MHz"
    return "a limit fell" if any("frequency limit" in done.signs for done in rounds) else None


def worst_conditions(readings: Sequence[Conditions]) -> Conditions:
    def worst(name: str) -> Any:
        values = [value for reading in readings if (value := getattr(reading, name)) is not None]
        return (min if name in _WORST_WHEN_LOW else max)(values, default=None)

    return Conditions(**{name: worst(name) for name in Conditions.model_fields})


def _doubts(
    counted: Sequence[Round], wanted: tuple[int, ...], conditions: Conditions, emulated: bool
) -> Iterator[tuple[Doubt, str]]:
    rounds = [done.measurement for done in counted]
    medians = statistics.round_medians_ms(rounds)
    if granted := next((done.cores for done in rounds if wanted and done.cores != wanted), None):
        yield Doubt.NOT_PINNED, f"It asked for cores {list(wanted)}, and got {list(granted)}."
    if emulated:
        yield Doubt.EMULATED, "The device is emulated, so its times are no phone's."
        return
    if hot := sum(done.throttled for done in counted):
        signs = " and ".join(dict.fromkeys(sign for done in counted for sign in done.signs))
        message = f"The device was throttling in {hot} of {len(rounds)} rounds, by its {signs}."
        yield Doubt.THROTTLED, message
    if (level := conditions.battery_percent) is not None and level < _LOW_BATTERY_PERCENT:
        yield Doubt.LOW_BATTERY, f"The battery is at {level:.0f}%."
    if (load := statistics.background_cores(rounds) or 0) > _BUSY_CORES:
        yield Doubt.BACKGROUND_LOAD, f"Other processes kept {load:.1f} cores busy."
    if abs(change := statistics.drift(medians)) > _DRIFT:
        yield Doubt.DRIFT, f"Latency moved by {change:+.0%} from the first rounds to the last."
    if len(medians) < statistics.ROUNDS_FOR_INTERVAL:
        yield Doubt.NOISY, f"{len(medians)} round(s) are too few for an interval."
    elif (width := statistics.relative_half_width(medians)) > 2 * statistics.TIGHT:
        yield Doubt.NOISY, f"The median is known only to ±{width:.0%}."


def _power_doubts(
    rounds: Sequence[Round], conditions: Conditions, preparation: Preparation
) -> Iterator[tuple[Doubt, str]]:
    # A limit that fell during the run counts as throttling. This one was low from the start.
    limits = (preparation.free_limit_percent, rounds[0].before.frequency_limit_percent)
    if (limit := max(100 if each is None else each for each in limits)) < _CAPPED_PERCENT:
        yield Doubt.CAPPED, f"From the start, a core was limited to {limit:.0f}% of its frequency."
    if preparation.lacks_fixed_mode:
        message = "No fixed-performance mode was seen to hold the clocks, so they were left free."
        yield Doubt.NOT_FIXED, message
    if conditions.battery_saver:
        yield Doubt.BATTERY_SAVER, "Battery saver was on."
    if conditions.screen_on is False:
        yield Doubt.SCREEN_OFF, "The screen was off, and many phones then lower their clocks."
    if slept := sum(done.measurement.was_suspended for done in rounds):
        yield Doubt.SUSPENDED, f"The device suspended in {slept} of {len(rounds)} rounds."
