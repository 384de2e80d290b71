"""The project file: the models, targets, budgets and pools that a bare push-and-bench uses."""

from itertools import count, product
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from deploykit.formats.config.options import ExportOptions
from deploykit.formats.config.target import BenchSettings, Budgets
from deploykit.formats.manifest import BackendName
from deploykit.support.documents import ANY_CASE, ONE_OR_MANY, Config, read_content, validate
from deploykit.support.errors import BadInputError

PROJECT_FILE, _PYPROJECT = "deploykit.toml", "pyproject.toml"
_REMEDY = "Correct the file; docs/ci.md lists its keys."
Names = Annotated[tuple[str, ...], ONE_OR_MANY]


class PoolConfig(Config):
    kind: Annotated[Literal["devices", "adb", "virtual", "stf"], ANY_CASE]
    devices: Names = ()  # Serials and addresses, for "devices".
    server: str | None = None  # HOST:PORT, for "adb". Default: the one that adb would use.
    url: str | None = None  # For "stf". Default: STF_URL.
    token_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] = "STF_TOKEN"
    lease_s: PositiveFloat = 300  # After which STF takes back the device of a dead job.

    @model_validator(mode="after")
    def _lists_devices(self) -> "PoolConfig":
        if (self.kind == "devices") != bool(self.devices):
            raise ValueError('`devices` goes with kind = "devices", and only with it')
        return self


class InputBudgets(Budgets):
    """The budgets for one method, one input file or one size."""

    target_budgets: dict[str, Budgets] = Field(default_factory=dict)


class ModelConfig(ExportOptions.table("model")):  # type: ignore[misc]
    """Paths are relative to the project file."""

    path: str
    name: str | None = None
    targets: Names = ()  # Some of the project's targets. Default: all of them.
    backend: Annotated[tuple[Annotated[BackendName, ANY_CASE], ...], ONE_OR_MANY] = ()
    inputs: Names = ()
    sizes: dict[str, Annotated[tuple[PositiveInt, ...], ONE_OR_MANY]] = Field(default_factory=dict)
    method: str | None = None  # Default: every method, or `forward` of a bare program.
    budgets: Budgets = Budgets()
    target_budgets: dict[str, Budgets] = Field(default_factory=dict)
    method_budgets: dict[str, InputBudgets] = Field(default_factory=dict)
    input_budgets: dict[str, InputBudgets] = Field(default_factory=dict)

    def input_files(self, home: Path) -> dict[str, Path]:
        """Each file goes by its name, with as many of its folders as tell it from the others."""
        paths = list(dict.fromkeys((home / path).absolute() for path in self.inputs))
        depth = next(n for n in count(1) if len({path.parts[-n:] for path in paths}) == len(paths))
        return {"/".join(path.parts[-depth:]): path for path in paths}

    def size_combinations(self) -> dict[str, dict[str, int]]:
        """Every combination of the sizes of its dynamic axes, under a name such as tokens=16."""
        axes = sorted(self.sizes)
        combinations = product(*(self.sizes[axis] for axis in axes)) if axes else ()
        chosen = [dict(zip(axes, sizes, strict=True)) for sizes in combinations]
        return {",".join(f"{axis}={sizes[axis]}" for axis in axes): sizes for sizes in chosen}

    def input_names(self, home: Path) -> list[str]:
        return [*self.input_files(home), *self.size_combinations()]


_MAY_BE_A_PATH = BeforeValidator(lambda it: {"path": it} if isinstance(it, str) else it)


class Project(Config):
    format: Literal[1] = 1
    models: Annotated[tuple[Annotated[ModelConfig, _MAY_BE_A_PATH], ...], ONE_OR_MANY] = ()
    targets: Names = ()
    devices: Names = ()
    pool: str | None = None
    with_stock: bool = False
    strict: bool = False
    pools: dict[str, PoolConfig] = Field(default_factory=dict)
    bench: BenchSettings = BenchSettings()
    budgets: Budgets = Budgets()


def find_project(given: Path | str | None) -> tuple[Project, Path] | None:
    """Returns the project, and the folder that its paths are relative to."""
    found = project_in(Path(given or "."))
    if given and not found:
        raise BadInputError(
            f"{given} has no {PROJECT_FILE} and no [tool.deploykit] table.",
            "Correct --project, or write a project file with `deploykit init`.",
        )
    return found


def project_in(place: Path) -> tuple[Project, Path] | None:
    """Reads a project file, or looks for one in a folder."""
    for path in [place / PROJECT_FILE, place / _PYPROJECT] if place.is_dir() else [place]:
        if not (path.is_file() or path == place):
            continue
        content = read_content(path, _REMEDY)
        if path.name.lower() == _PYPROJECT:
            tools = content.get("tool")
            table = tools.get("deploykit") if isinstance(tools, dict) else None
            if not isinstance(table, dict):
                continue
            content = table
        return validate(content, Project, path, _REMEDY), path.parent
    return None
