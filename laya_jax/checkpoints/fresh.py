"""Writing a checkpoint for a model that has no files yet."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from laya_jax._util.atomic import atomic_folder, write_json
from laya_jax._util.files import StrPath
from laya_jax.checkpoints import filenames, formats
from laya_jax.model.config import ModelConfig

MODERNBERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]", "pad": "[PAD]"}


def write_checkpoint(
    destination: StrPath,
    config: ModelConfig,
    tensors: Mapping[str, np.ndarray],
    tokenizer_json: Path,
    settings: Mapping[str, Any],
    special_tokens: Mapping[str, str] = MODERNBERT_TOKENS,
) -> None:
    """In Laya's format and float16. `settings` add to those that follow from the config."""
    weights = {name: tensor.astype(np.float16, copy=False) for name, tensor in tensors.items()}
    own = {"head_layers": config.head_layers, "option_layout": config.option_layout}
    pad_id = tokenizers.Tokenizer.from_file(str(tokenizer_json)).token_to_id(special_tokens["pad"])
    named = {f"{role}_token": token for role, token in special_tokens.items()}
    with atomic_folder(destination) as folder:
        write_json(folder / filenames.SETTINGS, {**own, **settings})
        write_json(folder / filenames.ENCODER / filenames.ENCODER_CONFIG, _encoder(config, pad_id))
        write_json(
            folder / filenames.TOKENIZER / "tokenizer_config.json",
            {"tokenizer_class": "PreTrainedTokenizerFast", **named},
        )
        shutil.copyfile(tokenizer_json, folder / filenames.TOKENIZER / "tokenizer.json")
        formats.write_laya(folder, formats.Weights(weights))


def _encoder(config: ModelConfig, pad_id: int | None) -> dict[str, Any]:
    return {
        "model_type": "modernbert",
        **encoder_sizes(config),
        "max_position_embeddings": 8192,
        "pad_token_id": pad_id,
        **{f"{role}_token_id": None for role in ("bos", "eos", "cls", "sep")},
    }


def encoder_sizes(config: ModelConfig) -> dict[str, Any]:
    """The entries of the encoder's config file that follow from `config`."""
    kinds = ("sliding_attention", "full_attention")
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_attention_heads": config.heads,
        "num_hidden_layers": len(config.global_layers),
        "layer_types": [kinds[is_global] for is_global in config.global_layers],
        "local_attention": 2 * config.window,
        "norm_eps": config.norm_epsilon,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": theta}
            for kind, theta in zip(kinds, (config.local_theta, config.global_theta), strict=True)
        },
    }
