"""Pretrained ModernBERT-large, whose outliers random weights lack, and decisions to give it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

from laya_jax import Backend, Logits, compare
from laya_jax.checkpoints import formats, hub
from laya_jax.checkpoints.tensors import build_model, inventory
from laya_jax.kernels.norm import layer_norm
from laya_jax.kernels.weights import Affine
from laya_jax.model.batch import Batch
from laya_jax.runtime.program import served
from tests.support.standins import FULL_SIZE

LENGTH, OPTIONS, MASKED_SHARE = 64, 8, 0.25
_LINES = 8


@functools.cache
def folder():
    files = ["model.safetensors", "tokenizer.json"]
    return hub.download("answerdotai/ModernBERT-large", files, revision=None, token=None)


def tensors():
    """By Laya's names, with the masked-word head under its own."""
    stored = formats.read_laya(folder()).tensors
    return {name.replace("model.", "encoder.", 1): value for name, value in stored.items()}


class MaskedWords:
    """At each masked token, a choice among the eight words that float32 finds likeliest.

    Each row is its own share of the texts, joined and cut to 64 tokens.
    """

    def __init__(self, texts, rows):
        tokenizer = tokenizers.Tokenizer.from_file(str(folder() / "tokenizer.json"))
        tokenizer.enable_truncation(LENGTH)
        joined = [" ".join(texts[row::rows]) for row in range(rows)]
        self.tokens = np.array([it.ids for it in tokenizer.encode_batch(joined)], np.int32)
        self.masked = np.random.default_rng(0).random(self.tokens.shape) < MASKED_SHARE
        self.masked[:, [0, -1]] = False
        self.tokens[self.masked] = tokenizer.token_to_id("[MASK]")
        exact = self._logits(Backend())
        self._options = np.argpartition(exact, -OPTIONS)[:, -OPTIONS:].copy()
        self._exact = self._among_options(exact)

    def changes(self, backend):
        return compare(self._exact, self._among_options(self._logits(backend))).changes

    def _among_options(self, logits):
        return Logits.from_logits(np.take_along_axis(logits, self._options, 1))

    def _logits(self, backend):
        weights = tensors()
        blanks = {name: np.zeros(it.shape, np.float16) for name, it in inventory(FULL_SIZE).items()}
        model = served(build_model(FULL_SIZE, blanks | weights, backend))
        parts = np.split(self.tokens, len(self.tokens) // _LINES)
        encoded = np.concatenate([_encoded(model, part) for part in parts])[self.masked]
        hidden = jax.nn.gelu(encoded @ weights["head.dense.weight"].T, approximate=False)
        hidden = np.asarray(layer_norm(hidden, Affine(weights["head.norm.weight"]), 1e-5))
        embeddings = weights["encoder.embeddings.tok_embeddings.weight"]
        return hidden @ embeddings.T + weights["decoder.bias"]


@jax.jit
def _encoded(model, tokens):
    positions, ones = jnp.broadcast_to(jnp.arange(LENGTH), tokens.shape), jnp.ones_like(tokens)
    batch = Batch(tokens, positions, ones, 0 * ones, None, None, None)
    return model.encoder(model.encoder.embed(tokens), batch, model.backend)[0]
