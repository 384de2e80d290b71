"""Writes a run folder as its rows arrive, from any thread."""

import re
import shutil
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from deploykit.bench.subject import Subject, keep_subject
from deploykit.bench.task import Outcome
from deploykit.errors import BadInputError
from deploykit.files import combined_digest, replacing_folder, write_atomically
from deploykit.results import RESULTS, Results, Row, Run
from deploykit.versions import own_version

SAMPLES, ARTIFACTS = "samples", "artifacts"
_OWN_NAME = re.compile(r".*-[0-9a-f]{12}(\.json|\.etdp)?")
Position = tuple[int, ...]


class Recorder:
    """An earlier run in the same folder stays whole until there is a row to replace it."""

    def __init__(self, folder: Path, reports: Sequence[str]) -> None:
        self._folder, self._reports = folder, reports
        self._rows: dict[Position, Sequence[Row]] = {}
        self._lock = threading.Lock()

    @property
    def run(self) -> Run:
        return Run(self._folder, tuple(it for key in sorted(self._rows) for it in self._rows[key]))

    def add(self, position: Position, outcomes: Iterable[Outcome]) -> None:
        with self._lock:
            self._rows[position] = [self._store(it) for it in outcomes]
            self._write()

    def adopt(self, position: Position, run: Run, rows: Sequence[Row]) -> None:
        """Rows of another run, or of an earlier one in this folder, with their files."""
        for place in {it for row in rows for it in _places(row)}:
            source, copy = run.folder / place, self._folder / place
            if not source.exists():
                raise BadInputError(f"{source} is missing.", "Copy the whole run folder.")
            if source.is_dir() and not copy.exists():
                with replacing_folder(copy) as staging:
                    shutil.copytree(source, staging, dirs_exist_ok=True)
            elif not copy.exists():
                write_atomically(copy, source.read_bytes())
        self._rows[position] = rows

    def finish(self) -> Run:
        """Also removes the files that only an earlier run referred to."""
        self._write()
        used = {self._folder / it for row in self.run.rows for it in _places(row)}
        for path in (*self._folder.glob(f"{SAMPLES}/*"), *self._folder.glob(f"{ARTIFACTS}/*")):
            if path not in used and _OWN_NAME.fullmatch(path.name):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        return self.run

    def _write(self) -> None:
        for name in self._reports:  # An earlier run's must not pass for this one's.
            (self._folder / name).unlink(missing_ok=True)
        results = Results(deploykit_version=own_version(), results=self.run.rows)
        write_atomically(self._folder / RESULTS, results.model_dump_json(indent=2))

    def _store(self, outcome: Outcome) -> Row:
        row, places = outcome.row, {}
        if subject := outcome.subject:
            places["artifact"] = kept_place(subject)
            if not (self._folder / places["artifact"]).exists():
                with replacing_folder(self._folder / places["artifact"]) as staging:
                    keep_subject(subject, staging)
        if outcome.samples:
            text = outcome.samples.model_dump_json()
            name = f"{SAMPLES}/{_file_name(row.name, combined_digest({row.label: text}))}"
            places["samples"] = f"{name}.json"
            write_atomically(self._folder / places["samples"], text)
            if outcome.etdump:
                places["etdump"] = f"{name}.etdp"
                write_atomically(self._folder / places["etdump"], outcome.etdump)
        return row.model_copy(update=places)


def kept_place(subject: Subject) -> str:
    """Differs with the program, the manifest and the inputs."""
    return f"{ARTIFACTS}/{_file_name(subject.stem, subject.digest)}"


def _places(row: Row) -> list[str]:
    return [it for it in (row.artifact, row.samples, row.etdump) if it]


def _file_name(name: str, digest: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', name).strip('-')[:40] or 'model'}-{digest[:12]}"
