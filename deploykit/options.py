"""How to export. Apart from the exporter, so that naming the options loads no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from deploykit.errors import BadInputError

Backend = Literal["xnnpack", "qnnpack"]
Precision = Literal["auto", "fp32", "fp16", "int8", "int8-dynamic"]
DEFAULT_MIN_SQNR_DB = 25.0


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
