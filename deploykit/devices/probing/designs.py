"""The designs of ARM cores, by the identification that /proc/cpuinfo prints for each."""

from dataclasses import dataclass
from enum import IntEnum

from deploykit.formats.config.target import Feature


class Tier(IntEnum):
    """In one chip, a core of a higher tier is the faster one, whatever the clocks."""

    EFFICIENCY = 0
    PERFORMANCE = 1
    PRIME = 2


@dataclass(frozen=True)
class Design:
    name: str
    tier: Tier
    # The features that every such core has, even if an old kernel does not list them. A design
    # without any is from before ARMv8.2, and has none even if the kernel lists them.
    features: tuple[Feature, ...] = ()


_ARM, _HISILICON, _NVIDIA, _QUALCOMM, _SAMSUNG = 0x41, 0x48, 0x4E, 0x51, 0x53
_FP16: tuple[Feature, ...] = ("fp16",)
_BOTH: tuple[Feature, ...] = ("dotprod", "fp16")

_A53 = Design("Cortex-A53", Tier.EFFICIENCY)
_A55 = Design("Cortex-A55", Tier.EFFICIENCY, _BOTH)
_A73 = Design("Cortex-A73", Tier.PERFORMANCE)
_A75 = Design("Cortex-A75", Tier.PERFORMANCE, _BOTH)
_A76 = Design("Cortex-A76", Tier.PERFORMANCE, _BOTH)
_EARLY_A55 = Design("Cortex-A55", Tier.EFFICIENCY, _FP16)
_EARLY_A75 = Design("Cortex-A75", Tier.PERFORMANCE, _FP16)
_KRAIT = Design("Krait", Tier.PERFORMANCE)
_KRYO = Design("Kryo", Tier.PERFORMANCE)

# The keys are the implementer and the part, and the variant too where that makes a difference.
_DESIGNS: dict[tuple[int, ...], Design] = {
    (_ARM, 0xC07): Design("Cortex-A7", Tier.EFFICIENCY),
    (_ARM, 0xC09): Design("Cortex-A9", Tier.PERFORMANCE),
    (_ARM, 0xC0E): Design("Cortex-A17", Tier.PERFORMANCE),
    (_ARM, 0xC0F): Design("Cortex-A15", Tier.PERFORMANCE),
    (_ARM, 0xD03): _A53,
    (_ARM, 0xD04): Design("Cortex-A35", Tier.EFFICIENCY),
    (_ARM, 0xD05): _A55,
    (_ARM, 0xD05, 0): _EARLY_A55,
    (_ARM, 0xD07): Design("Cortex-A57", Tier.PERFORMANCE),
    (_ARM, 0xD08): Design("Cortex-A72", Tier.PERFORMANCE),
    (_ARM, 0xD09): _A73,
    (_ARM, 0xD0A): _A75,
    (_ARM, 0xD0A, 0): _EARLY_A75,
    (_ARM, 0xD0A, 1): _EARLY_A75,
    (_ARM, 0xD0B): _A76,
    (_ARM, 0xD0C): Design("Neoverse-N1", Tier.PERFORMANCE, _BOTH),
    (_ARM, 0xD0D): Design("Cortex-A77", Tier.PERFORMANCE, _BOTH),
    (_ARM, 0xD41): Design("Cortex-A78", Tier.PERFORMANCE, _BOTH),
    (_ARM, 0xD44): Design("Cortex-X1", Tier.PRIME, _BOTH),
    (_ARM, 0xD46): Design("Cortex-A510", Tier.EFFICIENCY, _BOTH),
    (_ARM, 0xD47): Design("Cortex-A710", Tier.PERFORMANCE, _BOTH),
    (_ARM, 0xD48): Design("Cortex-X2", Tier.PRIME, _BOTH),
    (_ARM, 0xD4D): Design("Cortex-A715", Tier.PERFORMANCE, _BOTH),
    (_ARM, 0xD4E): Design("Cortex-X3", Tier.PRIME, _BOTH),
    (_ARM, 0xD80): Design("Cortex-A520", Tier.EFFICIENCY, _BOTH),
    (_ARM, 0xD81): Design("Cortex-A720", Tier.PERFORMANCE, _BOTH),
    (_ARM, 0xD82): Design("Cortex-X4", Tier.PRIME, _BOTH),
    (_ARM, 0xD85): Design("Cortex-X925", Tier.PRIME, _BOTH),
    (_ARM, 0xD87): Design("Cortex-A725", Tier.PERFORMANCE, _BOTH),
    (_HISILICON, 0xD40): _A76,
    (_NVIDIA, 0x000): Design("Denver", Tier.PERFORMANCE),
    (_QUALCOMM, 0x001): Design("Oryon", Tier.PRIME, _BOTH),
    (_QUALCOMM, 0x04D): _KRAIT,
    (_QUALCOMM, 0x06F): _KRAIT,
    (_QUALCOMM, 0x201): _KRYO,
    (_QUALCOMM, 0x205): _KRYO,
    (_QUALCOMM, 0x211): _KRYO,
    (_QUALCOMM, 0x800): _A73,
    (_QUALCOMM, 0x801): _A53,
    (_QUALCOMM, 0x802): _EARLY_A75,
    (_QUALCOMM, 0x803): _EARLY_A55,
    (_QUALCOMM, 0x804): _A76,
    (_QUALCOMM, 0x805): _A55,
    (_SAMSUNG, 0x001, 1): Design("Exynos-M1", Tier.PRIME),
    (_SAMSUNG, 0x001, 4): Design("Exynos-M2", Tier.PRIME),
    (_SAMSUNG, 0x002): Design("Exynos-M3", Tier.PRIME),
    (_SAMSUNG, 0x003): Design("Exynos-M4", Tier.PRIME, _BOTH),
    (_SAMSUNG, 0x004): Design("Exynos-M5", Tier.PRIME, _BOTH),
}


@dataclass(frozen=True, order=True)
class CoreType:
    """What a core says of itself. Cores of different types are never in one cluster."""

    implementer: int
    part: int
    variant: int

    @property
    def design(self) -> Design | None:
        key = (self.implementer, self.part)
        return _DESIGNS.get((*key, self.variant)) or _DESIGNS.get(key)
