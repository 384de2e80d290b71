"""Compares two candidates on a device, and remembers the outcome across an interruption."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Literal

from deploykit.accuracy import worst_sqnr_db
from deploykit.artifact import Artifact
from deploykit.devices.base import Device
from deploykit.devices.conditions import counters_unlocked
from deploykit.devices.turns import taking_turn
from deploykit.documents import Record, read_document
from deploykit.errors import BadInputError
from deploykit.files import write_atomically
from deploykit.runner.bundle import Bundle
from deploykit.runner.protocol import Job, Measurement
from deploykit.runner.remote import RemoteRunner
from deploykit.trials import Objective

_ROUNDS, _ROUND_S, _WARMUP, _MAX_ITERATIONS = 7, 0.3, 3, 5000


@dataclass(frozen=True)
class Entrant:
    artifact: Artifact
    threads: int

    @property
    def key(self) -> str:
        return f"{self.artifact.manifest.sha256}/{self.threads}"


class Duel(Record):
    value: float
    ratio: float
    sqnr_db: float  # On the device.


class _Journal(Record):
    format: Literal[1] = 1
    outcomes: dict[str, Duel]
    profiles: dict[str, dict[str, float]]


class Referee:
    def __init__(
        self,
        device: Device,
        bundle: Bundle,
        cores: Sequence[int],
        objective: Objective,
        journal: Path,
        timeout_s: float,
    ) -> None:
        self._device, self._bundle, self._cores = device, bundle, cores
        self._objective, self._path, self._timeout_s = objective, journal, timeout_s
        self._counted: dict[str, Measurement] = {}
        try:
            self._journal = read_document(journal, _Journal, "")
        except BadInputError:
            self._journal = _Journal(outcomes={}, profiles={})

    @property
    def resumed(self) -> bool:
        return bool(self._journal.outcomes)

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)

    def compare(self, challenger: Entrant, holder: Entrant) -> Duel:
        """Times are taken in turn, so that heat and background load weigh on both alike."""
        key = f"{challenger.key} {holder.key}"
        if key not in self._journal.outcomes:
            values, ratios = [], []
            self._bundle.require_support("it", challenger.artifact.program)
            with self._turn() as runner:
                for number in range(1 if self._objective == "instructions" else _ROUNDS):
                    order = (challenger, holder) if number % 2 else (holder, challenger)
                    runs = {
                        it.key: self._run(runner, it) for it in {x.key: x for x in order}.values()
                    }
                    values.append(self._value(runs[challenger.key]))
                    ratios.append(values[-1] / self._value(runs[holder.key]))
            sqnr = worst_sqnr_db(
                challenger.artifact.reference_outputs(), runs[challenger.key].arrays()
            )
            self._journal.outcomes[key] = Duel(
                value=median(values), ratio=median(ratios), sqnr_db=sqnr
            )
            write_atomically(self._path, self._journal.model_dump_json())
        return self._journal.outcomes[key]

    def profile(self, entrant: Entrant) -> dict[str, float]:
        """Each kernel's share of an inference."""
        if entrant.key not in self._journal.profiles:
            with self._turn() as runner:
                kernels = runner.run(
                    replace(self._job(entrant), profile=True), self._timeout_s
                ).kernels
            total = sum(it.duration_ns for it in kernels) or 1
            self._journal.profiles[entrant.key] = {it.name: 0.0 for it in kernels}
            for it in kernels:
                self._journal.profiles[entrant.key][it.name] += it.duration_ns / total
        return self._journal.profiles[entrant.key]

    @contextmanager
    def _turn(self) -> Iterator[RemoteRunner]:
        """Other jobs may use the device while the next candidate is being exported."""
        with taking_turn(self._device) as turn, counters_unlocked(turn):
            yield RemoteRunner(turn, self._bundle)

    def _job(self, entrant: Entrant) -> Job:
        program, inputs = entrant.artifact.program, entrant.artifact.sample_inputs()
        return Job(program=program, inputs=inputs, threads=entrant.threads, cores=self._cores)

    def _run(self, runner: RemoteRunner, entrant: Entrant) -> Measurement:
        if self._objective != "instructions":
            timed = replace(
                self._job(entrant),
                warmup=_WARMUP,
                iterations=_MAX_ITERATIONS,
                time_limit_s=_ROUND_S,
            )
            return runner.run(timed, self._timeout_s)
        if entrant.key not in self._counted:
            self._counted[entrant.key] = runner.run(self._job(entrant), self._timeout_s)
        return self._counted[entrant.key]

    def _value(self, measurement: Measurement) -> float:
        field = {"latency": "wall_ns", "cpu": "cpu_ns", "instructions": "instructions"}[
            self._objective
        ]
        values = [value for it in measurement.iterations if (value := getattr(it, field))]
        if not values:
            raise BadInputError(
                f"{self._device.id} does not let the shell count instructions.",
                "Use --device virtual, or a physical phone with --objective latency.",
            )
        return float(median(values))
