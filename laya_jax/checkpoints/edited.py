"""Writing a model that is in memory, edited or not, as a checkpoint that loses nothing of it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from laya_jax._util.atomic import atomic_folder, write_json
from laya_jax._util.files import StrPath, expanded, read_json
from laya_jax.checkpoints import filenames, formats
from laya_jax.checkpoints.checkpoint import Checkpoint, Format, read_checkpoint
from laya_jax.checkpoints.fresh import encoder_sizes
from laya_jax.checkpoints.shapes import config_of
from laya_jax.checkpoints.tensors import UNUSED, Tensors, model_tensors
from laya_jax.errors import ArgumentError, CheckpointError, NonFiniteError, brief, warn
from laya_jax.model.config import ModelConfig
from laya_jax.model.network import DecisionModel
from laya_jax.model.stacking import copied


class Origin(NamedTuple):
    """A loaded checkpoint less its weights. It is in memory, since the folder may not last."""

    folder: Path
    config: ModelConfig
    digest: str
    files: dict[str, bytes]
    dtypes: dict[str, np.dtype]
    unused: np.ndarray
    metadata: dict[str, str]

    @classmethod
    def of(cls, checkpoint: Checkpoint, digest: str) -> "Origin":
        paths, (tensors, metadata) = dict(checkpoint.files), checkpoint.weights
        if (questions := checkpoint.folder / filenames.QUESTIONS).is_file():
            paths[filenames.QUESTIONS] = questions
        return cls(
            checkpoint.folder.resolve(),
            checkpoint.config,
            digest,
            {name: path.read_bytes() for name, path in paths.items()},
            {name: tensor.dtype for name, tensor in tensors.items()},
            np.array(tensors[UNUSED]),
            metadata or {},
        )


def save_model(
    model: DecisionModel,
    origin: Origin,
    settings: Mapping[str, Any],
    destination: StrPath,
    to: Format,
    overwrite: bool,
) -> None:
    _require_free(expanded(destination), overwrite)
    config = config_of(model)
    tensors, stored = _tensors_of(model, origin)
    weights = formats.Weights(tensors, origin.metadata)
    with atomic_folder(destination, replace=overwrite) as folder:
        _write_configs(folder, origin, config, settings)
        if to == "laya":
            formats.write_laya(folder, weights)
        else:
            formats.write_flax(folder, weights, config)
        try:
            written = read_checkpoint(folder)
        except CheckpointError as error:
            problems = "; ".join(error.problems)
            raise ArgumentError(f"a checkpoint cannot hold this model: {problems}") from None
        # The tokenizer is the same, so this is the digest of what the original folder holds now.
        source = dataclasses.replace(written, config=origin.config)
        if stored is not None and origin.digest != _digest_with(source, stored):
            warn(
                f"{origin.folder} no longer holds the weights that were loaded, so some may be "
                f"saved as the model holds them, rounded to {model.backend.float_dtype}"
            )


def _digest_with(checkpoint: Checkpoint, tensors: Tensors) -> str:
    return dataclasses.replace(checkpoint, weights=formats.Weights(tensors)).digest()


def _require_free(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise ArgumentError(f"{folder} is a file; name a folder")
    entries = {entry.name for entry in folder.iterdir()} if folder.exists() else set()
    if entries and not overwrite:
        raise ArgumentError(f"{folder} already exists; choose a new folder, or pass overwrite=True")
    if others := entries - filenames.ENTRIES if filenames.SETTINGS in entries else entries:
        raise ArgumentError(
            f"{folder} holds {brief(sorted(others))}, and overwrite=True replaces nothing but a "
            "checkpoint; move those or choose a new folder"
        )


def _write_configs(
    folder: Path, origin: Origin, config: ModelConfig, settings: Mapping[str, Any]
) -> None:
    for name, content in origin.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    head: dict[str, Any] = {"head_layers": config.head_layers}
    if config.option_layout != origin.config.option_layout:
        head["option_layout"] = config.option_layout
    write_json(folder / filenames.SETTINGS, {**settings, **head})
    if (sizes := encoder_sizes(config)) != encoder_sizes(origin.config):
        encoder = folder / filenames.ENCODER / filenames.ENCODER_CONFIG
        write_json(encoder, read_json(encoder) | sizes)


def _tensors_of(model: DecisionModel, origin: Origin) -> tuple[Tensors, Tensors | None]:
    """The tensors to store, and if any had to be looked up, those in the original folder."""
    # In a copy, a layer that appears twice has its weights under both names.
    held = model_tensors(copied(model)) | {UNUSED: origin.unused}
    rounded = [name for name, it in held.items() if _may_be_rounded(it, origin.dtypes.get(name))]
    stored = _stored(origin) if rounded else None
    with np.errstate(over="ignore"):
        held |= _unrounded({name: held[name] for name in rounded}, stored or {})
        tensors = {name: _narrowed(it, origin.dtypes.get(name)) for name, it in held.items()}
    if damaged := [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]:
        raise NonFiniteError(f"the weights {brief(damaged)} hold NaN or infinity; nothing is saved")
    return tensors, stored


def _may_be_rounded(tensor: np.ndarray, stored_as: np.dtype | None) -> bool:
    if stored_as is None:  # A layer was added, perhaps as a copy of another.
        return tensor.itemsize == 2
    return stored_as != tensor.dtype and stored_as.itemsize >= tensor.itemsize


def _stored(origin: Origin) -> Tensors:
    try:
        if (origin.folder / filenames.MANIFEST).is_file():
            return formats.read_flax(origin.folder, origin.config).tensors
        return formats.read_laya(origin.folder).tensors
    except (CheckpointError, OSError):
        return {}


def _unrounded(held: Tensors, stored: Tensors) -> dict[str, np.ndarray]:
    """Each held value that is still a stored one, rounded, gives way to that one."""
    forms = {(tensor.shape, tensor.dtype) for tensor in held.values()}
    # By content, because taking a layer out renames those after it.
    by_content = {
        formats.checksum({"": tensor.astype(dtype)}): tensor
        for tensor in stored.values()
        for shape, dtype in forms
        if tensor.shape == shape
    }
    restored = {}
    for name, tensor in held.items():
        if (whole := by_content.get(formats.checksum({"": tensor}))) is not None:
            restored[name] = whole
        elif name in stored and stored[name].shape == tensor.shape:
            is_unedited = stored[name].astype(tensor.dtype) == tensor
            wide = np.float64 if stored[name].itemsize == 8 else np.float32
            restored[name] = np.where(is_unedited, stored[name].astype(wide), tensor.astype(wide))
    return restored


def _narrowed(tensor: np.ndarray, dtype: np.dtype | None) -> np.ndarray:
    """In the checkpoint's own type, if that changes no value."""
    if dtype is None or dtype == tensor.dtype:
        return tensor
    converted = tensor.astype(dtype)
    return converted if np.array_equal(converted.astype(tensor.dtype), tensor) else tensor
