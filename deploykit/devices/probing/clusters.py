"""Groups a device's cores into clusters. Where the kernel shows too little, they stay unknown.

A parked core is one that the kernel has taken offline. It may lose its files in /sys and its entry
in /proc/cpuinfo, so it is known mostly from the lists of the cores that are online.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from deploykit.devices.probing.cpuinfo import CpuInfo
from deploykit.devices.probing.designs import CoreType, Design
from deploykit.devices.sensing.sensors import CPUS
from deploykit.formats.config.target import MAX_CORE, Cluster
from deploykit.support.errors import BadInputError
from deploykit.support.grouping import group_by

_CLASSIC_CLUSTER_CORES = 4  # Before ARMv8.2, one cluster held at most this many cores.
_Group = frozenset[int]
Value = TypeVar("Value")


@dataclass(frozen=True)
class _Traits:
    """What is known of a core. The cores of a cluster are those with equal traits."""

    domain: _Group | None  # The cores that share its clock, if there are several.
    package: _Group | None  # The cores that the kernel calls its siblings, if there are several.
    kind: CoreType | None
    max_khz: int | None
    capacity: int | None  # The scheduler's estimate of its speed.

    @property
    def design(self) -> Design | None:
        return self.kind.design if self.kind else None


def find_clusters(cores: Sequence[int], cpuinfo: CpuInfo, files: str) -> tuple[Cluster, ...]:
    """Returns the clusters from the slowest to the fastest, or none if any is in doubt."""
    groups = _by_traits(cores, cpuinfo, files)
    if not all(_is_one_cluster(traits, groups) for traits in groups):
        return ()
    ordered = _slowest_first(list(groups))
    clusters = []
    for name, traits in zip(_names(len(ordered)), ordered, strict=True):
        kind = traits.kind or (cpuinfo.unattributed if len(groups) == 1 else None)
        clusters.append(
            Cluster(
                name=name,
                cpu=kind.design.name if kind and kind.design else None,
                cores=tuple(groups[traits]),
                max_mhz=(traits.max_khz or 0) // 1000 or None,
            )
        )
    return tuple(clusters)


def core_files(listing: str, name: str) -> dict[int, str]:
    """From the output of `grep -H`, the content of the file `name` of each core that has one."""
    found = re.findall(rf"(?m)^{CPUS}/cpu([0-9]{{1,3}})/{name}:(.*)$", listing)
    return {int(core): text for core, text in found}


def parse_cores(text: str) -> tuple[int, ...]:
    """Reads a list such as `0,4-7` or `0 1 2 3`. Anything else gives no cores."""
    if not re.fullmatch(r"[0-9]{1,4}(-[0-9]{1,4})?([, ][0-9]{1,4}(-[0-9]{1,4})?)*", text.strip()):
        return ()
    spans = [[int(end) for end in part.split("-")] for part in re.split("[, ]", text.strip())]
    cores = sorted({core for span in spans for core in range(span[0], span[-1] + 1)})
    return tuple(cores) if cores and cores[-1] <= MAX_CORE else ()


def cores_of(pin: str, clusters: Sequence[Cluster], device: str) -> tuple[int, ...]:
    """`pin` is a cluster's name, or numbers and ranges such as 0,4-7."""
    named: Mapping[str, tuple[int, ...]] = {it.name: it.cores for it in clusters}
    if pin in named or (pin in ("big", "little") and len(named) == 1):
        return named.get(pin) or clusters[0].cores
    if pin == "all" and clusters:
        return tuple(sorted(core for cluster in clusters for core in cluster.cores))
    if cores := parse_cores(pin):
        return cores
    if not clusters:
        raise BadInputError(
            f"{pin!r} cannot be found, because {device} does not show its clusters.",
            "`deploykit targets probe -o FILE` wakes parked cores to find them; pass that file "
            "as --target. Or give --pin core numbers, such as 4-7.",
        )
    known = ", ".join(f"{name} {list(cores)}" for name, cores in named.items())
    raise BadInputError(
        f"{pin!r} is no cluster of {device}, which has {known}.",
        "Give --pin a cluster's name, or core numbers such as 4-7.",
    )


def _by_traits(cores: Sequence[int], cpuinfo: CpuInfo, files: str) -> dict[_Traits, list[int]]:
    related = _core_lists(files, "cpufreq/related_cpus")
    domains = _joined(related.values())
    packages = _joined(_core_lists(files, "topology/core_siblings_list").values())
    # On some kernels, the cpufreq folder of a parked core leads to that of another cluster.
    misled = {core for core, listed in related.items() if core not in listed}
    frequencies = _numbers(files, "cpufreq/cpuinfo_max_freq")
    max_khz = {core: khz for core, khz in frequencies.items() if core not in misled}
    capacities = _numbers(files, "cpu_capacity")

    def traits(core: int) -> _Traits:
        domain, package = domains.get(core), packages.get(core, frozenset())
        # A package stands in for the domain only where each of its cores has a clock of its own.
        own_clocks = len(package) <= _CLASSIC_CLUSTER_CORES and package.isdisjoint(domains)
        peers = domain or (package if own_clocks else ())
        # A larger domain may span two packages, so a parked core is not presumed to be in either.
        neighbours = peers if len(peers) <= _CLASSIC_CLUSTER_CORES else ()
        return _Traits(
            domain=domain,
            package=_own_or_shared(packages, core, neighbours),
            kind=_own_or_shared(cpuinfo.types, core, peers),
            max_khz=_own_or_shared(max_khz, core, peers),
            capacity=_own_or_shared(capacities, core, peers),
        )

    return group_by(cores, traits)


def _is_one_cluster(traits: _Traits, groups: Mapping[_Traits, Sequence[int]]) -> bool:
    """Whether cores with these traits are surely alike, and surely unlike all the others."""
    if any(other != traits and _may_be_alike(traits, other) for other in groups):
        return False
    if traits.domain or traits.max_khz or traits.capacity:
        return True
    # Nothing but the type is known. Newer chips run cores of one type at different speeds.
    design, count = traits.design, len(groups[traits])
    classic = design is not None and not design.features and count <= _CLASSIC_CLUSTER_CORES
    return traits.kind is not None and (count == 1 or classic)


def _may_be_alike(one: _Traits, other: _Traits) -> bool:
    """Whether the two differ only in what is unknown of one of them."""
    pairs = [
        (getattr(one, name), getattr(other, name))
        for name in ("package", "kind", "max_khz", "capacity")
    ]
    return one.domain == other.domain and not any(a and b and a != b for a, b in pairs)


def _slowest_first(clusters: Sequence[_Traits]) -> list[_Traits]:
    """Returns none if the order is in doubt. Equals stay in the order of their core numbers."""
    with_design = all(traits.design for traits in clusters)
    with_capacity = all(traits.capacity for traits in clusters)

    def rank(traits: _Traits) -> tuple[int, int]:
        design = traits.design if with_design else None
        return (traits.capacity or 0) if with_capacity else 0, design.tier if design else 0

    ranks = [rank(traits) for traits in clusters]
    if any(ranks.count(rank(traits)) > 1 and not traits.max_khz for traits in clusters):
        return []
    # Of two designs of one tier at one clock, the later one has the higher part number.
    typed = all(traits.kind for traits in clusters)
    return sorted(clusters, key=lambda each: (rank(each), each.max_khz, typed and each.kind))


def _names(count: int) -> list[str]:
    if count < 2:
        return ["all"] * count
    middle = ["mid"] if count == 3 else [f"mid{number}" for number in range(1, count - 1)]
    return ["little", *middle, "big"]


def _own_or_shared(values: Mapping[int, Value], core: int, peers: Iterable[int]) -> Value | None:
    """A core's own value, or else the one on which its peers agree."""
    shared = {values[peer] for peer in peers if peer in values}
    return values.get(core, shared.pop() if len(shared) == 1 else None)


def _joined(lists: Iterable[_Group]) -> dict[int, _Group]:
    """Each core's group of several. Lists that overlap are one group, seen as cores were parked."""
    groups: dict[int, _Group] = {}
    for listed in lists:
        if len(listed) > 1:
            group = listed.union(*(groups.get(core, ()) for core in listed))
            groups |= dict.fromkeys(group, group)
    return groups


def _core_lists(files: str, name: str) -> dict[int, _Group]:
    lists = {core: parse_cores(text) for core, text in core_files(files, name).items()}
    return {core: frozenset(listed) for core, listed in lists.items() if listed}


def _numbers(files: str, name: str) -> dict[int, int]:
    texts = core_files(files, name).items()
    return {core: int(text) for core, text in texts if text.isdecimal() and len(text) <= 10}
