"""Stand-in checkpoints: Laya's format filled with seeded noise, for tests and timings."""

import math
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from laya_jax._util.atomic import atomic_folder, write_json
from laya_jax._util.files import StrPath
from laya_jax.checkpoints import filenames, formats
from laya_jax.checkpoints.tensors import inventory
from laya_jax.model.config import ModelConfig

MODERNBERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]", "pad": "[PAD]"}


def write_standin(
    destination: StrPath,
    config: ModelConfig,
    tokenizer_json: Path,
    *,
    special_tokens: Mapping[str, str] = MODERNBERT_TOKENS,
    settings: Mapping[str, Any] | None = None,
    tensors: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Write a stand-in. `settings` and `tensors` take the place of the generated ones."""
    given = tensors or {}
    weights = {
        name: (given[name] if name in given else _noise(name, slot.shape)).astype(np.float16)
        for name, slot in inventory(config).items()
    }
    pad_id = tokenizers.Tokenizer.from_file(str(tokenizer_json)).token_to_id(special_tokens["pad"])
    named = {f"{role}_token": token for role, token in special_tokens.items()}
    with atomic_folder(destination) as folder:
        write_json(folder / filenames.SETTINGS, {**_settings(config), **(settings or {})})
        write_json(folder / filenames.ENCODER / filenames.ENCODER_CONFIG, _encoder(config, pad_id))
        write_json(
            folder / filenames.TOKENIZER / "tokenizer_config.json",
            {"tokenizer_class": "PreTrainedTokenizerFast", **named},
        )
        shutil.copyfile(tokenizer_json, folder / filenames.TOKENIZER / "tokenizer.json")
        formats.write_laya(folder, formats.Weights(weights))


def _noise(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """No scale is 1 and no bias 0, so that ignoring one shows in the logits."""
    # Uniform draws follow the bit stream directly, which NumPy keeps the same across versions.
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    unit = (rng.random(shape, np.float32) - 0.5) * math.sqrt(12)
    if len(shape) == 2:
        return unit / math.sqrt(shape[1])
    return 0.1 * unit + (not name.endswith("bias"))


def _settings(config: ModelConfig) -> dict[str, Any]:
    return {
        "encoder": "stand-in",
        "head_layers": config.head_layers,
        "max_len": 512,
        "head_max_len": 192,
        "act_costs": {f"action {index}": 0.5 for index in range(1, config.actions)},
        "amp_dtype": "bf16",
        "option_layout": config.option_layout,
        "temperature": [1.6, 1.25, 2.0],
        "temperature_by_options": {"choice:2": 1.9, "choice:3-5": 1.75, "choice:11+": 0.5},
    }


def _encoder(config: ModelConfig, pad_id: int | None) -> dict[str, Any]:
    kinds = ("sliding_attention", "full_attention")
    return {
        "model_type": "modernbert",
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_attention_heads": config.heads,
        "num_hidden_layers": len(config.global_layers),
        "layer_types": [kinds[is_global] for is_global in config.global_layers],
        "local_attention": 2 * config.window,
        "max_position_embeddings": 8192,
        "norm_eps": config.norm_epsilon,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": theta}
            for kind, theta in zip(kinds, (config.local_theta, config.global_theta), strict=True)
        },
        "pad_token_id": pad_id,
        **{f"{role}_token_id": None for role in ("bos", "eos", "cls", "sep")},
    }
