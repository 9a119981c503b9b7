"""Texts as vectors, for shortlists."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax._util.lru import LRU
from laya_jax._util.waiting import waiting_for
from laya_jax.errors import ArgumentError, InputTypeError, require_count
from laya_jax.model.batch import Batch
from laya_jax.model.network import DecisionModel
from laya_jax.prompt.prompts import Budget
from laya_jax.prompt.states import parse_states
from laya_jax.prompt.tokenizer import PIECE_CHARS, Tokenizer

EmbedFn = Callable[[Sequence[str]], Any]  # To an array [texts, width].

_LENGTHS = (64, 512, 8192)
_STEP_TOKENS = 1024


@jax_defaults()
@waiting_for("embedding texts, which compiles at first")
def embed(
    model: DecisionModel, tokenizer: Tokenizer, texts: Sequence[str], max_length: int
) -> NDArray[np.float32]:
    Budget(max_len=max_length)
    backend, rows = tokenizer.backend, []
    heads = [state.text[:PIECE_CHARS] for state in parse_states(texts)]
    for encoding in backend.encode_batch(heads, add_special_tokens=False):
        encoding.truncate(max(1, max_length - backend.num_special_tokens_to_add(False)))
        rows.append(backend.post_process(encoding).ids)

    def length_for(index: int) -> int:
        return next(length for length in _LENGTHS if length >= len(rows[index]))

    vectors = np.zeros((len(rows), model.config.width), np.float32)
    for length, group in itertools.groupby(sorted(range(len(rows)), key=length_for), length_for):
        waiting, lines = list(group), max(1, _STEP_TOKENS // length)
        for start in range(0, len(waiting), lines):
            chosen = waiting[start : start + lines]
            tokens, used = np.zeros((2, lines, length), np.int32)
            for line, index in enumerate(chosen):
                tokens[line, : len(rows[index])], used[line, : len(rows[index])] = rows[index], 1
            vectors[chosen] = np.asarray(_mean_state(model, tokens, used))[: len(chosen)]
    return vectors


@jax.jit
def _mean_state(model: DecisionModel, tokens: jax.Array, used: jax.Array) -> jax.Array:
    batch = Batch(tokens, (used.cumsum(1) - 1) * used, used, 0 * used, None, None, None)
    encoded, _ = model.encoder(model.encoder.embed(tokens), batch, model.backend)
    return (encoded * used[..., None]).sum(1) / used.sum(1, keepdims=True).clip(1)


def embed_fn_from_agent(agent: Any, max_length: int = 512, batch_size: int = 32) -> EmbedFn:
    """Make an embedding function for shortlists from an agent's encoder.

    Args:
        agent: An agent or a router.
        max_length: How many of each text's tokens are read.
        batch_size: Has no effect.

    Returns:
        A function from texts to an array [texts, width].

    Raises:
        InputTypeError: If `agent` cannot embed texts.
    """
    if not hasattr(agent, "embed"):
        raise InputTypeError(f"agent must be a loaded model, not {type(agent).__name__}")
    return functools.partial(agent.embed, max_length=max_length)


def cached_embed_fn(embed_fn: EmbedFn, maxsize: int = 4096) -> EmbedFn:
    """Remember the vectors of the most recent texts, so that labels are embedded once.

    Args:
        embed_fn: A function from texts to an array [texts, width].
        maxsize: How many texts to remember.

    Returns:
        A function like `embed_fn`.

    Raises:
        ArgumentError: If `maxsize` is not a positive integer.
    """
    known: LRU[str, NDArray[Any]] = LRU(require_count("maxsize", maxsize))

    def cached(texts: Sequence[str]) -> NDArray[Any]:
        found = {text: vector for text in texts if (vector := known.get(text)) is not None}
        if missing := [text for text in dict.fromkeys(texts) if text not in found]:
            for text, vector in zip(missing, vectors_of(embed_fn, missing), strict=True):
                found[text] = vector.copy()
                known.put(text, found[text])
        return np.array([found[text] for text in texts])

    return cached


def vectors_of(embed_fn: EmbedFn, texts: list[str]) -> NDArray[np.float64]:
    if not callable(embed_fn):
        raise InputTypeError(f"embed_fn must be a function of texts, not {type(embed_fn).__name__}")
    raw = embed_fn(texts)
    vectors = np.asarray(raw.detach().float().cpu() if hasattr(raw, "detach") else raw, float)
    if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.shape[1]:
        raise ArgumentError(
            f"embed_fn must return shape ({len(texts)}, width), not {vectors.shape}"
        )
    return np.nan_to_num(vectors, posinf=0, neginf=0)
