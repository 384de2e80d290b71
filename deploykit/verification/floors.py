"""How accurate each kind of output must be."""

import math
from dataclasses import dataclass

from deploykit.formats.config.options import ExportOptions
from deploykit.formats.evidence import OutputKind


@dataclass(frozen=True)
class Floors:
    min_sqnr_db: float
    max_kl: float
    checks_slices: bool
    sqnr_is_given: bool  # If so, it applies to every output, whatever its kind.
    kl_is_given: bool

    @classmethod
    def of(cls, given: ExportOptions, defaults: ExportOptions) -> "Floors":
        """`defaults` are the model's own, which do not count as given."""
        both, names = given.over(defaults), given.given
        return cls(
            both.min_sqnr, both.max_kl, both.check_slices, "min_sqnr" in names, "max_kl" in names
        )

    def judged_as(self, kind: OutputKind) -> OutputKind:
        """With --min-sqnr, decibels alone decide, unless --max-kl is given too."""
        stays = kind is OutputKind.DETECTIONS or (kind is OutputKind.LOGITS and self.kl_is_given)
        return kind if stays or not self.sqnr_is_given else OutputKind.SIGNAL

    def has_sqnr_floor(self, kind: OutputKind) -> bool:
        return self.sqnr_is_given or kind in (OutputKind.SIGNAL, OutputKind.DETECTIONS)

    @property
    def pooled_logits_db(self) -> float:
        """The SQNR that logits must keep over all calls together.

        It is where logits of size 1 would reach the KL floor. Without it, an untrained head with
        tiny logits, or a head that is really used for regression, could have any error.
        """
        return -10 * math.log10(2 * self.max_kl)

    @property
    def clear_lead(self) -> float:
        """A class that leads by this much in probability must win in the export too.

        Overturning it takes at least six times the allowed KL. The default gives a lead of 0.25.
        """
        return math.sqrt(12.5 * self.max_kl)
