"""The logits file: a NumPy .npz of arrays, with a JSON header for the values of the columns."""

import dataclasses
import io
import json
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from laya_jax._util.files import require_format
from laya_jax.errors import DataError
from laya_jax.logits.column import Column
from laya_jax.logits.origin import QuestionKey, Source, Wording

FORMAT, VERSION = "laya-jax-logits", 2
ARRAYS = ("values", "targets", "action", "state_index", "state_digest", "truncated", "flips")
# Each column, with how to read one of its values back from JSON.
COLUMNS: dict[str, Any] = {
    "questions": lambda key: QuestionKey(key[0], key[1], tuple(key[2])),
    "cuts": tuple,
    "languages": lambda language: language,
    "tags": tuple,
    "sources": lambda fields: Source(**fields),
    "wordings": lambda fields: fields and Wording(fields[0], *map(tuple, fields[1:])),
}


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
        with zipfile.ZipFile(file) as zipped:
            has_header = "header.npy" in zipped.namelist()
            header = json.loads(read_array(zipped, "header").tobytes()) if has_header else {}
            require_format(header, FORMAT, VERSION, name)
            fields: dict[str, Any] = {key: read_array(zipped, key) for key in ARRAYS}
            for key, value_of in COLUMNS.items():
                if key != "wordings" or header["version"] > 1:
                    codes = read_array(zipped, key).astype(np.intp)
                    fields[key] = Column(codes, tuple(map(value_of, header[key])))
        if len({len(field) for field in fields.values()}) > 1:
            raise ValueError("its arrays differ in length")
    except (DataError, MemoryError):
        raise
    except Exception as error:  # `zipfile` and NumPy raise many types.
        raise DataError(f"{name} is damaged, or is not saved logits ({error})") from None
    return fields


def read_array(zipped: zipfile.ZipFile, name: str) -> np.ndarray:
    # Only reading a member to its end checks its CRC, which must come before its shape is believed.
    return np.lib.format.read_array(io.BytesIO(zipped.read(f"{name}.npy")), allow_pickle=False)
