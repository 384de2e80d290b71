"""A benchmark model with its data, and what each tool makes of it."""

import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import peers
from noise import CALIBRATION_SEEDS, UNSEEN_SEEDS, noise

from deploykit import Artifact, DeploykitError, ExportOptions, Recipe, load_artifact, load_target
from deploykit.backends.xnnpack import stock
from deploykit.exporting.cache import tensor_digest
from deploykit.exporting.exporter import Exporter
from deploykit.formats.config.options import DEFAULT_EFFORT, DEFAULT_MIN_SQNR_DB
from deploykit.formats.config.source import ModelSource
from deploykit.formats.config.target import Target
from deploykit.formats.number_format import STOCK_FORMATS, NumberFormat
from deploykit.frontend.loading import load_model
from deploykit.support.accuracy import worst_sqnr_db
from deploykit.support.files import cached_folder, combined_digest, sha256_of
from deploykit.support.tensors import Array
from deploykit.support.versions import require_versions


class Subject:
    """A model with its data. One that brings none gets noise shaped like its example."""

    def __init__(self, path: Path, effort: str = DEFAULT_EFFORT) -> None:
        self._effort = effort
        model = load_model(ModelSource.parse(path), {})
        if model.calibration:
            data = [tuple(model.signature.flatten(sample)) for sample in model.calibration()]
            self.calibration, unseen = data[:-2], data[-2:]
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

    def own_artifact(self, target: Target, min_sqnr_db: float = DEFAULT_MIN_SQNR_DB) -> Artifact:
        options = ExportOptions(effort=self._effort, min_sqnr=min_sqnr_db)
        with Exporter(self.model, target, options) as exporter:
            return exporter.candidate(Recipe())

    @cached_property
    def stock_artifacts(self) -> list[Artifact]:
        """The stock flow knows no targets, and its artifacts outlast changes to deploykit."""
        key = combined_digest({"model": self.digest, "flow": sha256_of(Path(stock.__file__))})
        with ExitStack() as stack:
            exporter = cache(
                lambda: stack.enter_context(Exporter(self.model, load_target(), ExportOptions()))
            )
            folders = [
                cached_folder(
                    f"benchmark/{key}/{precision}", partial(self._export_stock, exporter, precision)
                )
                for precision in STOCK_FORMATS
            ]
        return [load_artifact(folder) for folder in folders if any(folder.iterdir())]

    def peer_models(self, target: Target) -> list[peers.PeerModel]:
        """Neither peer publishes a 32-bit build."""
        if target.abi == "armeabi-v7a" or not peers.are_installed():
            return []
        converter = peers.Converter(self.model, self.calibration, self.digest)
        return converter.models(arm=target.abi != "host", fp16="fp16" in target.features)

    def _export_stock(
        self, exporter: Callable[[], Exporter], precision: NumberFormat, folder: Path
    ) -> None:
        try:
            artifact = exporter().candidate(Recipe(flow="stock", precision=precision))
            shutil.copytree(artifact.folder, folder, dirs_exist_ok=True)
        except DeploykitError as error:
            print(f"{self.model.name}: {error.message}", file=sys.stderr)
