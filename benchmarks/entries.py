"""The figures of each setting, and which settings are worth the emulator's time."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

from peers import Setting

from deploykit.support.files import cache_dir, combined_digest, write_atomically

CYCLES, INSTRUCTIONS, TIME = (
    "Millions of estimated cycles",
    "Millions of instructions",
    "Milliseconds",
)
NOT_MEASURED = "not measured"
# Other kernels round differently, but do not make up for this much.
HOPELESS_DB = 3


@dataclass(frozen=True)
class Entry:
    tool: str
    precision: str
    costs: Mapping[str, float]  # By unit.
    sqnr_db: float = -math.inf
    note: str = ""  # It says why there are no costs.

    def passes(self, floor_db: float) -> bool:
        return bool(self.costs) and self.sqnr_db >= floor_db


def recorded(parts: Mapping[str, str], measure: Callable[[], Entry] | None) -> Entry | None:
    """The cache keeps an entry under everything that it depends on."""
    record = cache_dir() / "benchmark" / "counts" / f"{combined_digest(parts)}.json"
    if measure and not record.exists():
        write_atomically(record, json.dumps(asdict(measure())))
    return Entry(**json.loads(record.read_text())) if record.exists() else None


def worthwhile_entries(
    tool: str,
    settings: Sequence[Setting],
    floor_db: float,
    *,
    on_host: Callable[[Setting], Entry | None],
    on_arm: Callable[[Setting], Entry | None],
    cycles_per_float_instruction: float,
) -> Iterator[Entry]:
    """Counts each setting on ARM, unless it cannot be the tool's cheapest that keeps the floor."""
    passed: dict[str, Entry] = {}
    covered: set[str] = set()  # These pass, or a faster form of them does.
    for setting in settings:
        least = setting.least_float_instructions / 1e6
        cheaper = [
            name
            for name, entry in passed.items()
            if entry.costs[INSTRUCTIONS] <= least
            and entry.costs[CYCLES] <= least * cycles_per_float_instruction
        ]
        if covered.intersection(setting.safer_than):
            covered.add(setting.name)
            entry = Entry(tool, setting.name, {}, note="not counted, as a faster form passes")
        elif cheaper:
            note = f"not counted, as its multiply-adds alone cost more than {cheaper[0]}"
            entry = Entry(tool, setting.name, {}, note=note)
        elif (trial := on_host(setting)) and -math.inf < trial.sqnr_db < floor_db - HOPELESS_DB:
            note = f"not counted, as it keeps {trial.sqnr_db:.1f} dB on the host"
            entry = Entry(tool, setting.name, {}, note=note)
        else:
            entry = on_arm(setting) or Entry(tool, setting.name, {}, note=NOT_MEASURED)
        if entry.passes(floor_db):
            passed[setting.name] = entry
            covered.add(setting.name)
        yield entry
