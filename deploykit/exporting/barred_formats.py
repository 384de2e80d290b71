"""Finds the number formats that `auto` may not choose, because nothing could verify them."""

from dataclasses import dataclass

from deploykit.exporting.warnings import ExportWarning
from deploykit.formats.backend import backend_named
from deploykit.formats.config.options import ExportOptions
from deploykit.formats.config.target import Target
from deploykit.formats.manifest import Manifest
from deploykit.formats.number_format import AUTO, NumberFormat
from deploykit.verification.on_arm import ArmVerifier


@dataclass(frozen=True)
class BarredFormats:
    target: Target
    options: ExportOptions
    on_arm: ArmVerifier | None
    has_data: bool

    @property
    def lacks_arm(self) -> bool:
        """Finding out builds the runner, so it is asked only where fp16 could be used."""
        backend, precision = backend_named(self.options.backend), self.options.precision
        allowed = backend.allowed_formats(precision, self.target.arm_features)
        return bool(NumberFormat.FP16 in allowed and self.on_arm and not self.on_arm.can_verify)

    @property
    def reasons(self) -> dict[NumberFormat, str]:
        barred = {NumberFormat.FP16: "without ARM code"} if self.lacks_arm else {}
        if not self.has_data:
            # Only a size limit justifies 4 bits, which leave no room for what the example hides.
            needy = [NumberFormat.INT8]
            needy += [NumberFormat.INT4] if self.options.max_size_mb is None else []
            barred |= dict.fromkeys(needy, "without calibration data")
        return barred

    def objection(self, manifest: Manifest) -> str | None:
        """Where the user left the precision open, a search may not name a barred one either."""
        used = (manifest.precision, *manifest.layer_precisions)
        for precision, reason in self.reasons.items() if self.options.precision == AUTO else ():
            if precision in used:
                return f"{precision} cannot be verified {reason}"
        return None

    def warnings(self) -> list[ExportWarning]:
        if not (self.options.precision == AUTO and self.on_arm and self.lacks_arm):
            return []
        said = (
            "The export has no fp16 layers, which could be faster, because this computer "
            f"cannot verify them as ARM code. {self.on_arm.obstacle}"
        )
        return [ExportWarning(said)]
