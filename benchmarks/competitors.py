"""A benchmark model with its data, and what each tool makes of it."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from inspect import getfile
from pathlib import Path

from noise import CALIBRATION_SEEDS, UNSEEN_SEEDS, noise
from peer_litert import LiteRT
from peer_mnn import MNN
from peer_ncnn import Ncnn
from peer_onnx import OnnxRuntime
from peers import FP32_LANES, Peer, Setting, Source

from deploykit import Artifact, ExportOptions, Recipe, load_target
from deploykit.backends.xnnpack import stock
from deploykit.exporting.cache import tensor_digest
from deploykit.exporting.exporter import Exporter
from deploykit.formats.config.options import DEFAULT_EFFORT
from deploykit.formats.config.source import ModelSource
from deploykit.formats.config.target import Target
from deploykit.formats.number_format import STOCK_FORMATS, NumberFormat
from deploykit.frontend.loading import load_model
from deploykit.frontend.structure import Tensors
from deploykit.support.accuracy import worst_sqnr_db
from deploykit.support.files import combined_digest, sha256_of
from deploykit.support.tensors import Array
from deploykit.support.versions import require_versions

PEERS = (LiteRT, OnnxRuntime, Ncnn, MNN)


class Stock(Peer):
    """The stock flow knows no targets, and its programs outlast changes to deploykit."""

    name, runtime, converters = "stock", "executorch", ()

    def settings(self, target: Target) -> list[Setting]:
        least = {NumberFormat.FP32: self.source.multiply_adds / FP32_LANES}
        return [
            Setting(
                str(precision),
                self.conversion(f"{precision}.pte", partial(self._export, precision)),
                least_float_instructions=least.get(precision, 0),
            )
            for precision in sorted(STOCK_FORMATS, key=least.__contains__)
        ]

    @cached_property
    def digest(self) -> str:
        flow = sha256_of(Path(getfile(stock)))
        return combined_digest({"model": self.source.digest, "flow": flow})

    def _export(self, precision: NumberFormat, result: Path) -> None:
        with Exporter(self.source.model, load_target(), ExportOptions()) as exporter:
            artifact = exporter.candidate(Recipe(flow="stock", precision=precision))
            shutil.copyfile(artifact.program, result)


class Subject:
    """A model with its data. One that brings none gets noise shaped like its example."""

    def __init__(self, path: Path, effort: str = DEFAULT_EFFORT) -> None:
        self._effort = effort
        model = load_model(ModelSource.parse(path), {})
        if model.calibration:
            data = [tuple(model.signature.flatten(sample)) for sample in model.calibration()]
            self.calibration, unseen = _held_back(data)
        else:
            self.calibration = [noise(model, seed) for seed in CALIBRATION_SEEDS]
            unseen = [noise(model, seed) for seed in UNSEEN_SEEDS]
        self.model = replace(model, calibration=lambda: self.calibration)
        self.unseen = [[tensor.numpy() for tensor in inputs] for inputs in unseen]
        self.references = [[tensor.numpy() for tensor in model(inputs)] for inputs in unseen]
        samples = [tensor for inputs in (*self.calibration, *unseen) for tensor in inputs]
        self.digest = combined_digest(
            {
                "file": sha256_of(path),
                "tensors": tensor_digest([*model.module.state_dict().values(), *samples]),
                "libraries": repr(require_versions()),
            }
        )

    def sqnr_db(self, outputs: Sequence[Sequence[Array]]) -> float:
        """The worst SQNR of these outputs for the first unseen inputs."""
        return min(map(worst_sqnr_db, self.references, outputs))

    def own_artifact(self, target: Target, min_sqnr_db: float | None = None) -> Artifact:
        """Without a floor, each output is held to the default one for its kind."""
        floor = {} if min_sqnr_db is None else {"min_sqnr": min_sqnr_db}
        options = ExportOptions(effort=self._effort, **floor)
        with Exporter(self.model, target, options) as exporter:
            return exporter.candidate(Recipe())

    def competitors(self, target: Target) -> list[Peer]:
        """The peers are measured in 64 bits only."""
        peers = () if target.abi == "armeabi-v7a" else PEERS
        return [kind(self._source) for kind in (Stock, *peers) if kind.is_installed()]

    @cached_property
    def _source(self) -> Source:
        """The peers convert a model for one size, which is that of the unseen inputs."""
        shapes = [array.shape for array in self.unseen[0]]
        cropped = [
            tuple(
                tensor[tuple(map(slice, shape))].contiguous()
                for tensor, shape in zip(inputs, shapes, strict=True)
            )
            for inputs in self.calibration
        ]
        fitting = [inputs for inputs in cropped if _shapes(inputs) == shapes]
        return Source(self.model, fitting, self.digest)


def _shapes(inputs: Tensors) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in inputs]


def _held_back(data: Sequence[Tensors]) -> tuple[list[Tensors], list[Tensors]]:
    """Splits off the last two samples of one size, so that every tool is counted on that size."""
    for last in reversed(range(len(data))):
        for other in reversed(range(last)):
            if _shapes(data[other]) == _shapes(data[last]):
                rest = [inputs for index, inputs in enumerate(data) if index not in (other, last)]
                return rest, [data[other], data[last]]
    raise ValueError("The benchmark needs two calibration samples of the same size.")
