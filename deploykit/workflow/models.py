"""From the models that the user or the project names to the entries that a target gets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from deploykit.artifact import STOCK_SUFFIX
from deploykit.bench.subject import Subject, is_exported, load_subject
from deploykit.bench.task import Entry
from deploykit.errors import BadInputError
from deploykit.options import Backend, ExportOptions
from deploykit.progress import log
from deploykit.project import ModelConfig
from deploykit.recipe import as_tuned
from deploykit.runner.api import build_runner
from deploykit.runner.bundle import UnsupportedError
from deploykit.runner.engines import engine_for
from deploykit.source import ModelSource
from deploykit.target import Budgets, Target, list_targets


@dataclass(frozen=True, eq=False)
class ModelRequest:
    """Checked as far as that goes without torch or a device."""

    source: Subject | ModelSource
    config: ModelConfig
    options: Sequence[ExportOptions]  # One for each backend.
    inputs: Path | None

    @property
    def name(self) -> str:
        return self.config.name or self.source.name

    def serves(self, target: Target) -> bool:
        return not self.config.targets or target.name.lower() in map(
            _target_name, self.config.targets
        )

    def budgets(self, target: Target, project: Budgets) -> Budgets:
        own = {_target_name(key): it for key, it in self.config.target_budgets.items()}
        general = self.config.budgets.over(project.over(target.budgets))
        return own.get(target.name.lower(), Budgets()).over(general)

    def require_known_targets(self, targets: Sequence[Target]) -> None:
        """A mistyped name would silently skip a model or a budget."""
        known = [it.name.lower() for it in targets]
        for name in (*self.config.targets, *self.config.target_budgets):
            if _target_name(name) not in known:
                raise BadInputError(
                    f"Model {self.name} names the target {name!r}, which the project does not.",
                    f"Add it to `targets`, or use one of {', '.join(known) or 'those'}.",
                )


def open_models(
    configs: Sequence[ModelConfig], folder: Path, flags: ExportOptions, backends: Sequence[Backend]
) -> list[ModelRequest]:
    """`flags` are the command's own options, which win wherever they are not the default."""
    models = [_open(it, folder, flags, backends) for it in configs]
    unused = [it for it in flags.changed if it not in ("backend", "cache")]
    if unused and all(isinstance(it.source, Subject) for it in models):
        log.warning("These are exported already, so the export option %s does nothing.", unused[0])
    names = Counter(it.name for it in models)
    return [_named_by_folder(it) if names[it.name] > 1 else it for it in models]


def shared_target(models: Sequence[ModelRequest]) -> list[Target]:
    """The shipped ARM target that all these were exported for, if there is one."""
    names = {it.source.target if isinstance(it.source, Subject) else None for it in models}
    return [it for it in list_targets() if {it.name} == names and it.emulated_cpu]


def _named_by_folder(model: ModelRequest) -> ModelRequest:
    """Baselines pair by name, so a name must not depend on the order of the models."""
    source = model.source
    file = source.program if isinstance(source, Subject) else source.path
    if model.config.name or file is None:
        return model
    name = f"{file.absolute().parent.name}/{model.name}"
    return replace(model, config=model.config.model_copy(update={"name": name}))


def _open(
    config: ModelConfig, folder: Path, flags: ExportOptions, backends: Sequence[Backend]
) -> ModelRequest:
    inputs = folder / config.inputs if config.inputs else None
    if inputs and not inputs.exists():
        raise BadInputError(f"{inputs} does not exist.", "Check the path given to --inputs.")
    path = folder / config.path
    in_folder = (folder / config.path.rpartition(":")[0]).is_file() or ":" not in config.path
    source = (
        load_subject(path, config.method, inputs)
        if is_exported(path)
        else ModelSource.parse(path if in_folder or path.exists() else config.path)
    )
    configured = ExportOptions(
        precision=config.precision,
        min_sqnr=config.min_sqnr,
        check_slices=config.check_slices,
        calibration=config.calibration and folder / config.calibration,
        recipe=config.recipe and folder / config.recipe,
        rewrite=config.rewrite,
        model_args=config.args,
    )
    if config.method != "forward" and not (isinstance(source, Subject) and not source.artifact):
        raise BadInputError(f"{path} has only `forward`.", "--method is for a bare program.")
    merged = as_tuned(flags.over(configured))
    listed = "backend" in config.model_fields_set and "backend" not in flags.changed
    chosen = backends or (config.backend if listed else [merged.backend])
    options = [replace(merged, backend=it) for it in dict.fromkeys(chosen)]
    return ModelRequest(source, config, options, inputs)


@dataclass
class Lineup:
    """Exports each model once for each target."""

    models: Sequence[ModelRequest]
    scratch: Path
    budgets: Budgets
    with_stock: bool
    with_findings: bool
    _entries: dict[Target, list[list[Entry]]] = field(default_factory=dict)
    _exports: int = 0

    def require_engines(self, target: Target) -> None:
        for model in (it for it in self.models if it.serves(target)):
            exported = isinstance(model.source, Subject) and [model.source.runtime]
            for backend in exported or [it.backend for it in model.options]:
                engine_for(target.abi, backend)

    def entries(self, target: Target) -> list[list[Entry]]:
        """For each model: its artifacts, of which one device should measure all."""
        if target not in self._entries:
            models = [it for it in self.models if it.serves(target)]
            groups = [self._subjects(it, target) for it in models]
            named = iter(_with_distinct_names([it for group in groups for it in group]))
            self._entries[target] = [
                [Entry(next(named), model.budgets(target, self.budgets)) for _ in group]
                for model, group in zip(models, groups, strict=True)
            ]
        return [[replace(it) for it in group] for group in self._entries[target]]

    def _subjects(self, model: ModelRequest, target: Target) -> list[Subject]:
        if isinstance(model.source, Subject):
            _warn_if_for_other_hardware(model.source, target)
            return [replace(model.source, name=model.name)]
        from deploykit.exporting.api import export_beside_stock  # Loads torch.

        subjects = []
        for options in model.options:
            self._exports += 1
            place = self.scratch / str(self._exports)
            stock = place.with_suffix(".stock") if self.with_stock else None
            artifacts, findings = export_beside_stock(
                model.source, place, stock, target, options, with_findings=self.with_findings
            )
            for artifact in artifacts:
                subject = load_subject(artifact.folder, inputs=model.inputs)
                name = model.name + STOCK_SUFFIX * (subject.role == "stock")
                if subject.role != "stock" or _is_measurable(subject, target):
                    subjects.append(replace(subject, name=name, findings=findings))
        return subjects


def require_runnable(subject: Subject, target: Target) -> None:
    """Builds the runner too, so that nothing compiles while devices are being timed."""
    build_runner(target.abi, subject.runtime).require_support(
        subject.name, subject.program, subject.method
    )


def _is_measurable(subject: Subject, target: Target) -> bool:
    try:
        require_runnable(subject, target)
    except UnsupportedError as error:
        log.warning("%s", error.message)
        return False
    return True


def _warn_if_for_other_hardware(subject: Subject, target: Target) -> None:
    own = next((it for it in list_targets() if it.name == subject.target), target)
    if own.abi != target.abi or not {*own.features} <= {*target.features}:
        log.warning("%s was exported for %s, not for %s.", subject.name, own.name, target.name)


def _target_name(given: str) -> str:
    return Path(given).name.lower().removesuffix(".toml")


def _with_distinct_names(subjects: Sequence[Subject]) -> list[Subject]:
    mixed, seen, named = len({it.runtime for it in subjects}) > 1, Counter[str](), []
    for subject in subjects:
        suffix = STOCK_SUFFIX * (subject.role == "stock")
        name = subject.name.removesuffix(suffix) + " qnnpack" * (
            mixed and subject.runtime == "qnnpack"
        )
        seen[name + suffix] += 1
        number = f" #{seen[name + suffix]}" * (seen[name + suffix] > 1)
        named.append(replace(subject, name=name + number + suffix))
    return named
