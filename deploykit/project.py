"""The project file: the models, targets, budgets and pools that a bare push-and-bench uses."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from deploykit.documents import (
    ANY_CASE,
    ONE_OR_MANY,
    Config,
    read_content,
    validate,
)
from deploykit.errors import BadInputError
from deploykit.options import DEFAULT_MIN_SQNR_DB, Backend, Precision
from deploykit.target import BenchSettings, Budgets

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


class ModelConfig(Config):
    """Paths are relative to the project file."""

    path: str
    name: str | None = None
    targets: Names = ()  # Of the project's; default: all.
    backend: Annotated[tuple[Annotated[Backend, ANY_CASE], ...], ONE_OR_MANY] = ("xnnpack",)
    precision: Annotated[Precision, ANY_CASE] = "auto"
    min_sqnr: float = DEFAULT_MIN_SQNR_DB
    check_slices: bool = True
    calibration: str | None = None
    recipe: str | None = None
    rewrite: bool = True
    args: dict[str, Any] = Field(default_factory=dict)
    inputs: str | None = None
    method: str = "forward"
    budgets: Budgets = Budgets()
    target_budgets: dict[str, Budgets] = Field(default_factory=dict)


_MAY_BE_A_PATH = BeforeValidator(lambda it: {"path": it} if isinstance(it, str) else it)


class Project(Config):
    format: Literal[1] = 1
    models: Annotated[tuple[Annotated[ModelConfig, _MAY_BE_A_PATH], ...], ONE_OR_MANY] = ()
    targets: Names = ()
    devices: Names = ()
    pool: str | None = None
    with_stock: bool = False
    pools: dict[str, PoolConfig] = Field(default_factory=dict)
    bench: BenchSettings = BenchSettings()
    budgets: Budgets = Budgets()


def find_project(given: Path | str | None) -> tuple[Project, Path] | None:
    """With the folder that its paths are relative to. Default: the one in this folder."""
    place = Path(given or ".")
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
    if given:
        raise BadInputError(
            f"{given} has no {PROJECT_FILE} and no [tool.deploykit] table.", "Check --project."
        )
    return None
