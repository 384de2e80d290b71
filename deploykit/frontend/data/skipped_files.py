"""Accounts for the files of a folder that gave no sample, and refuses it if they are most of it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.support.errors import BadInputError
from deploykit.support.progress import warn_once

# Data sets keep labels of these formats in a folder of their own, under the samples' names.
_LABEL_SUFFIXES = (".txt", ".json", ".xml", ".csv", ".npy", ".png")
# One file with many samples may lie beside so many of different formats, such as a script or a log.
_STRAY_FILES = 5
_NAMED_FORMATS = 6  # More would not fit in a message.


@dataclass(frozen=True)
class SkippedFiles:
    """`read` and `skipped` say for each file how many it stands for, as only some may be tried."""

    path: Path
    files: Sequence[Path]
    read: Mapping[Path, int]
    skipped: Mapping[Path, int]

    def require_minority(self, samples: Iterable[object], remedy: str, cause: str = "") -> None:
        """Labels and sidecars belong to a sample that was read, so they do not count against it."""
        companions, used = self._companions(), sum(self.read.values())
        lost = {file: count for file, count in self.skipped.items() if file not in companions}
        count, formats = sum(lost.values()), len({file.suffix.lower() for file in lost})
        if count <= used or (count == formats <= _STRAY_FILES and _has(samples, count)):
            return
        problem = (
            f"Most of {self.path} would be skipped: {_formats(lost)}. "
            f"Only {_formats(self.read)} can be read."
            if used
            else f"{self.path} holds no sample that can be read, only {_formats(lost)}."
        )
        raise BadInputError(
            f"{problem} {cause}".strip(),
            f"{remedy} If they are no data, give --calibration a folder or file without them.",
        )

    def warn(self) -> None:
        if self.skipped:
            example = min(self.skipped).relative_to(self.path)
            said = f"{_formats(self.skipped)} in {self.path.resolve().name} are not read"
            warn_once(f"{said}, such as {example.as_posix()}.")

    def _companions(self) -> set[Path]:
        """The skipped files that are named after a sample, which has at most one of each format."""
        tried, readable = (
            {(file.parent, file.suffix.lower()) for file in files}
            for files in (self.skipped, self.read)
        )
        unreadable, suffixes = tried - readable, {suffix for _, suffix in readable}
        samples = [
            file
            for file in self.files
            if file not in self.skipped
            and file.suffix.lower() in suffixes
            and (file.parent, file.suffix.lower()) not in unreadable
        ]
        names = Counter[tuple[Path | None, str]]()
        names.update((folder, file.stem) for file in samples for folder in (file.parent, None))
        taken, found = Counter[tuple[tuple[Path | None, str], str]](), set[Path]()
        for file in sorted(self.skipped):
            suffix = file.suffix.lower()
            folder = None if suffix in _LABEL_SUFFIXES else file.parent
            for name in ((folder, stem) for stem in _stems(file)):
                if taken[name, suffix] < names[name]:
                    taken[name, suffix] += 1
                    found.add(file)
                    break
        return found


def _stems(file: Path) -> Iterator[str]:
    """The file cat_1.jpg.json could belong to a sample named cat_1.jpg, cat_1 or cat."""
    ends = [match.start() for match in re.finditer(r"[._ -]", file.name)]
    return (file.name[:end] for end in reversed(ends))


def _has(samples: Iterable[object], count: int) -> bool:
    return any(number >= count for number, _ in enumerate(samples, start=1))


def _formats(files: Mapping[Path, int]) -> str:
    """Describes files as in "30 .heic, 2 .png file(s)"."""
    counts = Counter[str]()
    for file, count in files.items():
        counts[file.suffix.lower() or "suffixless"] += count
    ranked = sorted(counts.items(), key=lambda entry: (-entry[1], entry[0]))
    if rest := ranked[_NAMED_FORMATS:]:
        ranked[_NAMED_FORMATS:] = [("other", sum(count for _, count in rest))]
    about = "about " if any(count != 1 for count in files.values()) else ""
    return f"{about}{', '.join(f'{count} {suffix}' for suffix, count in ranked)} file(s)"
