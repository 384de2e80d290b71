"""The cores that can be emulated: what each says of itself, and how fast it is."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from deploykit.devices.emulator.pipelines import Kind, Pipeline, in_order, out_of_order
from deploykit.formats.config.target import Feature

_KIB = 1024
_WAYS = (4, 8, 16)
# A miss of the first and of the second cache costs this share of a miss of the last. Published
# timings are too few to fit these as well.
_INNER_MISS_SHARES = (0.1, 0.25)
_VARIANT_BITS = 0xF << 20
_QEMU_OF_FEATURES: dict[tuple[Feature, ...], str] = {
    (): "cortex-a53",
    ("fp16",): "a64fx,sve=off",
    ("dotprod", "fp16"): "cortex-a76",
    # Phones do not offer SVE or SME, and pointer authentication is very slow to emulate.
    ("dotprod", "fp16", "i8mm"): "max,sve=off,sme=off,pauth=off",
}
_PLAIN, _, _DOT, _I8MM = _QEMU_OF_FEATURES
_QEMU_MODELS = ("cortex-a7", "cortex-a53", "cortex-a72", "cortex-a76")


@dataclass(frozen=True)
class Stalls:
    """What the pipeline's table leaves out. benchmarks/published/ fits these to real timings."""

    factor: float  # Dependencies and mispredicted branches lengthen every block by this factor.
    memory: float  # The cycles that a line from main memory costs, beyond what prefetching hides.


@dataclass(frozen=True)
class Core:
    name: str
    midr: int  # The identification register, by which XNNPACK chooses its kernels.
    features: tuple[Feature, ...]
    pipeline: Pipeline
    stalls: Stalls
    cache_kib: tuple[int, ...]
    usual_mhz: int  # It stands in where the target states no clock.

    @property
    def qemu_cpu(self) -> str:
        """QEMU has few models, so one with the same features is given this core's name."""
        return f"{_QEMU_OF_FEATURES[self.features]},midr={self.midr:#x}"

    @property
    def miss_cycles(self) -> tuple[float, ...]:
        """The cycles that a miss of each cache adds."""
        shares = (*_INNER_MISS_SHARES[: len(self.cache_kib) - 1], 1)
        return tuple(share * self.stalls.memory for share in shares)

    def limited_to(self, features: Collection[Feature]) -> "Core":
        """Early revisions of some cores lack dot products, and some phones switch i8mm off."""
        kept = next(each for each in reversed(_QEMU_OF_FEATURES) if {*each} <= {*features})
        if len(kept) >= len(self.features):
            return self
        return replace(self, features=kept, midr=self.midr & ~_VARIANT_BITS)

    def without_stalls(self) -> "Core":
        """Counts that are taken on this core can be priced with any stalls afterwards."""
        return replace(self, stalls=Stalls(factor=1, memory=0))

    def cycles(self, issue_cycles: float, misses: Sequence[float]) -> float:
        """Adds the stalls to counts that were taken without them."""
        waiting = sum(map(operator.mul, misses, self.miss_cycles))
        return issue_cycles * self.stalls.factor + waiting

    def plugin_settings(self) -> str:
        """The numbers that plugin/plugin.cpp reads."""
        costs = [
            " ".join(f"{cycles * self.stalls.factor:.6f}" for cycles in occupancy)
            for kind in Kind
            for occupancy in self.pipeline[kind]
        ]
        levels = zip(self.cache_kib, _WAYS, self.miss_cycles, strict=False)
        return "\n".join([*costs, *(f"{kib * _KIB} {ways} {miss:g}" for kib, ways, miss in levels)])

    def cpuinfo(self) -> str:
        """The text of /proc/cpuinfo on a machine with one such core."""
        names = {"dotprod": "asimdrdm asimddp", "fp16": "atomics fphp asimdhp", "i8mm": "i8mm"}
        fields = {
            "processor": "0",
            "Features": " ".join(["fp asimd", *(names[feature] for feature in self.features)]),
            "CPU implementer": f"{self.midr >> 24:#x}",
            "CPU architecture": "7" if self.is_32_bit else "8",
            "CPU variant": f"{self.midr >> 20 & 0xF:#x}",
            "CPU part": f"{self.midr >> 4 & 0xFFF:#x}",
            "CPU revision": f"{self.midr & 0xF}",
        }
        return "".join(f"{key}\t: {value}\n" for key, value in fields.items()) + "\n"

    @property
    def is_32_bit(self) -> bool:
        return self.midr >> 12 & 0xF == 0xC


_IN_ORDER = Stalls(factor=1.35, memory=18)
_EARLY = Stalls(factor=1.07, memory=28)
_MODERN = Stalls(factor=1.22, memory=10)

_little = partial(in_order, width=2, vector_bits=128, float_bits=128, load_bits=64)
_A7 = _little(width=1.3, vector_bits=64, float_bits=32, loads_beside_arithmetic=False)
_A53 = _little(loads_beside_arithmetic=False)
_A55 = _little(loads_beside_arithmetic=True)
_A510 = _little(width=3, load_bits=256, loads_beside_arithmetic=True)
_early = partial(
    out_of_order, pipes=2, vector_bits=128, float_bits=128, load_bits=128, store_bits=128
)
_A72 = _early(width=3, load_ports=1)
_A73 = _early(width=2, load_ports=2)
_A75 = _early(width=3, load_ports=2)
_modern = partial(out_of_order, pipes=2, vector_bits=256, float_bits=256, store_bits=256)
_A76 = _modern(width=4, load_ports=2, load_bits=256, store_bits=128)
_A78 = _modern(width=5, load_ports=3, load_bits=384)
_X1 = _modern(width=6, pipes=4, vector_bits=512, float_bits=512, load_ports=3, load_bits=384)

CORES = {
    core.name.lower(): core
    for core in (
        Core("Cortex-A7", 0x410FC075, _PLAIN, _A7, _IN_ORDER, (32, 512), 1200),
        Core("Cortex-A53", 0x410FD034, _PLAIN, _A53, _IN_ORDER, (32, 512), 1600),
        Core("Cortex-A55", 0x412FD050, _DOT, _A55, _IN_ORDER, (32, 128, 1024), 1800),
        Core("Cortex-A510", 0x411FD461, _I8MM, _A510, _IN_ORDER, (32, 128, 4096), 1800),
        Core("Cortex-A72", 0x410FD083, _PLAIN, _A72, _EARLY, (32, 1024), 1800),
        Core("Cortex-A73", 0x410FD092, _PLAIN, _A73, _EARLY, (64, 1024), 2200),
        Core("Cortex-A75", 0x413FD0A1, _DOT, _A75, _EARLY, (64, 256, 1024), 2000),
        Core("Cortex-A76", 0x414FD0B1, _DOT, _A76, _MODERN, (64, 512, 2048), 2400),
        Core("Cortex-A77", 0x411FD0D0, _DOT, _A76, _MODERN, (64, 512, 4096), 2600),
        Core("Cortex-A78", 0x411FD410, _DOT, _A78, _MODERN, (64, 512, 4096), 2400),
        Core("Cortex-X1", 0x411FD440, _DOT, _X1, _MODERN, (64, 1024, 4096), 2800),
        Core("Cortex-A710", 0x412FD470, _I8MM, _A78, _MODERN, (64, 512, 4096), 2500),
        Core("Cortex-A715", 0x411FD4D0, _I8MM, _A78, _MODERN, (64, 512, 4096), 2400),
        Core("Cortex-X2", 0x412FD480, _I8MM, _X1, _MODERN, (64, 1024, 4096), 3000),
        Core("Cortex-X3", 0x411FD4E0, _I8MM, _X1, _MODERN, (64, 1024, 8192), 3000),
    )
}


def qemu_cpu(name: str) -> str:
    """The value of `-cpu` for a virtual phone. QEMU's own model of a core is the more faithful."""
    return CORES[name].qemu_cpu if name in CORES and name not in _QEMU_MODELS else name
