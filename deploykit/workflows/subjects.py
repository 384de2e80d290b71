"""Exports the models of a run for one target, and returns what there is to measure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

from deploykit.bench.inputs import Inputs, resized_inputs
from deploykit.bench.subject import Subject, load_subject
from deploykit.devices.runner.api import build_runner
from deploykit.devices.runner.bundle import UnsupportedError
from deploykit.formats.config.target import Target, list_targets
from deploykit.support.progress import log
from deploykit.workflows.budgets import budgets_for
from deploykit.workflows.models import ModelRequest, row_names


def subjects_for(
    models: Sequence[ModelRequest], target: Target, scratch: Path, *, with_findings: bool
) -> list[list[Subject]]:
    """Returns a group for each model. One device should measure all of a group."""
    groups: dict[ModelRequest, list[Subject]] = {}
    for (model, backend), name in row_names(models, target).items():
        for program in _programs(model, backend, target, scratch, with_findings):
            for inputs in _inputs(model, program):
                subject = replace(program, model=name, inputs=inputs)
                subject = replace(subject, budgets=budgets_for(model, target, subject))
                groups.setdefault(model, []).append(subject)
    return list(groups.values())


def _inputs(model: ModelRequest, program: Subject) -> list[Inputs]:
    source = program.artifact.folder if program.artifact else program.program
    given = [
        replace(load_subject(source, program.method, path).inputs, name=name)
        for name, path in model.config.input_files(model.home).items()
    ]
    declared = (program.part and program.part.method) or (
        program.artifact and program.artifact.manifest
    )
    label, axes = replace(program, model=model.name).name, declared.dynamic_axes if declared else ()
    resized = [
        replace(resized_inputs(label, program.inputs, axes, sizes), name=name)
        for name, sizes in model.config.size_combinations().items()
    ]
    return [*given, *resized] or [program.inputs]


def require_runnable(subject: Subject, target: Target) -> None:
    """Builds the runner too, so that nothing compiles while devices are being timed."""
    bundle = build_runner(target.abi, subject.backend.name)
    bundle.require_job(subject.name, subject.job())


def _programs(
    model: ModelRequest, backend: str, target: Target, scratch: Path, with_findings: bool
) -> Iterator[Subject]:
    if isinstance(model.source, Subject):
        _warn_if_for_other_hardware(model.source, target)
        for subject in model.parts(model.source):
            require_runnable(subject, target)
            yield subject.inspected(target) if with_findings else subject
        return
    from deploykit.exporting.api import export_beside_stock  # This loads torch.

    options = next(each for each in model.options if each.backend == backend)
    place = Path(mkdtemp(dir=scratch))
    stock = place / "stock" if model.project.with_stock else None
    artifacts, findings = export_beside_stock(
        model.source,
        place / "own",
        stock,
        target,
        options,
        with_findings=with_findings,
        check_methods=model.require_methods,
    )
    floor_db = artifacts[0].manifest.verification.min_sqnr_db
    for artifact in artifacts:
        try:
            for subject in model.parts(load_subject(artifact.folder, model.config.method)):
                require_runnable(subject, target)
                yield replace(subject, findings=findings, stock_floor_db=floor_db)
        except UnsupportedError as error:
            if artifact.manifest.role != "stock":
                raise
            log.warning("%s", error.message)


def _warn_if_for_other_hardware(subject: Subject, target: Target) -> None:
    name = subject.artifact and subject.artifact.manifest.target
    own = next((shipped for shipped in list_targets() if shipped.name == name), target)
    if own.abi != target.abi or not {*own.features} <= {*target.features}:
        log.warning("%s was exported for %s, not for %s.", subject.model, own.name, target.name)
