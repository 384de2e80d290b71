"""`deploykit export`. torch loads only once the arguments are known to be sound."""

from pathlib import Path
from typing import TYPE_CHECKING

from deploykit.artifact import Artifact, Manifest, require_artifact_folder
from deploykit.errors import BadInputError, VerificationError
from deploykit.findings import Finding
from deploykit.options import ExportOptions, Precision
from deploykit.progress import log, step
from deploykit.recipe import STOCK_PRECISIONS, Recipe, as_tuned
from deploykit.source import ModelSource
from deploykit.target import DEFAULT_TARGET, Target, TargetLike, load_target
from deploykit.versions import require_versions

if TYPE_CHECKING:
    from deploykit.exporting.exporter import Exporter


def export(
    model: str | Path,
    output: Path | str,
    *,
    target: TargetLike = DEFAULT_TARGET,
    options: ExportOptions | None = None,
) -> Artifact:
    """Write an artifact that matches the eager model, or raise and write nothing."""
    source, hardware = ModelSource.parse(model), load_target(target)
    folder, options = Path(output), as_tuned(options or ExportOptions())
    require_artifact_folder(folder)
    recipe = Recipe.of(options)
    with open_exporter(source, hardware, options) as exporter:
        return exporter.export(recipe, folder)


def export_beside_stock(
    source: ModelSource,
    folder: Path,
    stock_folder: Path | None,
    target: Target,
    options: ExportOptions,
    *,
    with_findings: bool,
) -> tuple[list[Artifact], tuple[Finding, ...]]:
    """The artifact, then the stock flow's in its main precision, if that flow works."""
    recipe = Recipe.of(options)
    with open_exporter(source, target, options) as exporter:
        artifacts = [exporter.export(recipe, folder)]
        precision = _stock_precision(artifacts[0].manifest)
        if stock_folder and (stock := _stock_export(exporter, precision, stock_folder)):
            artifacts.append(stock)
            precision = _stock_precision(stock.manifest)
        # Findings explain only the stock export, and what stays outside the delegate.
        useful = with_findings and (len(artifacts) > 1 or artifacts[0].manifest.operators)
        return artifacts, exporter.findings(precision) if useful else ()


def _stock_export(exporter: "Exporter", precision: Precision, folder: Path) -> Artifact | None:
    """Its quantizer fails on many a text model, which leaves its user with fp32."""
    attempts: list[Precision] = [precision, "fp32"]
    for attempt in dict.fromkeys(attempts):
        try:
            recipe = Recipe(flow="stock", precision=attempt)
            return exporter.export(recipe, folder, as_baseline=True)
        except VerificationError as error:
            log.warning("%s", error.message)
    return None


def _stock_precision(manifest: Manifest) -> Precision:
    for used in (manifest.precision, *manifest.layer_precisions):
        for precision in STOCK_PRECISIONS:
            if precision == used:
                return precision
    return "fp32"


def open_exporter(source: ModelSource, target: Target, options: ExportOptions) -> "Exporter":
    if options.calibration and not Path(options.calibration).exists():
        raise BadInputError(
            f"{options.calibration} does not exist.", "Check the path given to --calibration."
        )
    require_versions()
    with step(f"Loading {source}"):
        from deploykit.exporting.exporter import Exporter
        from deploykit.model.loading import load_model

        model = load_model(source, options.model_args)
    return Exporter(model, target, options)
