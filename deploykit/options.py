"""How to export. Apart from the exporter, so that naming the options loads no torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Literal, TypeVar, cast, get_args

from deploykit.errors import BadInputError

Backend = Literal["xnnpack", "qnnpack"]
Precision = Literal["auto", "fp32", "fp16", "int8", "int8-dynamic"]
DEFAULT_MIN_SQNR_DB = 25.0
Item = TypeVar("Item")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    backend: Backend = "xnnpack"
    precision: Precision = "auto"
    min_sqnr: float = DEFAULT_MIN_SQNR_DB
    check_slices: bool = True  # Whether no part of an output may be lost, however small.
    calibration: Path | str | None = None
    rewrite: bool = True
    model_args: Mapping[str, object] = field(default_factory=dict)
    recipe: Path | str | None = None  # From tune; it decides the precision and the rules.
    cache: bool = True

    def __post_init__(self) -> None:
        for name, allowed in (("backend", Backend), ("precision", Precision)):
            if getattr(self, name) not in get_args(allowed):
                raise BadInputError(
                    f"{getattr(self, name)!r} is no {name}.",
                    f"Use one of {', '.join(get_args(allowed))}.",
                )
        if (self.backend, self.precision) == ("qnnpack", "fp16"):
            raise BadInputError("QNNPACK has no fp16.", "Use --backend xnnpack, or int8.")
        if not math.isfinite(self.min_sqnr):
            raise BadInputError(
                f"A minimum SQNR of {self.min_sqnr} dB cannot be judged.",
                "Give --min-sqnr a number; 25 is the default.",
            )

    def over(self, base: "ExportOptions") -> "ExportOptions":
        """`base`, with whatever is not the default here."""
        changed = replace(base, **{name: getattr(self, name) for name in self.changed})
        return replace(changed, model_args={**base.model_args, **self.model_args})

    @property
    def changed(self) -> list[str]:
        """The fields that are not at their default."""
        default = ExportOptions()
        names = (it.name for it in fields(self))
        return [it for it in names if getattr(self, it) != getattr(default, it)]


def one_or_many(given: Item | Sequence[Item]) -> list[Item]:
    """So that a lone name is not taken for a sequence of letters."""
    many = isinstance(given, Sequence) and not isinstance(given, str)
    return list(cast(Sequence[Item], given)) if many else [cast(Item, given)]
