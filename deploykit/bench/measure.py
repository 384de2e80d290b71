"""Carries out a task on one device: its turn, the rounds, the profiles and the verdicts."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from deploykit.bench.options import BenchOptions
from deploykit.bench.profile import kernel_times
from deploykit.bench.rounds import Contestant, Rounds
from deploykit.bench.rows import row_of
from deploykit.bench.samples import RawSamples
from deploykit.bench.subject import Subject
from deploykit.bench.task import Batch, Entry, Outcome, Task
from deploykit.bench.verdicts import compare_rows
from deploykit.devices.base import Device
from deploykit.devices.conditions import counters_unlocked
from deploykit.devices.cores import cores_of
from deploykit.devices.facts import Facts
from deploykit.devices.store import Store
from deploykit.devices.turns import taking_turn
from deploykit.errors import DeviceError
from deploykit.progress import log, step
from deploykit.results import DeviceInfo, Row
from deploykit.runner.api import build_runner
from deploykit.runner.protocol import Job
from deploykit.runner.remote import RemoteRunner
from deploykit.target import Target

# An emulator is slow and its counter exact; real hardware is fast and noisy.
_EMULATED_ITERATIONS, _EMULATED_ROUND_S = 2, 0.1  # One call is enough, if it is that long.
_ROUND_S, _PACED_ROUND_CALLS, _MOST_ITERATIONS, _BUDGET_S = 0.4, 20, 2000, 20.0
_PROFILE_PASSES, _PROFILE_WARMUP = 3, 3


def measure(
    device: Device, facts: Facts, task: Task, options: BenchOptions
) -> Generator[Batch, None, None]:
    """Yields each entry's rows as they are ready. Raises only if it cannot begin."""
    with taking_turn(device, options.wait_s) as turn, counters_unlocked(turn):
        session = _Session(turn, facts, task, options)
        # Counts are exact, so only times need to be taken side by side.
        for entries in [[it] for it in task.entries] if facts.emulated else [task.entries]:
            yield from session.measure(entries)


def pinned_cores(pin: str | None, target: Target, facts: Facts, device: str) -> tuple[int, ...]:
    if pin is None or (facts.emulated and facts.cores == 1):
        return ()
    return cores_of(pin, target.clusters or facts.clusters, device)


class _Session:
    def __init__(self, device: Device, facts: Facts, task: Task, options: BenchOptions) -> None:
        self._device, self._facts, self._task, self._options = device, facts, task, options
        self._settings = task.settings
        self._cores = pinned_cores(task.settings.pin, task.target, facts, device.id)
        self._store, self._rounds = Store(device), Rounds(device, options)
        self._info = DeviceInfo(
            id=device.id,
            emulated=facts.emulated,
            model=facts.model,
            soc=next(iter(facts.socs), None),
            system=facts.system,
            cores=facts.cores,
        )

    def measure(self, entries: Sequence[Entry]) -> Iterator[Batch]:
        teams = {entry: list(self._contestants(entry)) for entry in entries}
        field = [it for team in teams.values() for new in team for it in (new, new.baseline) if it]
        for contestant in field:
            self._rounds.attempt(contestant, lambda it=contestant: it.runner.stage(it.job))  # type: ignore[misc]
        count = self._settings.rounds or (1 if self._facts.emulated else None)
        budget_s = (self._settings.time_budget_s or _BUDGET_S) * len(field)
        names = ", ".join(entry.subject.name for entry in entries)
        with step(f"Measuring {names} on {self._device.id} ({self._task.target.name})") as note:
            self._rounds.run(field, count, budget_s, note)
            note("profiling")
            for entry, team in teams.items():
                yield entry, [it for new in team for it in self._outcomes(entry, new)]

    def _contestants(self, entry: Entry) -> Iterator[Contestant]:
        # Half the cores is ExecuTorch's default on Android.
        many = len(self._cores) or self._facts.cores // 2
        usual = [1] if self._facts.emulated else [1, max(1, many)]
        for threads in dict.fromkeys(self._settings.threads or usual):
            contestant = self._contestant(entry.subject, threads)
            if entry.baseline and threads in (entry.baseline_threads or [threads]):
                contestant.baseline = self._contestant(entry.baseline, threads)
            yield contestant

    def _contestant(self, subject: Subject, threads: int) -> Contestant:
        settings, emulated = self._settings, self._facts.emulated
        paced_s = _PACED_ROUND_CALLS / settings.rate_hz if settings.rate_hz else 0
        round_s = max(_EMULATED_ROUND_S if emulated else _ROUND_S, paced_s)
        job = Job(
            program=subject.program,
            method=subject.method,
            inputs=subject.inputs,
            threads=threads,
            cores=self._cores,
            warmup=0 if emulated and settings.warmup is None else settings.warmup,
            iterations=settings.iterations
            or (_EMULATED_ITERATIONS if emulated else _MOST_ITERATIONS),
            time_limit_s=0.0 if settings.iterations else round_s,
            rate_hz=settings.rate_hz,
            sensors=[it.path for it in self._facts.sensors],
        )
        bundle = build_runner(self._task.target.abi, subject.runtime)
        return Contestant(subject, RemoteRunner(self._device, bundle, self._store), job)

    def _outcomes(self, entry: Entry, new: Contestant) -> Iterator[Outcome]:
        row, comparison = self._row(new), None
        old_row = self._row(new.baseline) if new.baseline else None
        if new.baseline and old_row and row.measured and old_row.measured:
            medians = (new.medians_ms, new.baseline.medians_ms)
            threshold = self._options.threshold_percent
            comparison = compare_rows(row, old_row, medians, threshold, paired=True)
        if row.measured:
            row = entry.judge(row, comparison)
        yield self._with_details(row, new)
        if new.baseline and old_row:
            yield self._with_details(old_row, new.baseline)

    def _row(self, contestant: Contestant) -> Row:
        pin = self._settings.pin if self._cores else None
        return row_of(contestant, self._task.target.name, self._info, pin)

    def _with_details(self, row: Row, contestant: Contestant) -> Outcome:
        """Tracing costs time, so it gets passes of its own, whose failure loses no row."""
        subject, emulated, options = contestant.subject, self._facts.emulated, self._options
        if not row.measured:
            return Outcome(row, subject)
        warmup = 0 if emulated else _PROFILE_WARMUP
        job = replace(contestant.job, warmup=warmup, iterations=1, rate_hz=None)
        samples = RawSamples(sensors=self._facts.sensors, rounds=tuple(contestant.rounds))
        etdump = b""
        with suppress(DeviceError):
            if options.profile:
                passes = [
                    contestant.runner.run(replace(job, profile=True), options.timeout_s).kernels
                    for _ in range(1 if emulated else _PROFILE_PASSES)
                ]
                profile = kernel_times(subject, passes)
                joined = {(code, it.module) for it in profile for code in it.codes}
                findings = tuple(it for it in subject.findings if (it.code, it.module) in joined)
                samples = samples.model_copy(update={"profile": profile, "findings": findings})
            if options.etdump:
                etdump = contestant.runner.run(replace(job, etdump=True), options.timeout_s).etdump
        if options.etdump and not etdump:
            log.warning("%s has no ETDump: only ExecuTorch's own runtime writes one.", row.label)
        return Outcome(row, subject, samples, etdump)
