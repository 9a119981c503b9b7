"""Reading text and JSON as people save them."""

import codecs
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from laya_jax.errors import DataError, brief

StrPath = str | os.PathLike[str]

MAX_LINE_CHARS = 64_000_000
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_HIGH_RUN = re.compile(rb"[\x80-\xff]{4,}")
_BINARY_KINDS = {
    b"PK\x03\x04": "a spreadsheet or zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "gzip-compressed",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
}


def expanded(path: StrPath) -> Path:
    """With `~` as home. Unlike pathlib's, it leaves a name such as `~draft.csv` as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_lines(path: StrPath) -> Iterator[str]:
    """The lines of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, with their endings."""
    with expanded(path).open("rb") as file:
        yield from decode_lines(file, str(path))


def decode_lines(stream: io.BufferedReader, name: str) -> Iterator[str]:
    """Like `read_lines` for an open stream. One that cannot seek must be Unicode."""
    encoding = _encoding(stream, name)
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
    number = 0
    try:
        while line := text.readline(MAX_LINE_CHARS + len("\r\n")):
            number += 1
            if line[MAX_LINE_CHARS:].strip("\r\n"):
                raise DataError(f"{name}, line {number}: over {MAX_LINE_CHARS:,} characters long")
            if not line.isascii():
                line.encode()  # Fails on the surrogates that stand in for undecodable bytes.
            yield line.removeprefix("\ufeff")  # Concatenated files keep their marks.
    except UnicodeError:
        raise DataError(
            f"{name}, line {max(number, 1)}: not valid {encoding}; save the file as UTF-8"
        ) from None
    finally:
        if not stream.closed:
            text.detach()


def peek(lines: Iterable[str]) -> tuple[str, Iterable[str]]:
    """The first line that is not blank, and all the lines still."""
    lines, copy = itertools.tee(lines)
    return next((line.strip() for line in copy if line.strip()), ""), lines


def starts_with(path: StrPath, magic: bytes) -> bool:
    if not Path(path).is_file():  # Looking into a pipe would use it up.
        return False
    with Path(path).open("rb") as file:
        return file.read(len(magic)) == magic


def _encoding(stream: io.BufferedReader, name: str) -> str:
    head = stream.peek(4096)[:4096]
    if head.startswith(b"PK") and b".npy" in head[:100]:
        raise DataError(
            f"{name} holds saved logits, which `eval` and `calibrate` take as their FILE"
        )
    if head.startswith(b"<!doctype html>\n<html"):
        raise DataError(f"{name} is an HTML page; a report can be read back only from .json")
    for magic, kind in _BINARY_KINDS.items():
        if head.startswith(magic):
            raise DataError(f"{name} is {kind}; save it as CSV, JSON Lines or plain text")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(1, len(head) // 8):
        return "utf-16-be" if even > odd else "utf-16-le"
    if not stream.seekable() or not _is_legacy(stream):
        return "utf-8"
    # Western text has accents here and there. Whole words of them are some other script.
    if 2 * sum(map(len, _HIGH_RUN.findall(head))) > sum(byte > 127 for byte in head):
        raise DataError(f"{name} is neither Unicode nor Windows-1252; save the file as UTF-8")
    return "cp1252"


def _is_legacy(stream: io.BufferedReader) -> bool:
    """Whether most non-ASCII bytes are invalid as UTF-8. Fewer mean a damaged UTF-8 file."""
    start = stream.tell()
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    invalid = non_ascii = 0
    while block := stream.read(1 << 20):
        text = decoder.decode(block)
        invalid += text.count("\ufffd") - block.count("\ufffd".encode())
        non_ascii += len(text) - len(text.encode("ascii", "ignore"))
    unfinished = len(decoder.decode(b"", final=True))
    stream.seek(start)
    return 2 * (invalid + unfinished) > non_ascii + unfinished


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
    return parse_json("".join(read_lines(path)), str(path))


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
