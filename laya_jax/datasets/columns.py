"""Finding the column or field that plays a role, by the names that people give it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from laya_jax.errors import DataError, argument


class Role(NamedTuple):
    what: str  # Also the name that wins when several are present.
    names: tuple[str, ...]

    def keys(self, chosen: str | None) -> tuple[str, ...]:
        return self.names if chosen is None else (column_key(chosen),)

    def among(self, titles: Iterable[str], location: str, chosen: str | None = None) -> str | None:
        """The title asked for, else the role's own name, else the only likely one."""
        found = [title for title in titles if column_key(title) in self.keys(chosen)]
        keys = [column_key(title) for title in found]
        # `state` is Laya's word for the text, and also many a table's for a status or a region.
        if keys.count(self.what) == 1 and "state" not in keys:
            return found[keys.index(self.what)]
        if len(found) > 1:
            can_choose = len(set(keys)) > 1 and self.what in ("text", "label")
            fix = f"choose with {argument(f'{self.what}_column')}" if can_choose else "rename one"
            raise DataError(f"{location}: the {self.what} could be in any of {found}; {fix}")
        return found[0] if found else None


TEXT = Role(
    "text",
    (
        *("state", "text", "message", "utterance", "sentence", "query"),
        *("body", "content", "review", "comment"),
    ),
)
LABEL = Role(
    "label",
    ("label", "labels", "category", "intent", "class", "target", "expected", "gold", "sentiment"),
)
LANGUAGE = Role("language", ("language", "lang", "locale"))
TAGS = Role("tags", ("tags", "tag"))


def column_key(name: object) -> str:
    """A column's name without the case and spacing that people vary."""
    return re.sub(r"[\s_-]+", " ", str(name)).strip().casefold()
