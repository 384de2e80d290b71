"""What export said about the artifacts of a run, as sentences for every report."""

from collections.abc import Iterable, Iterator, Sequence

from deploykit.formats.results import Row, Status


def export_warnings(rows: Sequence[Row]) -> list[str]:
    """Each warning once, after the models that it is about."""
    return grouped((_name(row, text, rows), text) for row in rows for text in warnings_of(row))


def grouped(named: Iterable[tuple[str, str]]) -> list[str]:
    """Turns pairs of a name and a sentence into one line for each distinct sentence."""
    names: dict[str, dict[str, None]] = {}
    for name, text in named:
        names.setdefault(text, {})[name] = None
    return [f"{', '.join(own)}: {printable(text)}" for text, own in names.items()]


def warnings_of(row: Row) -> Iterator[str]:
    """Export's warnings, and why a row that is there only for comparison is wrong."""
    notes = row.export
    yield from notes.warnings
    is_said = notes.problem and any(notes.problem in warning for warning in notes.warnings)
    if row.status is Status.NOT_RIGHT and row.error and not is_said:
        yield row.error


def printable(text: str) -> str:
    """Keeps it on one line, and without the characters that could steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _name(row: Row, text: str, rows: Sequence[Row]) -> str:
    """The target is named only if the same model is free of this warning on another."""
    others = [each for each in rows if each.whole_name == row.whole_name]
    warned = {each.target for each in others if text in warnings_of(each)}
    everywhere = warned == {each.target for each in others}
    return row.whole_name if everywhere else f"{row.whole_name} on {row.target}"
