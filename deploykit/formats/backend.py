"""What deploykit knows about a backend without importing torch.

Each folder of deploykit/backends that has a description.py is a backend. Its other modules are
imported only when they are needed; deploykit/backends/interface.py lists them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deploykit.formats.number_format import AUTO, AllowedFormats, NumberFormat
from deploykit.support.errors import BadInputError

if TYPE_CHECKING:
    from deploykit.backends.kernel_list import KernelList
    from deploykit.formats.config.target import Target
    from deploykit.formats.program import Method, StepOrigin

DEFAULT_BACKEND = "xnnpack"
_FOLDER = Path(__file__).parents[1] / "backends"


@dataclass(frozen=True)
class Wheel:
    """A Linux wheel with C++ libraries. They are the same for every Python, so one is pinned."""

    name: str
    version: str
    sha256: str
    kept: tuple[str, ...]  # The prefixes of the files that a build needs.
    machine: str = "aarch64"


@dataclass(frozen=True)
class Engine:
    """The part of the native runner that executes a program, and what it is built against."""

    name: str  # The name of its file in android_runner/cmake.
    installed: str | None = None  # A Python package on this computer.
    wheel: Wheel | None = None
    debian: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()  # Debian's source packages, which are compiled only on request.
    schemas: Wheel | None = None  # Where an engine that parses programs itself gets their schemas.
    vendored: tuple[str, ...] = ()  # Linked-in libraries whose licences only torch's wheel has.
    notices: tuple[str, ...] = ()  # Those whose licences no wheel has. See runner/licences.py.
    # Where an app would differ. The keys are patterns for the kernel names in a profile.
    kernel_notes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class Backend:
    name: str
    title: str
    suffix: str
    runtime: str  # The Python package that runs its programs.
    number_formats: tuple[NumberFormat, ...]
    engines: Mapping[str, Engine]  # By ABI.
    delegates: bool = False  # Whether a program is split into partitions and the ops between them.
    has_methods: bool = False  # Whether a program can hold other methods than forward().
    # The keys of the next two are patterns for the kernel names in a profile.
    kernel_formats: Mapping[str, NumberFormat] = field(default_factory=dict)
    kernel_ops: Mapping[str, str] = field(default_factory=dict)  # The ops that a kernel runs.
    kernel_aliases: Mapping[str, str] = field(default_factory=dict)

    @property
    def program_file(self) -> str:
        return f"model{self.suffix}"

    @property
    def folder(self) -> Path:
        return _FOLDER / self.name

    def module(self, name: str) -> Any:
        return import_module(f"deploykit.backends.{self.name}.{name}")

    def read_method(self, program: Path, name: str = "forward") -> "Method":
        method: Method = self.module("program").read_method(program, name)
        return method

    @property
    def inspects_programs(self) -> bool:
        return (self.folder / "inspection.py").is_file()

    def read_kernels(
        self, program: Path, target: "Target", origins: Mapping[str, Sequence["StepOrigin"]]
    ) -> dict[str, "KernelList"]:
        """Lists the kernels of each method. An artifact's `origins` give them their modules."""
        if not self.inspects_programs:
            raise BadInputError(
                f"{program} is for {self.title}, and such a file does not say which kernels run.",
                f"Check the model file instead, with --backend {self.name}.",
            )
        return dict(self.module("inspection").read_kernels(program, target, origins))

    def without_kernel(self, graph: Any) -> list[Any]:
        """The nodes of a graph that no plan can run, as far as is known without lowering."""
        is_known = (self.folder / "missing.py").is_file()
        return list(self.module("missing").without_kernel(graph)) if is_known else []

    def engine(self, abi: str) -> Engine:
        if abi not in self.engines:
            raise BadInputError(
                f"{self.title} cannot be measured as {abi}: it has no engine for that ABI.",
                f"Use --backend {DEFAULT_BACKEND}, or a target for {' or '.join(self.engines)}.",
            )
        return self.engines[abi]

    def engine_named(self, name: str) -> Engine | None:
        return next((engine for engine in self.engines.values() if engine.name == name), None)

    def allowed_formats(
        self, precision: str, features: Collection[str], avoid: Collection[str] = ()
    ) -> AllowedFormats:
        named = None if precision == AUTO else NumberFormat(precision)
        if named and named not in self.number_formats:
            raise BadInputError(
                f"{self.title} has no {named}.",
                f"Use --backend {DEFAULT_BACKEND}, or one of {', '.join(self.number_formats)}.",
            )
        fast = [each for each in self.number_formats if each.is_fast_with(features)]
        wanted = {named, NumberFormat(named.fallback)} if named else set(fast)
        return AllowedFormats(frozenset(wanted.difference(avoid) | {NumberFormat.FP32}), named)


@cache
def backends() -> dict[str, Backend]:
    names = sorted(path.parent.name for path in _FOLDER.glob("*/description.py"))
    return {name: import_module(f"deploykit.backends.{name}.description").BACKEND for name in names}


def backend_named(name: str) -> Backend:
    if name not in backends():
        raise BadInputError(f"{name!r} is no backend.", f"Use one of {', '.join(backends())}.")
    return backends()[name]


def backend_of(program: Path, preferred: str = DEFAULT_BACKEND) -> Backend | None:
    """The backend that runs a program file, going by its suffix. Of several, `preferred` does."""
    candidates = (backend_named(preferred), *backends().values())
    return next((each for each in candidates if each.suffix == program.suffix.lower()), None)
