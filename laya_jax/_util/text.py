"""Turning bytes into lines of text."""

import io
import itertools
from collections.abc import Iterable, Iterator

from laya_jax.errors import ArgumentError, DataError, argument, brief, warn

MAX_LINE_CHARS = 64_000_000
_SAMPLE_BYTES = 50_000
# One or two accents tell chardet next to nothing, and most such files are Western.
_HEAD_START = {"cp1252": 0.05}


def decode_lines(
    stream: io.BufferedReader, name: str, encoding: str | None = None
) -> Iterator[str]:
    """The lines with their endings. A stream that cannot seek is Unicode unless it is said."""
    encoding = encoding or _encoding(stream, name)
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
            f"{name}, line {max(number, 1)}: not valid {encoding}; save the file as UTF-8, or "
            f"name its encoding with {argument('encoding')}"
        ) from None
    finally:
        if not stream.closed:
            text.detach()


def require_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise ArgumentError(
            f"there is no encoding {brief(encoding)}; name one such as utf-8 or cp1250"
        ) from None


def peek(lines: Iterable[str]) -> tuple[str, Iterator[str]]:
    """The first line that is not blank, and all the lines still."""
    lines, copy = itertools.tee(lines)
    return next((line.strip() for line in copy if line.strip()), ""), lines


def _encoding(stream: io.BufferedReader, name: str) -> str:
    sample = head = stream.peek(4096)[:4096]
    # UTF-16 and UTF-32 have no lines that bytes could be split into.
    if head.count(0) <= max(1, len(head) // 8) and head[:2] not in (b"\xff\xfe", b"\xfe\xff"):
        lines = _lines_beyond_ascii(stream) if stream.seekable() else []
        # A few bad lines among good ones are damage, and are refused where they lie.
        if 2 * sum(it.decode(errors="ignore").encode() == it for it in lines) >= len(lines):
            return "utf-8"
        sample = head[:16] + b"".join(lines)  # The start tells what a file that is no text is.
    import chardet  # Few files need it, and it would slow every start.

    guesses = chardet.detect_all(
        sample,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
    )
    guess = max(guesses, key=lambda it: it["confidence"] + _HEAD_START.get(it["encoding"] or "", 0))
    if (encoding := guess["encoding"]) is None:
        raise DataError(
            f"{name} is not text, but {guess['mime_type']}; give it the suffix of its format, or "
            "save it as CSV or JSON Lines"
        )
    if not encoding.startswith("utf"):
        warn(
            f"{name} is not UTF-8, and is read as {encoding}; if its letters come out wrong, name "
            f"its encoding with {argument('encoding')}"
        )
    return encoding


def _lines_beyond_ascii(stream: io.BufferedReader) -> list[bytes]:
    """Only these say anything about the encoding, and they may come late."""
    start = stream.tell()
    lines = iter(lambda: stream.readline(4 * MAX_LINE_CHARS), b"")
    found, size = [], 0
    for line in itertools.filterfalse(bytes.isascii, lines):
        found.append(line)
        if (size := size + len(line)) > _SAMPLE_BYTES:
            break
    stream.seek(start)
    return found
