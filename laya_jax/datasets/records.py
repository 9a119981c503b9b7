"""JSON Lines, or one JSON document that holds a list."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from laya_jax.errors import DataError, warn
from laya_jax.files import parse_json


def read_records(
    lines: Iterable[str], name: str, *, lists_are_states: bool = True
) -> Iterator[tuple[str, Any]]:
    """Each value with its place in the file. Blank lines and `#` comments are skipped.

    Only JSON Lines are streamed; a document is read whole.
    """
    numbered = enumerate(lines, start=1)
    content = ((number, line) for number, line in numbered if line.strip()[:1] not in ("", "#"))
    number, line = next(content, (0, ""))
    if not line:
        return
    try:
        first = parse_json(line, name, number)
    except DataError:
        rest = "".join(text for _, text in numbered)
        yield from _items(parse_json(line + rest, name, number), name)
        return
    # In JSON Lines a list is one state, a conversation. Alone in a .json file it is many.
    may_be_document = (
        name.lower().endswith(".json") if lists_are_states else isinstance(first, list)
    )
    second = list(itertools.islice(content, 1)) if may_be_document else []
    if may_be_document and not second:
        yield from _items(first, name)
        return
    yield f"{name}, line {number}", first
    for number, line in itertools.chain(second, content):
        yield f"{name}, line {number}", parse_json(line.rstrip(), name, number)


def _items(document: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(document, list):
        warn(f"{name} is read as one record; for several, save a list of them or one to a line")
        yield name, document
        return
    for number, item in enumerate(document, start=1):
        yield f"{name}, item {number}", item
