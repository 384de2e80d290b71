"""Measures the plans of one model, which become ready one after another."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace

from deploykit.bench.series import Series
from deploykit.bench.session import Session
from deploykit.bench.subject import load_subject
from deploykit.formats.artifact import Artifact
from deploykit.support.errors import DeviceError
from deploykit.support.interrupts import Cancelled, Interrupt


class PlanMeter(AbstractContextManager["PlanMeter"]):
    """An emulator's counts are exact, so it counts each plan while the next one is exported.

    Times are taken at the end, when all plans can take turns on a device that is equally warm.
    """

    def __init__(self, session: Session, interrupt: Interrupt, threads: int) -> None:
        """`interrupt` is that of the session's device."""
        self._session, self._interrupt, self._threads = session, interrupt, threads
        self._worker = ThreadPoolExecutor(1)
        self._counted: dict[str, Future[Series]] = {}  # By the program's digest.

    def announce(self, artifact: Artifact) -> None:
        """Says that this program will be asked for. Its folder must stay until then."""
        digest = artifact.manifest.sha256
        if self._session.facts.emulated and digest not in self._counted:
            self._counted[digest] = self._worker.submit(self._count, self._series(artifact))

    def measure(self, artifacts: Sequence[Artifact]) -> list[Series]:
        """Each program must have been announced, though perhaps with another manifest."""
        wanted = list(map(self._series, artifacts))
        if not self._session.facts.emulated:
            self._take_rounds(wanted)
            return wanted
        counted = (self._counted[each.subject.sha256].result() for each in wanted)
        return [
            replace(series, subject=each.subject, planned=each.planned)
            for series, each in zip(counted, wanted, strict=True)
        ]

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self._interrupt.trigger(Cancelled())
        self._worker.shutdown(cancel_futures=True)

    def _series(self, artifact: Artifact) -> Series:
        return self._session.series(load_subject(artifact.folder), self._threads)

    def _count(self, series: Series) -> Series:
        """If the device is lost, the plans that it has counted keep their rows."""
        try:
            self._take_rounds([series])
        except DeviceError as error:
            series.error = error
        return series

    def _take_rounds(self, all_series: Sequence[Series]) -> None:
        with self._session.turn():
            list(self._session.measure(all_series))
