"""A target: what the hardware is, how to measure on it, and what it must achieve."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from deploykit.formats.config.options import VERSION_PATTERN, BenchOptions
from deploykit.support.documents import (
    ANY_CASE,
    ONE_OR_MANY,
    Config,
    plain_keys,
    read_content,
    validate,
)
from deploykit.support.errors import BadInputError
from deploykit.support.files import shipped_dir

DEFAULT_TARGET = "arm64-dotprod"
HOST_TARGET = "host"
MAX_CORE = 1023
_MAX_BASES = 16
_REMEDY = "Correct the file; docs/targets.md lists its keys."
I8MM_CPU = "cortex-a715"  # The emulated_cpu that stands for every core with that feature.
_IN_ORDER_CPUS = tuple(f"cortex-a{number}" for number in (7, 35, 53, 55, 510, 520))
_OTHER_NAMES = {
    **dict.fromkeys(("arm64", "aarch64", "armv8", "armv8-a", "arm64_v8a"), "arm64-v8a"),
    **dict.fromkeys(("arm", "arm32", "armv7", "armv7a", "armv7-a", "armv7l"), "armeabi-v7a"),
    "armhf": "armeabi-v7a",
    "armeabi_v7a": "armeabi-v7a",
    "asimddp": "dotprod",
    "asimdhp": "fp16",
}

Abi = Literal["arm64-v8a", "armeabi-v7a", "host"]
Feature = Literal["dotprod", "fp16", "i8mm"]
_USUAL_NAME = BeforeValidator(
    lambda name: _OTHER_NAMES.get(name, name) if isinstance(name, str) else name
)
_Globs = Annotated[tuple[str, ...], ONE_OR_MANY]


class BenchSettings(BenchOptions.table("bench")):  # type: ignore[misc]
    """The `bench` table of a target or a project."""


# These are judged on the row of a workload, by the field of Generation that has the same name.
GENERATION_BUDGETS = (
    "first_token_ms", "prefill_tokens_per_s", "decode_tokens_per_s", "real_time_factor",
    "first_token_instructions", "instructions_per_prompt_token", "instructions_per_token",
    "context_slowdown",
)  # fmt: skip
COUNTED_BUDGETS = ("instructions", *(name for name in GENERATION_BUDGETS if "instructions" in name))


class Budgets(Config):
    latency_ms: PositiveFloat | None = None
    p90_ms: PositiveFloat | None = None
    cpu_percent: PositiveFloat | None = None
    memory_mb: PositiveFloat | None = None
    size_mb: PositiveFloat | None = None
    instructions: PositiveInt | None = None
    min_sqnr_db: float | None = None
    max_drop: Annotated[float, Field(ge=0)] | None = None
    first_token_ms: PositiveFloat | None = None
    prefill_tokens_per_s: PositiveFloat | None = None  # This and the next are minimums.
    decode_tokens_per_s: PositiveFloat | None = None
    real_time_factor: PositiveFloat | None = None
    first_token_instructions: PositiveInt | None = None
    instructions_per_prompt_token: PositiveInt | None = None
    instructions_per_token: PositiveInt | None = None
    context_slowdown: PositiveFloat | None = None

    def over(self, base: "Budgets") -> "Budgets":
        return base.model_copy(
            update=self.model_dump(include={*Budgets.model_fields}, exclude_none=True)
        )


class Cluster(Config):
    name: Annotated[str, ANY_CASE]
    cpu: str | None = None
    cores: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1), ONE_OR_MANY]
    max_mhz: PositiveInt | None = None


class Match(Config):
    """A device is this target if it matches one glob of each list that is given."""

    model: _Globs = ()
    soc: _Globs = ()


class Target(Config):
    format: Literal[1] = 1
    name: str = ""
    extends: str | None = None
    description: str = ""
    abi: Annotated[Abi, _USUAL_NAME, ANY_CASE]
    features: Annotated[tuple[Annotated[Feature, _USUAL_NAME, ANY_CASE], ...], ONE_OR_MANY] = ()
    emulated_cpu: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]*$"), ANY_CASE] | None = None
    runtime_version: Annotated[str, Field(pattern=VERSION_PATTERN)] | None = None
    match: Match = Match()
    clusters: tuple[Cluster, ...] = ()
    bench: BenchSettings = BenchSettings()
    budgets: Budgets = Budgets()

    @property
    def arm_features(self) -> tuple[str, ...]:
        """The features that a plan may rely on. A plan for the host relies on none."""
        return () if self.abi == "host" else self.features

    def main_cluster(self, pin: str | None = None) -> Cluster | None:
        """The cluster that runs a single thread: the pinned one, or else the last and fastest."""
        pin = pin or self.bench.pin or ""
        first_core = re.match(r"[0-9]*", pin)[0]  # type: ignore[index]
        for cluster in self.clusters:
            if pin == cluster.name or first_core in map(str, cluster.cores):
                return cluster
        return self.clusters[-1] if self.clusters else None

    def main_cpu(self, pin: str | None = None) -> str | None:
        """The design of that cluster's cores in lower case, or else the emulated one."""
        cluster = self.main_cluster(pin)
        name = cluster.cpu.lower() if cluster and cluster.cpu else self.emulated_cpu
        return I8MM_CPU if name == "max" else name

    @property
    def cpu_class(self) -> str | None:
        """The core whose costs this target is planned with. The host has none."""
        if self.abi == "host":
            return None
        cpu = self.main_cpu()
        if "dotprod" in self.features:
            if cpu in _IN_ORDER_CPUS:
                return "cortex-a55"
            return I8MM_CPU if "i8mm" in self.features else "cortex-a76"
        if self.abi == "armeabi-v7a":
            return "cortex-a53-32bit"
        return "cortex-a53" if cpu in (None, *_IN_ORDER_CPUS) else "cortex-a73"

    def to_toml(self) -> str:
        content = self.model_dump(exclude_defaults=True, exclude={"extends"})
        return tomli_w.dumps({"format": self.format} | content)


TargetLike = Target | str | Path


def list_targets() -> list[Target]:
    """The targets that ship with deploykit."""
    return [load_target(name) for name in _shipped()]


def load_target(target: TargetLike = DEFAULT_TARGET, *, beside: Path = Path()) -> Target:
    """Loads a shipped target by name, or the user's own by the path of its TOML file."""
    return target if isinstance(target, Target) else _load(_locate(str(target), beside), ())


def _shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_dir("configs").glob("*.toml"))}


def _locate(name: str, beside: Path) -> Path:
    shipped = _shipped()
    path = shipped.get(name.strip().lower(), beside / name)
    if not path.is_file():
        nearest = difflib.get_close_matches(name.lower(), shipped, n=1)
        raise BadInputError(
            f"There is no target or target file {name!r}.",
            "".join(f"Did you mean {match}? " for match in nearest)
            + f"Use one of {', '.join(shipped)}, or the path of a .toml file.",
        )
    return path


def _load(path: Path, extending: tuple[Path, ...]) -> Target:
    if path.resolve() in extending or len(extending) > _MAX_BASES:
        raise BadInputError(f"{path} extends itself, or over {_MAX_BASES} others.", _REMEDY)
    content = {"name": path.stem} | read_content(path, _REMEDY)
    if isinstance(base := content.get("extends"), str):
        inherited = _load(_locate(base, path.parent), (*extending, path.resolve()))
        content = _merged(inherited.model_dump(exclude_none=True), content)
    return validate(content, Target, path, _REMEDY)


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """[bench] and [budgets] are merged key by key; anything else is replaced."""
    tables = [name for name in ("bench", "budgets") if isinstance(own.get(name), dict)]
    return base | own | {name: base[name] | plain_keys(own[name]) for name in tables}
