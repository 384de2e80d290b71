"""What the peers have in common: their settings, and conversions that are kept in the cache."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import metadata
from inspect import getfile
from pathlib import Path
from subprocess import run
from typing import ClassVar

import torch
from torch.utils.flop_counter import FlopCounterMode

from deploykit.formats.config.target import Target
from deploykit.frontend.loading import Model
from deploykit.frontend.structure import Tensors
from deploykit.support.errors import SetupError, summarize
from deploykit.support.files import cached_folder, combined_digest, sha256_of
from deploykit.support.tensors import Array
from deploykit.support.tools import run_tool
from deploykit.support.versions import installed_version

FP32_LANES, FP16_LANES = 4, 8
_FAILURE = "failure.txt"


class ConversionError(Exception):
    pass


@dataclass(frozen=True)
class Setting:
    """One way for a tool to run a model."""

    name: str
    file: Callable[[], Path]  # This converts the model, or raises ConversionError.
    options: Mapping[str, bool | int] = field(default_factory=dict)  # For peer_runtimes.load.
    # It is a safer and slower form of these earlier settings, so it is needless if one passes.
    safer_than: tuple[str, ...] = ()
    least_float_instructions: float = 0  # It cannot do with fewer vector multiply-adds.


@dataclass(frozen=True)
class Source:
    """A model at one size, with calibration samples of that size."""

    model: Model
    calibration: Sequence[Tensors]
    digest: str  # It stands for the model and its calibration in the cache.

    @property
    def example(self) -> Tensors:
        return self.calibration[0]

    def feeds(self, name: str) -> list[dict[str, Array]]:
        return [
            {name.format(index): tensor.numpy() for index, tensor in enumerate(inputs)}
            for inputs in self.calibration
        ]

    @property
    def multiply_adds(self) -> float:
        return sum(self._flops.values()) / 2

    @property
    def convolution_multiply_adds(self) -> float:
        return self._flops.get(torch.ops.aten.convolution, 0) / 2

    @cached_property
    def _flops(self) -> dict[object, int]:
        with FlopCounterMode(display=False) as counter:
            self.model(self.example)
        return dict(counter.get_flop_counts()["Global"])


@dataclass(frozen=True)
class Peer:
    name: ClassVar[str]
    runtime: ClassVar[str]  # The package that has a wheel for aarch64.
    converters: ClassVar[tuple[str, ...]]  # The other packages that it needs on the host.

    source: Source

    def settings(self, target: Target) -> list[Setting]:
        """Those that could be the fastest on the target, with the likeliest first."""
        raise NotImplementedError

    @classmethod
    def is_installed(cls) -> bool:
        return all(map(installed_version, (cls.runtime, *cls.converters)))

    @cached_property
    def digest(self) -> str:
        parts = {name: metadata.version(name) for name in (self.runtime, *self.converters)}
        code = sha256_of(Path(getfile(type(self))))
        return combined_digest(parts | {"model": self.source.digest, "code": code})

    def conversion(
        self, name: str, convert: Callable[..., object], *origins: Callable[[], Path]
    ) -> Callable[[], Path]:
        """`convert` gets the origins and the file to write. A failure is kept in its place."""

        def build(folder: Path) -> None:
            try:
                with redirect_stdout(sys.stderr):
                    convert(*(origin() for origin in origins), folder / name)
            except SetupError:
                raise
            except Exception as error:
                known = isinstance(error, ConversionError)
                (folder / _FAILURE).write_text(str(error) if known else summarize(error))

        @cache
        def file() -> Path:
            folder = cached_folder(f"benchmark/{self.digest}/{name}", build)
            if (folder / _FAILURE).exists():
                raise ConversionError((folder / _FAILURE).read_text())
            return folder / name

        return file


def run_converter(*command: str | Path, result: Path) -> None:
    """Native converters run in a process of their own, as they abort on some models."""
    done = run(
        command, cwd=result.parent, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode or not result.exists():
        last_words = " ".join((done.stdout + done.stderr).split())[-200:]
        raise ConversionError(f"the converter ends with status {done.returncode}: {last_words}")


def unpacked_wheel(package: str, version: str, *options: str) -> Path:
    """A folder for PYTHONPATH. The options tell pip of another platform."""

    def fetch(folder: Path) -> None:
        run_tool(
            *(sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"),
            *(*options, "--no-compile", "--target", folder, f"{package}=={version}"),
            failure=f"The wheel of {package} {version} could not be downloaded.",
            remedy="Check that pip can reach its index.",
        )

    platform = combined_digest({"options": repr(options), "python": sys.version})
    return cached_folder(f"benchmark/wheels-{platform}/{package}-{version}", fetch)
