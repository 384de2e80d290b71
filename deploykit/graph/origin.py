"""Where in the user's model something comes from. This needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """The place in the user's model that a node stands for."""

    index: int  # The captured node's position, which tells apart two calls from one line.
    module: str
    module_type: str
    op: str
    file: str | None
    line: int | None

    @property
    def label(self) -> str:
        return self.module or f"{self.op} in forward"
