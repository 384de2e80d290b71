"""The models that the user or the project names, checked as far as that needs no torch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from deploykit.bench.parts import usual_parts
from deploykit.bench.subject import Subject, artifact_subject, is_exported, load_subject
from deploykit.formats.backend import DEFAULT_BACKEND
from deploykit.formats.case import WORKLOAD, require_method
from deploykit.formats.config.options import ExportOptions
from deploykit.formats.config.project import ModelConfig, Project
from deploykit.formats.config.source import ModelSource
from deploykit.formats.config.target import Target
from deploykit.formats.recipe import as_tuned
from deploykit.support.errors import BadInputError
from deploykit.support.progress import log
from deploykit.workflows.project import target_name


@dataclass(frozen=True, eq=False)
class ModelRequest:
    name: str
    source: Subject | ModelSource  # A subject, if it is exported already.
    config: ModelConfig
    project: Project
    options: Sequence[ExportOptions]  # One for each backend.
    home: Path  # The folder that the config's paths are relative to.

    @property
    def exports(self) -> bool:
        return isinstance(self.source, ModelSource)

    @property
    def backends(self) -> list[str]:
        if isinstance(self.source, Subject):
            return [self.source.backend.name]
        return [options.backend for options in self.options]

    @property
    def exported_for(self) -> str | None:
        artifact = self.source.artifact if isinstance(self.source, Subject) else None
        return artifact.manifest.target if artifact else None

    def serves(self, target: Target) -> bool:
        names = [target_name(name) for name in self.config.targets]
        return not names or target.name.lower() in names

    def parts(self, loaded: Subject) -> list[Subject]:
        """A subject for each method that gets rows. `loaded` is the program as it was opened."""
        config, part = self.config, loaded.part
        if loaded.artifact:
            methods = part.artifact.manifest.methods if part else ()
            self.require_methods([method.name for method in methods])
        else:  # The other methods of a bare program may be measured later.
            for name in config.method_budgets:
                loaded.backend.read_method(loaded.program, name)
        if part is None:
            return [loaded]
        # A budget for a part that usually has no row must still be judged.
        usual = dict.fromkeys((*usual_parts(part), *config.method_budgets))
        names = [config.method] if config.method else list(usual)
        if (config.inputs or config.sizes) and (len(names) > 1 or names == [WORKLOAD]):
            listed = ", ".join(method.name for method in part.artifact.manifest.methods)
            raise BadInputError(
                f"--inputs and --size apply to one method, and {self.name} would be measured as "
                f"{' and '.join(names)}.",
                f"Choose one with --method, or with `method` in the project: {listed}.",
            )
        return [artifact_subject(part.artifact, name) for name in names]

    def require_methods(self, named_methods: Sequence[str]) -> None:
        """Refuses a name that the model lacks. A mistyped one would silently skip a budget."""
        require_method(self.name, self.config.method, named_methods)
        known = [*named_methods, WORKLOAD] if named_methods else ["forward"]
        if unknown := [name for name in self.config.method_budgets if name not in known]:
            raise BadInputError(
                f"{self.name} has budgets for {unknown[0]!r}, which is none of its methods.",
                f"Use one of {', '.join(known)} in `method_budgets`.",
            )


def row_names(
    models: Sequence[ModelRequest], target: Target
) -> dict[tuple[ModelRequest, str], str]:
    """A distinct name for each model and backend that the target gets."""
    served = [(model, name) for model in models if model.serves(target) for name in model.backends]
    mixed, seen, names = len({backend for _, backend in served}) > 1, Counter[str](), {}
    for model, backend in served:
        name = f"{model.name} {backend}" if mixed and backend != DEFAULT_BACKEND else model.name
        seen[name] += 1
        names[model, backend] = f"{name} #{seen[name]}" if seen[name] > 1 else name
    return names


def open_models(
    project: Project,
    home: Path,
    flags: ExportOptions,
    backends: Sequence[str],
    changes: Mapping[str, Any],
) -> list[ModelRequest]:
    """`home` is the folder that paths are relative to. The other arguments win over the project."""
    for config in project.models:
        _require_known_inputs(config, home)
    configs = [_changed(config, home, changes) for config in project.models]
    models = [_open(config, project, home, flags, backends) for config in configs]
    unused = flags.flags(beside=("backend", "cache", "max_drop", "min_sqnr"))
    if unused and not any(model.exports for model in models):
        log.warning("The models are exported already, so %s does nothing.", unused)
    names = Counter(model.name for model in models)
    return [_named_by_folder(model) if names[model.name] > 1 else model for model in models]


def _open(
    config: ModelConfig, project: Project, home: Path, flags: ExportOptions, backends: Sequence[str]
) -> ModelRequest:
    path, input_files = home / config.path, [home / file for file in config.inputs]
    if absent := next((file for file in input_files if not file.exists()), None):
        raise BadInputError(f"{absent} does not exist.", "Check the path given to --inputs.")
    first_inputs = next(iter(input_files), None)
    source: Subject | ModelSource
    if is_exported(path):
        # A bare program may need the inputs in order to be loaded, and an artifact has its own.
        source = load_subject(path, config.method, None if path.is_dir() else first_inputs)
    else:
        in_folder = (home / config.path.rpartition(":")[0]).is_file() or ":" not in config.path
        source = ModelSource.parse(path if in_folder or path.exists() else config.path)
    merged = as_tuned(flags.over(ExportOptions.stored(config, home, backend=None)))
    chosen = backends or ("backend" not in flags.given and config.backend) or [merged.backend]
    options = [ExportOptions(backend=name).over(merged) for name in dict.fromkeys(chosen)]
    name = config.name or (source.model if isinstance(source, Subject) else source.name)
    model = ModelRequest(name, source, config, project, options, home)
    # Whatever does not suit an exported model is refused now, before any device is opened.
    if isinstance(source, Subject) and source.artifact:
        artifact_subject(source.artifact, model.parts(source)[0].method, first_inputs)
    return model


def _changed(config: ModelConfig, home: Path, changes: Mapping[str, Any]) -> ModelConfig:
    """A file of the project's that --inputs names keeps its budgets, whatever it is now called."""
    changed = config.model_copy(update=changes)
    names = {path.resolve(): name for name, path in config.input_files(home).items()}
    budgets = dict(config.input_budgets)
    for name, path in changed.input_files(home).items():
        if own := config.input_budgets.get(names.get(path.resolve(), "")):
            budgets[name] = own
    return changed.model_copy(update={"input_budgets": budgets})  # type: ignore[no-any-return]


def _require_known_inputs(config: ModelConfig, home: Path) -> None:
    """A mistyped name would silently skip a budget."""
    known = config.input_names(home)
    if unknown := sorted(config.input_budgets.keys() - set(known)):
        raise BadInputError(
            f"{config.path} has budgets for {unknown[0]!r}, which is none of its inputs or sizes.",
            f"Use one of {', '.join(known) or 'the names in `inputs` or `sizes`'}.",
        )


def _named_by_folder(model: ModelRequest) -> ModelRequest:
    """Baselines pair by name, so a name must not depend on the order of the models."""
    file = model.source.program if isinstance(model.source, Subject) else model.source.path
    if model.config.name or file is None:
        return model
    return replace(model, name=f"{file.absolute().parent.name}/{model.name}")
