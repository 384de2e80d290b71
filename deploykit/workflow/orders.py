"""Turns models, targets and devices into orders, less what an earlier attempt has done."""

from collections.abc import Sequence

from deploykit.bench.baseline import no_pair_error, with_baseline
from deploykit.bench.measure import pinned_cores
from deploykit.bench.recorder import Position, Recorder, kept_place
from deploykit.bench.rows import failed_row
from deploykit.bench.subject import Subject
from deploykit.bench.task import Entry, Outcome, Task
from deploykit.farm.pool import Pool
from deploykit.farm.scheduler import Order
from deploykit.farm.stations import Fleet, Station
from deploykit.progress import log
from deploykit.results import DeviceInfo, Row, Run
from deploykit.target import BenchSettings, Target
from deploykit.workflow.models import Lineup, require_runnable

Placement = tuple[Station | Pool, Target]


class OrderBook:
    def __init__(
        self,
        lineup: Lineup,
        settings: BenchSettings,
        recorder: Recorder,
        baseline: Run | None,
        earlier: Run | None,
    ) -> None:
        self._lineup, self._settings, self._recorder = lineup, settings, recorder
        self._baseline, self._earlier = baseline, earlier
        self._fleets: dict[Station, Fleet] = {}
        self._positions: dict[Entry, Position] = {}

    def record(self, entry: Entry, outcomes: list[Outcome]) -> None:
        self._recorder.add(self._positions[entry], outcomes)

    def orders(self, places: Sequence[Placement]) -> list[Order]:
        """Whatever can be refused is, before the first export and before the first row."""
        for source, target in places:
            self._lineup.require_engines(target)
            if isinstance(source, Station) and source.facts:
                pinned_cores(self._settings.over(target.bench).pin, target, source.facts, source.id)
        orders = [order for at, place in enumerate(places) for order in self._orders(at, *place)]
        self._require_a_pair(places)
        for at, (source, target) in enumerate(places):
            if isinstance(source, Station) and source.failure:
                self._unreachable(at, source, target)
        return [it for it in orders if it.task.entries]

    def _orders(self, at: int, source: Station | Pool, target: Target) -> list[Order]:
        if isinstance(source, Station) and source.failure:
            return []
        groups, settings = self._lineup.entries(target), self._settings.over(target.bench)
        lone = sum(it.subject.role == "subject" for group in groups for it in group) == 1
        device = source.id if isinstance(source, Station) else None
        pending: list[list[Entry]] = []
        for group in groups:
            pending.append([])
            for entry in group:
                if self._baseline:
                    entry = with_baseline(entry, target.name, self._baseline, lone=lone)
                for subject in filter(None, (entry.subject, entry.baseline)):
                    require_runnable(subject, target)
                self._positions[entry] = (at, len(self._positions))
                if not self._is_done(entry, Task(target, settings, []), device):
                    pending[-1].append(entry)
        if not isinstance(source, Station):
            return [Order(Task(target, settings, it), source, retries=True) for it in pending]
        fleet = self._fleets.setdefault(source, Fleet(source.id, [source]))
        entries = [entry for group in pending for entry in group]
        return [Order(Task(target, settings, entries), fleet, retries=False)]

    def _is_done(self, entry: Entry, task: Task, device: str | None) -> bool:
        if self._earlier is None:
            return False
        wanted = {it.name: it for it in (entry.subject, entry.baseline) if it}
        rows = [
            row
            for row in self._earlier.rows
            if row.name in wanted
            and row.target == task.target.name
            and device in (None, row.device.id)
        ]
        if not _complete(rows, wanted, task.settings):
            return False
        log.info("Keeping the earlier result of %s on %s", entry.subject.name, rows[0].device.id)
        # Budgets may have changed since.
        rows = [it if it.role == "baseline" else entry.judge(it, it.comparison) for it in rows]
        self._recorder.adopt(self._positions[entry], self._earlier, rows)
        return True

    def _require_a_pair(self, places: Sequence[Placement]) -> None:
        def pairs(entry: Entry) -> bool:
            threads = self._settings.over(places[self._positions[entry][0]][1].bench).threads
            common = not (threads and entry.baseline_threads) or {*threads} & {
                *entry.baseline_threads
            }
            return bool(entry.baseline and common)

        if self._baseline and self._positions and not any(map(pairs, self._positions)):
            names = [
                f"{it.subject.name} ({places[at][1].name})"
                for it, (at, _) in self._positions.items()
            ]
            raise no_pair_error(names, self._baseline)

    def _unreachable(self, at: int, station: Station, target: Target) -> None:
        """Nothing is exported for it. Under --resume, what it measured earlier stays."""
        assert station.failure
        earlier = self._earlier.rows if self._earlier else ()
        kept = [
            it
            for it in earlier
            if it.measured and (it.device.id, it.target) == (station.id, target.name)
        ]
        if self._earlier:
            self._recorder.adopt((at, 0), self._earlier, kept)
        known = {"target": target.name, "device": DeviceInfo(id=station.id)}
        missing = [it.name for it in self._lineup.models if it.serves(target)]
        missing = [name for name in missing if all(row.name != name for row in kept)]
        self._recorder.add(
            (at, 1), [Outcome(failed_row(known | {"name": it}, station.failure)) for it in missing]
        )


def _complete(rows: Sequence[Row], subjects: dict[str, Subject], settings: BenchSettings) -> bool:
    """Whether these rows are what measuring again would give."""
    threads = {row.threads for row in rows}
    return (
        {row.name for row in rows} == set(subjects)
        and all(row.measured and row.artifact == kept_place(subjects[row.name]) for row in rows)
        and all(row.method == subjects[row.name].method for row in rows)
        and all(row.rate_hz == settings.rate_hz for row in rows)
        and all(row.pin == settings.pin or row.device.emulated for row in rows)
        and threads == set(settings.threads or threads)
    )
