"""The logits file: a NumPy .npz of arrays, with a JSON header for the values of the columns."""

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from laya_jax.errors import DataError
from laya_jax.files import require_format
from laya_jax.logits.column import Column
from laya_jax.logits.origin import QuestionKey, Source

FORMAT, VERSION = "laya-jax-logits", 1
MAGIC = b"PK\x03\x04"
ARRAYS = ("values", "targets", "action", "state_index", "state_digest", "truncated", "flips")
# Each column, with how to read one of its values back from JSON.
COLUMNS: dict[str, Any] = {
    "questions": lambda key: QuestionKey(key[0], key[1], tuple(key[2])),
    "cuts": tuple,
    "languages": lambda language: language,
    "tags": tuple,
    "sources": lambda fields: Source(**fields),
}
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError),
    *(ValueError, TypeError, LookupError, RuntimeError),
)


def write(fields: Mapping[str, Any], file: IO[bytes]) -> None:
    """`fields` are those of a `Logits`."""
    header = {"format": FORMAT, "version": VERSION}
    header |= {name: fields[name].values for name in COLUMNS}
    stored = {name: fields[name] for name in ARRAYS}
    stored |= {name: fields[name].codes.astype(np.int32) for name in COLUMNS}
    text = json.dumps(header, default=dataclasses.asdict).encode()
    # Older versions of `np.savez` cannot forbid pickles, and leave the archive open on a failure.
    with zipfile.ZipFile(file, "w") as zipped:
        for name, array in {"header": np.frombuffer(text, np.uint8), **stored}.items():
            with zipped.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read(file: IO[bytes], name: str) -> dict[str, Any]:
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            header = json.loads(stored["header"].tobytes()) if "header" in stored else {}
            require_format(header, FORMAT, VERSION, name)
            fields: dict[str, Any] = {key: stored[key] for key in ARRAYS}
            for key, value_of in COLUMNS.items():
                fields[key] = Column(stored[key].astype(np.intp), tuple(map(value_of, header[key])))
        if len({len(field) for field in fields.values()}) > 1:
            raise ValueError("its arrays differ in length")
    except DataError:
        raise
    except _DAMAGE as error:
        raise DataError(f"{name} is damaged, or is not saved logits ({error})") from None
    return fields
