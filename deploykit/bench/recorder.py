"""Writes a run folder as its rounds arrive, from any thread."""

import re
import shutil
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from deploykit.bench.series import Series
from deploykit.bench.subject import Subject, kept_files
from deploykit.formats.artifact import GIVEN_INPUTS
from deploykit.formats.results import (
    ARTIFACTS,
    NO_DEVICE,
    RESULTS,
    SAMPLES,
    Results,
    Row,
    Run,
    Status,
    missing_row,
)
from deploykit.support.documents import read_document
from deploykit.support.errors import BadInputError
from deploykit.support.files import combined_digest, replacing_folder, write_atomically
from deploykit.support.outputs import remove_files, writing_to
from deploykit.support.versions import own_version

# Each write repeats all the rounds so far, so the next waits this many times as long as it took.
_PAUSE_FACTOR = 20
# Until a command has finished with the folder, a failing row of this name says so.
UNFINISHED_RUN, UNFINISHED_MERGE = "the export", "the merge"
_UNFINISHED_ERRORS = {
    UNFINISHED_RUN: "A later run ended before measuring was complete.\nRun it again.",
    UNFINISHED_MERGE: "A merge into this folder did not finish.\nRun it again.",
}


@contextmanager
def recording(
    folder: Path, reports: Sequence[str], unfinished: str = UNFINISHED_RUN
) -> Iterator["Recorder"]:
    with writing_to(folder, SAMPLES, ARTIFACTS):
        yield Recorder(folder, reports, unfinished)


class Recorder:
    """Until `finish`, whatever it writes has not passed, and keeps the folder's earlier rows that
    no new one replaces. So a kill leaves no false verdict, and loses no baseline."""

    def __init__(self, folder: Path, reports: Sequence[str], unfinished: str) -> None:
        self.rows: dict[Hashable, Sequence[Row]] = {}  # In the order in which the keys came.
        self.earlier = Run(folder, ())  # What the folder held.
        self._folder, self._reports = folder, reports
        self._lock, self._due = threading.Lock(), 0.0
        self._own: set[str] = set()  # Nothing else in the folder is ever deleted.
        with suppress(BadInputError):
            stored = read_document(folder / RESULTS, Results, "")
            self.earlier, self._own = stored.run(folder), stored.places
        self.strict = self.earlier.strict
        self.dropped: Sequence[str] = self.earlier.dropped
        self.other_shards: Sequence[tuple[str, str]] = self.earlier.other_shards
        # A place that no row uses may have been left half written or half removed.
        self._whole = {place for row in self.earlier.rows for place in row.places}
        self._mark = missing_row(unfinished, _UNFINISHED_ERRORS[unfinished])
        self._finished = False
        self._saved: Results | None = None

    def outdate(self) -> Callable[[], None]:
        """Takes the earlier run's verdict away. Returns a function that gives it back."""
        paths = [self._folder / name for name in (RESULTS, *self._reports)]
        contents = {path: path.read_bytes() for path in paths if path.is_file()}
        self.write()

        def restore() -> None:
            for path, content in contents.items():
                write_atomically(path, content)

        return restore

    def record(
        self,
        by_subject: Mapping[Subject, Sequence[Series]],
        threshold_percent: float | None,
        *,
        when_due: bool = False,
    ) -> None:
        with self._lock:
            if (start := time.monotonic()) >= self._due or not when_due:
                for subject, own in by_subject.items():
                    self.rows[subject] = [self._store(each, threshold_percent) for each in own]
                self.write()
                self._due = start + _PAUSE_FACTOR * (time.monotonic() - start)

    def record_rows(self, key: Hashable, rows: Sequence[Row]) -> None:
        with self._lock:
            self.rows[key] = rows
            self.write()

    def adopt(self, key: Hashable, run: Run, rows: Sequence[Row]) -> None:
        """Takes over rows of another run, or of an earlier one in this folder, with their files."""
        places = {place for row in rows for place in row.places}
        require_places(run, rows)
        self._claim(places)
        for place in places:
            source, copy = run.folder / place, self._folder / place
            if source.is_dir():
                self._fill(place, partial(_copy_kept, source))
            elif not (copy.exists() and copy.samefile(source)):
                write_atomically(copy, source.read_bytes())
        self.rows[key] = rows

    def write(self) -> Run:
        for name in self._reports:  # An earlier run's reports must not pass for this one's.
            (self._folder / name).unlink(missing_ok=True)
        rows = [row for rows in self.rows.values() for row in rows]
        if not self._finished:
            is_open = any(row.status is Status.INCOMPLETE for row in rows)
            rows += [old for old in self.earlier.rows if not _is_replaced(old, rows)]
            rows += [] if is_open or self._mark in rows else [self._mark]
        used = {place for row in rows for place in row.places}
        self._own |= used
        results = Results(
            deploykit_version=own_version(),
            results=tuple(row for row in rows if row.status is not Status.INCOMPLETE),
            unfinished=tuple(row for row in rows if row.status is Status.INCOMPLETE),
            strict=self.strict,
            dropped=tuple(self.dropped),
            other_shards=tuple(self.other_shards),
            unused=tuple(sorted(self._own - used)),
        )
        self._save(results)
        return results.run(self._folder)

    def finish(self) -> Run:
        """Also removes the files of earlier rows, which stay until now in case they are needed."""
        self._finished = True
        used = {place for row in self.write().rows for place in row.places}
        for place in self._own - used:
            self._remove(place)
        self._own = used
        return self.write()

    def discard(self) -> None:
        """Removes the whole run, and its folder if that holds nothing else."""
        self.rows, self.other_shards = {}, ()
        self.finish()
        remove_files(self._folder.parent, [f"{self._folder.name}/{RESULTS}"])

    def _remove(self, place: str) -> None:
        path = self._folder / place
        if path.is_dir():
            # The later files are found through the earlier ones, so they go first.
            remove_files(path, reversed(kept_files(path)))
            for folder in (path / GIVEN_INPUTS, path, path.parent):
                with suppress(OSError):
                    folder.rmdir()
        else:
            remove_files(self._folder, [place])

    def _claim(self, places: Collection[str]) -> None:
        """Lists places before they are written, so that the next run can remove them."""
        if new := sorted(set(places) - self._own):
            self._own.update(new)
            if self._saved:
                self._save(self._saved.model_copy(update={"unused": (*self._saved.unused, *new)}))
            else:
                self.write()

    def _save(self, results: Results) -> None:
        write_atomically(self._folder / RESULTS, results.model_dump_json(indent=2))
        self._saved = results

    def _fill(self, place: str, write: Callable[[Path], None]) -> None:
        folder = self._folder / place
        if not (place in self._whole and kept_files(folder)):
            # A folder that exists may hold files of the user's, so it must not be replaced.
            with nullcontext(folder) if folder.exists() else replacing_folder(folder) as staging:
                write(staging)
            self._whole.add(place)

    def _store(self, series: Series, threshold_percent: float | None) -> Row:
        row, places = series.row(threshold_percent), {"artifact": kept_place(series.subject)}
        contents: dict[str, str | bytes] = {}
        if series.samples.kept:
            # The name stays the same from round to round, so each write replaces the last.
            digest = combined_digest({row.label: f"{row.device.id} {series.planned.measured_at}"})
            name = f"{SAMPLES}/{_file_name(row.name, digest)}"
            places["samples"] = f"{name}.json"
            contents[places["samples"]] = series.samples.model_dump_json()
            if series.etdump:
                places["etdump"] = f"{name}.etdp"
                contents[places["etdump"]] = series.etdump
        self._claim(places.values())
        self._fill(places["artifact"], series.subject.keep)
        for place, content in contents.items():
            write_atomically(self._folder / place, content)
        return row.model_copy(update=places)


def kept_place(subject: Subject) -> str:
    """Where a run keeps a subject. It differs with the program, the manifest and the inputs."""
    return f"{ARTIFACTS}/{_file_name(subject.model, subject.digest)}"


def is_mark(row: Row) -> bool:
    """Whether the row only says that a command did not finish with the folder."""
    return row.device == NO_DEVICE and row.name in _UNFINISHED_ERRORS


def require_places(run: Run, rows: Sequence[Row]) -> None:
    for path in (run.folder / place for row in rows for place in row.places):
        if not path.exists():
            raise BadInputError(f"{path} is missing.", "Copy the whole run folder.")


def _is_replaced(old: Row, rows: Sequence[Row]) -> bool:
    """Whether a new row has the same case, and is at least as far as the old one."""
    rivals = (new for new in rows if (new.whole_name, new.target) == (old.whole_name, old.target))
    return any(
        (new.measured or not old.measured) and old.is_same_case(new, ["threads"]) for new in rivals
    )


def _copy_kept(source: Path, folder: Path) -> None:
    if not source.samefile(folder):
        for name in kept_files(source):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, folder / name)


def _file_name(name: str, digest: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', name).strip('-')[:40] or 'model'}-{digest[:12]}"
