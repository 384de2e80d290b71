"""Reads passages of text from a file, without holding all of it in memory."""

import json
from pathlib import Path
from typing import Any

from deploykit.frontend.data.spread import spread_part

Chat = list[dict[str, Any]]


def read_passages(path: Path, characters: int, most: int) -> list[str | Chat]:
    """Returns up to `most` from all over the file, and none if its format is not one of text."""
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".md", ".jsonl"):
        return []
    with path.open(encoding="utf-8-sig") as file:
        parts = file if suffix == ".jsonl" else iter(lambda: file.read(characters), "")
        chosen = spread_part(filter(str.strip, parts), most)
    return [_content(json.loads(part)) if suffix == ".jsonl" else part for part in chosen]


def _content(record: Any) -> str | Chat:
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case {"messages": list(chat)}:
            return chat
    found = ", ".join(record) if isinstance(record, dict) else f"a {type(record).__name__}"
    raise ValueError(f'a line has no "text" or "messages", but {found}')
