"""Writes generated files into a folder of the user's, without touching what the user wrote."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from deploykit.support.documents import Record, read_document
from deploykit.support.errors import BadInputError
from deploykit.support.files import sha256_of, write_atomically
from deploykit.support.outputs import remove_files, require_output_folder, writing_to

_InsideFolder = Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class _Listing(Record):
    format: Literal[1] = 1
    files: dict[_InsideFolder, tuple[str, ...]]  # The SHA-256 of each content that it may have.


def write_generated(folder: Path, owner: str, contents: Mapping[str, bytes]) -> None:
    """Replaces the files that were last written for `owner`, unless one has been edited since."""
    require_output_folder(folder, lambda _: True)
    listing = _listing(folder, owner)
    digests: dict[str, tuple[str, ...]] = {
        name: (hashlib.sha256(data).hexdigest(),) for name, data in contents.items()
    }
    with writing_to(folder):
        earlier = _listed(listing)
        known = {
            name: (*earlier.get(name, ()), *digests.get(name, ())) for name in earlier | digests
        }
        own = {name for name in known if _has_content(folder / name, known[name])}
        for name in contents:
            if name not in own and (folder / name).exists():
                cause = "has been edited" if name in earlier else "is not one that deploykit wrote"
                raise BadInputError(
                    f"{folder / name} {cause}, so nothing was written.",
                    "Move that file away, or choose another folder with -o.",
                )
        # Until the last file is in place, each may have its old or its new content.
        write_atomically(listing, _Listing(files=known).model_dump_json(indent=2))
        for name, data in contents.items():
            write_atomically(folder / name, data)
        remove_files(folder, own - contents.keys())
        write_atomically(listing, _Listing(files=digests).model_dump_json(indent=2))


@dataclass(frozen=True)
class GeneratedFile:
    """One of the files that `write_generated` wrote for `owner`."""

    folder: Path
    owner: str
    name: str

    def is_unchanged(self) -> bool:
        digests = _listed(_listing(self.folder, self.owner)).get(self.name, ())
        return _has_content(self.folder / self.name, digests)

    def replace(self, data: bytes) -> None:
        """Gives it another content, which still counts as deploykit's own."""
        listing, digest = _listing(self.folder, self.owner), hashlib.sha256(data).hexdigest()
        files = _listed(listing)
        files[self.name] = (sha256_of(self.folder / self.name), digest)
        with writing_to(self.folder):
            write_atomically(listing, _Listing(files=files).model_dump_json(indent=2))
            write_atomically(self.folder / self.name, data)


def _listing(folder: Path, owner: str) -> Path:
    return folder / f".deploykit-{owner}.json"


def _listed(listing: Path) -> dict[str, tuple[str, ...]]:
    remedy = "Delete it, with the files that it lists."
    return dict(read_document(listing, _Listing, remedy).files) if listing.is_file() else {}


def _has_content(path: Path, digests: tuple[str, ...]) -> bool:
    return path.is_file() and sha256_of(path) in digests
