"""Paths, JSON files, and the versions of our own formats."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from laya_jax._util.text import decode_lines
from laya_jax.errors import DataError, brief, require_type

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    """With `~` as home. Unlike pathlib's, it leaves a name such as `~draft.csv` as it is."""
    require_type("a path", path, str | os.PathLike)
    return Path(os.path.expanduser(path))  # noqa: PTH111


def own_folder(variable: str, usual: str) -> Path | None:
    """Return our folder in one of the user's XDG folders, or None if the user has no home."""
    base = expanded(os.environ.get(variable) or usual)
    return base / "laya-jax" if base.is_absolute() else None


def is_array_archive(head: bytes) -> bool:
    """Whether a file that starts so is a .npz, under whatever name, and no other zip archive."""
    return head.startswith(b"PK") and b".npy" in head[:100]


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    """Parse JSON, refusing repeated keys, where `json` would silently keep the last."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise ValueError(f"the key {brief(key)} appears twice in one object")
            mapping[key] = value
        return mapping

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        location = f"{name}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise DataError(f"{location}: not valid JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        cause = "nested too deeply" if isinstance(error, RecursionError) else error
        raise DataError(f"{name}, in the value from line {first_line}: {cause}") from None


def read_json(path: StrPath) -> Any:
    with expanded(path).open("rb") as file:
        if is_array_archive(head := file.peek(100)):
            raise DataError(
                f"{path} holds saved logits, which `eval` and `calibrate` take as their FILE"
            )
        if head.startswith(b"<!doctype html>"):
            raise DataError(f"{path} is an HTML page; a report can be read back only from .json")
        return parse_json("".join(decode_lines(file, str(path))), str(path))


def as_dicts(table: Mapping[str, Any]) -> dict[str, Any]:
    """Named tuples as dicts, since JSON would write them as lists."""
    return {name: entry._asdict() for name, entry in table.items()}


def require_format(header: Any, kind: str, version: int, name: object) -> None:
    """Check the `format` and `version` that each of our own files declares."""
    if not isinstance(header, dict) or header.get("format") != kind:
        raise DataError(f"{name} is not a {kind} file")
    found = header.get("version")
    if type(found) is not int or found < 1:
        raise DataError(f"{name} is damaged: its format version is {brief(found)}")
    require_version(found, version, name)


def require_version(found: int, newest: int, name: object) -> None:
    if found > newest:
        raise DataError(
            f"{name} has format version {brief(found)}, and this laya-jax reads up to version "
            f"{newest}; upgrade laya-jax"
        )
