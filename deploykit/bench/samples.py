"""The raw samples behind a row."""

from typing import Literal

from deploykit.devices.cores import Sensor
from deploykit.documents import Record, read_document
from deploykit.findings import Finding
from deploykit.results import Conditions, Row, Run
from deploykit.runner.protocol import Measurement


class Round(Record):
    """One fresh process."""

    start_s: float  # Since the epoch, by the host's clock.
    before: Conditions
    after: Conditions
    throttled: bool
    discarded: bool = False  # It was repeated, and counts in no figure.
    measurement: Measurement


class KernelTime(Record):
    kernel: str
    module: str | None
    delegated: bool
    calls: int
    ms: float
    share: float
    codes: tuple[str, ...] = ()  # Of the findings and rewrites at that module.


class RawSamples(Record):
    format: Literal[1] = 1
    sensors: tuple[Sensor, ...] = ()
    rounds: tuple[Round, ...]
    profile: tuple[KernelTime, ...] = ()  # The largest first.
    findings: tuple[Finding, ...] = ()  # Those that the profile refers to.

    @property
    def kept(self) -> list[Measurement]:
        return [it.measurement for it in self.rounds if not it.discarded]


def read_samples(run: Run, row: Row) -> RawSamples | None:
    if row.samples is None:
        return None
    return read_document(run.folder / row.samples, RawSamples, "Copy the whole run folder.")
