"""A checkpoint on the host: read, checked as a whole, and written in either format."""

import contextlib
import dataclasses
import hashlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import xxhash

from laya_jax._util.atomic import atomic_folder, write_json
from laya_jax._util.files import StrPath, read_json
from laya_jax.checkpoints import configs, filenames, formats, hub
from laya_jax.checkpoints.formats import Weights
from laya_jax.checkpoints.tensors import mismatches
from laya_jax.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DataError,
    HubError,
    UnsupportedError,
    require_choice,
)
from laya_jax.model.config import ModelConfig
from laya_jax.prompt.prompts import Budget
from laya_jax.prompt.tokenizer import Tokenizer

Format = Literal["laya", "flax"]
# Stored logits, calibrations and training states hold the digest, so a new field must not alter it.
_DIGESTED = (
    *("vocab_size", "width", "mlp_width", "heads", "global_layers", "window", "global_theta"),
    *("local_theta", "norm_epsilon", "head_layers", "actions", "option_layout"),
)


@dataclasses.dataclass(frozen=True)
class Description:
    """All of a model but its weights, which a checkpoint and an export have in common."""

    folder: Path
    settings: dict[str, Any]  # rl_agent_config.json
    config: ModelConfig
    budget: Budget
    tokenizer: Tokenizer
    files: dict[str, Path]  # By their places in the folder.

    def write_description(self, folder: Path) -> None:
        for name, source in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, folder / name)
        if read_json(folder / filenames.SETTINGS) != self.settings:  # Otherwise, byte for byte.
            write_json(folder / filenames.SETTINGS, self.settings)


@dataclasses.dataclass(frozen=True)
class Checkpoint(Description):
    weights: Weights

    def digest(self) -> str:
        """Of every byte of the model and the tokenizer. It guards against mistakes, not forgery.

        The part before the "+" samples each tensor, and is all that files of version 1 hold.
        """
        shape = repr(tuple(getattr(self.config, name) for name in _DIGESTED)).encode()
        vocabulary = self.files[f"{filenames.TOKENIZER}/tokenizer.json"].read_bytes()
        special = self.tokenizer.cls_id, self.tokenizer.sep_id, self.tokenizer.mask_id
        sampled = hashlib.blake2b(shape + vocabulary, digest_size=8)
        whole = xxhash.xxh3_128(shape + vocabulary + repr(special).encode())
        for _, tensor in sorted(self.weights.tensors.items()):
            flat = tensor.reshape(-1)
            sampled.update(flat[:: flat.size // 251 | 1].astype("float32").tobytes())
        whole.update(formats.checksum(self.weights.tensors).encode())
        return f"{sampled.hexdigest()}+{whole.hexdigest()}"

    def save(self, destination: StrPath, to: Format = "laya") -> None:
        """Write a self-contained checkpoint to a new folder."""
        require_choice("the format", to, ("laya", "flax"))
        with atomic_folder(destination) as folder:
            self.write_into(folder, to)
            if (questions := self.folder / filenames.QUESTIONS).is_file():
                shutil.copyfile(questions, folder / questions.name)

    def write_into(self, folder: Path, to: Format = "laya") -> None:
        self.write_description(folder)
        if to == "laya":
            formats.write_laya(folder, self.weights)
        else:
            formats.write_flax(folder, self.weights, self.config)


def read_checkpoint(folder: Path, token: str | bool | None = None) -> Checkpoint:
    """Read a folder of either format. One error reports all that is wrong with it."""
    refuse_an_export(folder)
    is_flax = (folder / filenames.MANIFEST).is_file()
    required = [filenames.SETTINGS] if is_flax else [filenames.SETTINGS, filenames.SAFETENSORS]
    if missing := [name for name in required if not (folder / name).is_file()]:
        if any((folder / name).is_file() for name in filenames.GRAPHS):
            missing.append(f"{filenames.EXPORT}, which an export would have")
        raise CheckpointNotFoundError(
            f"{folder} is not a whole Laya checkpoint: it has no {' and no '.join(missing)}"
        )
    problems: list[str] = []
    description, config = read_description(folder, token, problems)
    weights = None
    with _noting(problems):
        if not is_flax:
            weights = formats.read_laya(folder)
        elif config:
            weights = formats.read_flax(folder, config)
    if config and weights:
        problems += mismatches(weights.tensors, config)
    if problems or not (description and weights):
        raise CheckpointError(folder, problems)
    return Checkpoint(**vars(description), weights=weights)


def is_export(folder: Path) -> bool:
    return (folder / filenames.EXPORT).is_file()


def refuse_an_export(folder: Path) -> None:
    if is_export(folder):
        raise UnsupportedError(
            f"{folder} is an export, which only answers questions; use the checkpoint that it was "
            "made from"
        )


def read_description(
    folder: Path, token: str | bool | None, problems: list[str]
) -> tuple[Description | None, ModelConfig | None]:
    """Faults are added to `problems`. The config comes alone too, to check the weights against."""
    settings: dict[str, Any] = {}
    head: dict[str, Any] = {"head_layers": None}
    budget, config, tokenizer = Budget(), None, None
    files = {filenames.SETTINGS: folder / filenames.SETTINGS}

    def part(name: str, wanted: Sequence[str]) -> Path:
        """A subfolder; if that is absent, its files come from the backbone."""
        found = folder / name
        if not found.is_dir() and isinstance(settings.get("encoder"), str):
            found = _backbone_files(name, settings["encoder"], wanted, token)
        files.update(
            {f"{name}/{file}": found / file for file in wanted if (found / file).is_file()}
        )
        return found

    with _noting(problems):
        settings = _read_object(folder / filenames.SETTINGS)
        head, budget = configs.read_settings(settings, problems)
    with _noting(problems):
        encoder = part(filenames.ENCODER, [filenames.ENCODER_CONFIG]) / filenames.ENCODER_CONFIG
        config = configs.read_encoder(_read_object(encoder), head, problems)
    with _noting(problems):
        tokenizer = Tokenizer.from_folder(part(filenames.TOKENIZER, filenames.TOKENIZER_FILES))
    if not (config and tokenizer):
        return None, config
    if (highest := tokenizer.highest_id()) >= config.vocab_size:
        problems.append(
            f"the tokenizer has ids up to {highest}, but 'vocab_size' is {config.vocab_size}"
        )
    return Description(folder, settings, config, budget, tokenizer, files), config


@contextlib.contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        problems += error.problems
    except (DataError, OSError) as error:
        problems.append(str(error))


def _read_object(file: Path) -> dict[str, Any]:
    value = read_json(file)
    if not isinstance(value, dict):
        raise DataError(f"{file} must hold a JSON object")
    return value


def _backbone_files(
    part: str, backbone: str, names: Sequence[str], token: str | bool | None
) -> Path:
    if Path(backbone).is_dir():
        return Path(backbone)
    if not hub.is_hub_id(backbone):
        raise DataError(f"the folder {part}/ is missing")
    try:
        return hub.download(backbone, names, revision=None, token=token)
    except HubError as error:
        raise HubError(
            f"the folder {part}/ is missing, so the backbone's is needed: {error}"
        ) from None
