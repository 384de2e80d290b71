"""Reads /proc/cpuinfo, and believes only as much of it as holds on every kernel."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from deploykit.devices.probing.designs import CoreType
from deploykit.formats.config.target import Feature

_KERNEL_FLAGS: dict[Feature, str] = {"dotprod": "asimddp", "fp16": "asimdhp", "i8mm": "i8mm"}


@dataclass(frozen=True)
class CpuInfo:
    listed: tuple[int, ...]  # Most kernels leave parked cores out.
    types: Mapping[int, CoreType]
    # Old kernels print one type for all cores: that of whichever core read the file.
    unattributed: CoreType | None
    flags: tuple[frozenset[str], ...]

    def features(self, cores: Collection[int]) -> tuple[Feature, ...]:
        """The features that all of `cores` have, as far as that can be relied on."""
        types = {*self.types.values(), *filter(None, [self.unattributed])}
        designs = [kind.design for kind in types]
        if any(design and not design.features for design in designs):
            return ()
        found = [
            feature
            for feature, flag in _KERNEL_FLAGS.items()
            if (self.flags and all(flag in flags for flags in self.flags))
            or (designs and all(design and feature in design.features for design in designs))
        ]
        # The first cores with fp16 had no dot product, and some were paired with big cores that
        # have neither. So fp16 alone is believed only if no core is out of sight.
        if "dotprod" not in found and not set(cores) <= set(self.types):
            return ()
        return tuple(found)


def parse_cpuinfo(text: str) -> CpuInfo:
    _, *parts = re.split(r"(?m)^processor\s*: ([0-9]{1,3})$", text)
    blocks = dict(zip(map(int, parts[::2]), parts[1::2], strict=True))
    types = {core: kind for core, block in blocks.items() if (kind := _core_type(block))}
    printed_once = len(types) == 1 < len(blocks)
    return CpuInfo(
        listed=tuple(blocks),
        types={} if printed_once else types,
        unattributed=next(iter(types.values())) if printed_once else None,
        flags=tuple(
            frozenset(line.split()) for line in re.findall(r"(?m)^Features\s*:(.*)$", text)
        ),
    )


def trapping_cores(
    listed: Sequence[Feature], executed: Mapping[int, Sequence[Feature]]
) -> dict[Feature, list[int]]:
    """For each listed feature that some cores lack, those cores.

    A feature that executes without being listed is of no use, because XNNPACK would not know of it.
    """
    lacking = {
        feature: [core for core in sorted(executed) if feature not in executed[core]]
        for feature in listed
    }
    return {feature: cores for feature, cores in lacking.items() if cores}


def _core_type(block: str) -> CoreType | None:
    fields = dict(re.findall(r"(?m)^CPU (\w+)\s*: (0x[0-9a-fA-F]{1,4})$", block))
    names = ("implementer", "part", "variant")
    if not all(name in fields for name in names):
        return None
    return CoreType(*(int(fields[name], 16) for name in names))
