"""Reads files that must be decoded to become samples, such as photographs, sounds or texts."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from deploykit.frontend.user_code import blamed_on
from deploykit.support.errors import BadInputError
from deploykit.support.progress import log, step

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
MOST_FILES = 200  # More would hardly move a range, and every pass over them takes time.


def is_photo(file: Path) -> bool:
    return file.suffix.lower() in PHOTO_SUFFIXES


def without_folders(message: str) -> str:
    """Shortens each absolute path to its last part, as the folders may hold the user's name."""
    return re.sub(r"(?<![\w.])(?:[A-Za-z]:)?[/\\](?:[^/\\:'\"\n]+(?<! )[/\\])+", "", message)


class MediaFiles:
    """Each file is decoded once. `decode` returns a sample, yields several, or returns None."""

    def __init__(
        self, files: Sequence[Path], decode: Callable[[Path], Any], action: str, remedy: str
    ) -> None:
        self._files, self._decode, self._action, self._remedy = files, decode, action, remedy
        self.read: list[Path] = []
        self.skipped: list[Path] = []
        self.failures: list[BadInputError] = []  # The first for each kind of file.

    def __iter__(self) -> Iterator[tuple[Path, Any]]:
        """A kind of file that never decodes is no data. Any other failure is an error."""
        chosen = _spread_evenly(self._files)
        failed: dict[str, BadInputError] = {}
        decoded: set[str] = set()
        with step("Reading the calibration files") as note:
            for number, file in enumerate(chosen, start=1):
                note(f"{number} of {len(chosen)}")
                try:
                    samples = self._samples_of(file)
                except BadInputError as error:
                    samples = []
                    failed.setdefault(_kind(file), error)
                (self.read if samples else self.skipped).append(file)
                decoded |= {_kind(file)} if samples else set()
                for kind in decoded & failed.keys():
                    raise failed[kind]
                yield from ((file, sample) for sample in samples)
        self.failures = list(failed.values())
        if self.read and len(chosen) < len(self._files):
            folders = len({file.parent for file in self._files})
            among = f"its {folders} folders" if folders > 1 else "the folder"
            said = f"{len(chosen)} of the {len(self._files)} files are used"
            log.info("Of the calibration data, %s, spread evenly over %s", said, among)

    def _samples_of(self, file: Path) -> list[Any]:
        with blamed_on(f"{self._action} {file}", self._remedy):
            result = self._decode(file)
            if isinstance(result, Iterator):
                return list(result)
        return [] if result is None else [result]


def _spread_evenly(files: Sequence[Path]) -> list[Path]:
    """Takes a file from each folder in turn, and always gives the same ones in the same order.

    The turns are shuffled, or else every held-out sample could be of one class.
    """
    groups: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for file in sorted(files, key=_natural_order):
        groups[file.parent, _kind(file)].append(file)
    turns, generator = list[tuple[Path, str]](), random.Random(0)
    for taken in range(MOST_FILES):
        left = [key for key, group in groups.items() if len(group) > taken]
        turns += generator.sample(left, min(len(left), MOST_FILES - len(turns)))
    picks = {key: _evenly_spaced(groups[key], turns.count(key)) for key in set(turns)}
    return [next(picks[key]) for key in turns]


def _evenly_spaced(files: Sequence[Path], count: int) -> Iterator[Path]:
    return (files[index * len(files) // count] for index in range(count))


def _natural_order(file: Path) -> str:
    """Frame 2 comes before frame 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), file.as_posix())


def _kind(file: Path) -> str:
    return "photo" if is_photo(file) else file.suffix.lower()
