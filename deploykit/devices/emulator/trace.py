"""What the plugin counted while a program ran."""

from dataclasses import dataclass
from pathlib import Path

NS_PER_CYCLE = 1000  # This is how fast a traced program's monotonic clock runs.


@dataclass(frozen=True)
class Counts:
    cycles: int  # They are an estimate, whereas the instructions are exact.
    instructions: int
    issue_cycles: int  # The cycles that would remain if no cache ever missed.
    misses: tuple[int, ...]  # For each level of cache.

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.cycles + other.cycles,
            self.instructions + other.instructions,
            self.issue_cycles + other.issue_cycles,
            tuple(map(sum, zip(self.misses, other.misses, strict=True))),
        )

    @property
    def memory_share(self) -> float:
        """The part of the cycles that is spent waiting for cache misses."""
        return max(0.0, 1 - self.issue_cycles / self.cycles) if self.cycles else 0.0


class Trace:
    """The running totals at each moment when the program's first thread read its clock."""

    def __init__(self, log: Path) -> None:
        readings = (map(int, line.split()) for line in log.read_text().splitlines())
        self._totals = {time_ns: totals for time_ns, *totals in readings}

    def counts(self, duration_ns: int) -> Counts:
        """The counts of the latest stretch that the program itself timed at `duration_ns`."""
        for end_ns in reversed(self._totals):
            if before := self._totals.get(end_ns - duration_ns):
                changes = zip(before, self._totals[end_ns], strict=True)
                instructions, issue_cycles, *misses = (new - old for old, new in changes)
                return Counts(duration_ns // NS_PER_CYCLE, instructions, issue_cycles, (*misses,))
        raise ValueError(f"no two readings of the clock are {duration_ns} ns apart")
