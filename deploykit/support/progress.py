"""What deploykit is doing right now. Silent until a front end installs a display."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

log = logging.getLogger("deploykit")

Note = Callable[[str], None]  # Says how far a step has come, where the display is live.
Display = Callable[[str, float | None], AbstractContextManager[Note]]
_display: Display | None = None
_said = set[str]()
_noted: ContextVar[list[str] | None] = ContextVar("noted", default=None)


def set_display(display: Display | None) -> None:
    global _display
    _display = display


def unshown(_: str) -> None:
    pass


@contextmanager
def step(description: str, budget_s: float | None = None) -> Iterator[Note]:
    """Announce a piece of work that may keep the user waiting; with a budget, it gets a bar."""
    start = time.monotonic()
    with _display(description, budget_s) if _display else nullcontext(unshown) as note:
        yield note
    log.debug("%s took %.1f s", description, time.monotonic() - start)


def warn_once(message: str) -> None:
    """For what would otherwise be said of every sample, on every pass over the data."""
    if (noted := _noted.get()) is None:
        is_new = message not in _said
    elif is_new := message not in noted:
        noted.append(message)
    if is_new:
        _said.add(message)
        log.warning("%s", message)


@contextmanager
def noting_warnings(noted: list[str]) -> Iterator[None]:
    """Also adds to this list what `warn_once` says meanwhile, so that it can be stored."""
    token = _noted.set(noted)
    try:
        yield
    finally:
        _noted.reset(token)
