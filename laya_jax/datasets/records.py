"""JSON Lines, or one JSON document that holds a list."""

import io
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from laya_jax._util.files import parse_json
from laya_jax.errors import DataError, warn

_PROBED_LINES = 10


def read_records(
    lines: Iterable[str], name: str, *, lists_are_states: bool = True, is_document: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each value with its location in the file. Blank lines and `#` comments are skipped.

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
        document = io.StringIO()
        document.writelines(
            [line, *(text for _, text in itertools.islice(numbered, _PROBED_LINES))]
        )
        if _may_go_on(document.getvalue()):  # Or a bad first line would load a whole file.
            document.writelines(text for _, text in numbered)
        yield from _items(parse_json(document.getvalue(), name, number), name)
        return
    # In JSON Lines a list is one state, a conversation. Alone in a .json file it is many.
    may_be_document = is_document if lists_are_states else isinstance(first, list)
    second = list(itertools.islice(content, 1)) if may_be_document else []
    if may_be_document and not second:
        yield from _items(first, name)
        return
    yield f"{name}, line {number}", first
    for number, line in itertools.chain(second, content):
        yield f"{name}, line {number}", parse_json(line.rstrip(), name, number)


def _may_go_on(start: str) -> bool:
    """Whether the text is valid JSON as far as it goes."""
    try:
        json.loads(start)
    except json.JSONDecodeError as error:
        return error.pos >= len(start.rstrip())
    except (ValueError, RecursionError):
        return False
    return True


def _items(document: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(document, list):
        warn(f"{name} is read as one record; for several, save a list of them or one to a line")
        yield name, document
        return
    for number, item in enumerate(document, start=1):
        yield f"{name}, item {number}", item
