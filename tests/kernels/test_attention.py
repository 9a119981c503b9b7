import jax
import jax.numpy as jnp
import numpy as np
import pytest

from laya_jax import Backend
from laya_jax.kernels.attention.mask import AttentionMask
from tests.support.arrays import assert_close, f64, normal


def line(length, *rows):
    """Segments, positions and options. A row is its length, or (opening, option lengths, rest)."""
    ids = []
    for segment, row in enumerate(rows, start=1):
        opening, options, rest = (row, [], 0) if isinstance(row, int) else row
        ids += [(segment, position, 0) for position in range(opening)]
        for option, size in enumerate(options, start=1):
            ids += [(segment, opening + offset, option) for offset in range(size)]
        resume = opening + max(options, default=0)
        ids += [(segment, resume + offset, 0) for offset in range(rest)]
    return np.array(ids + [(0, 0, 0)] * (length - len(ids)), np.int32).T


def allowed(segments, positions, options, window):
    same_row = (segments[:, :, None] == segments[:, None]) & (segments[:, None] > 0)
    near = np.abs(positions[:, :, None] - positions[:, None]) <= (window or np.inf)
    query, key = options[:, :, None], options[:, None]
    return same_row & near & ~((query > 0) & (key > 0) & (query != key))


BATCHES = {
    "one-block": [line(64, 33), line(64)],
    "short": [line(192, 130, 40)],
    "packed": [line(384, 1, 200, 63, 65), line(384, 384)],
    "parallel": [line(384, (70, [40, 3, 49, 49, 20], 90), (5, [2, 9], 30))],
}


@pytest.mark.parametrize("window", [None, 64])
@pytest.mark.parametrize("name", BATCHES)
def test_attention(backend, name, window):
    segments, positions, options = np.stack(BATCHES[name], axis=1)
    qkv = normal(*segments.shape, 3 * 128, dtype=backend.dtype, scale=1.5)
    q, k, v = f64(qkv).reshape(*segments.shape, 3, 2, 64).transpose(2, 0, 3, 1, 4)
    weights = (
        np.exp(q @ k.swapaxes(-1, -2) / 8) * allowed(segments, positions, options, window)[:, None]
    )
    expected = (weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)) @ v

    mask = AttentionMask.of(segments, positions, options if options.any() else None, window)
    actual = backend.ops.attention(qkv, backend.ops.plan_attention(mask), heads=2)
    assert jnp.isfinite(actual).all()
    real = segments > 0
    assert_close(
        f64(actual)[real], expected.swapaxes(1, 2).reshape(actual.shape)[real], backend.dtype
    )


def test_the_window_ends_at_exactly_64(backend):
    segments, positions, _ = line(256, 256)[:, None]
    qkv = jnp.zeros((1, 256, 192), backend.dtype).at[0, 128, 128:].set(1)
    plan = backend.ops.plan_attention(AttentionMask.of(segments, positions, window=64))
    reached = backend.ops.attention(qkv, plan, heads=1)[0, :, 0]
    assert np.flatnonzero(f64(reached)).tolist() == list(range(64, 193))


def test_the_reference_holds_no_square_of_a_long_line():
    segments, positions, _ = line(8192, 8192)[:, None]
    plan = Backend().ops.plan_attention(AttentionMask.of(segments, positions))
    qkv = jax.ShapeDtypeStruct((1, 8192, 192), "float32")
    memory = Backend().ops.attention.lower(qkv, plan, heads=1).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8192 * 8192


@pytest.mark.parametrize("seed", range(10))
def test_block_ranges_hold_every_visible_key_and_call_only_clear_blocks_clear(seed):
    rng = np.random.default_rng(seed)
    rows = [
        (
            int(rng.integers(1, 80)),
            rng.integers(2, 30, rng.integers(0, 6)).tolist(),
            int(rng.integers(100)),
        )
        for _ in range(3)
    ]
    segments, positions, options = line(1024, *rows)[:, None]
    window = [None, 64, 7][seed % 3]
    blocks = allowed(segments, positions, options, window).reshape(16, 64, 16, 64)
    ranges = AttentionMask.of(segments, positions, options, window).block_ranges(64, 64)
    for block, (first, stop, clear, clear_stop) in enumerate(ranges[0].tolist()):
        assert blocks[block, :, first:stop].sum() == blocks[block].sum()
        assert blocks[block, :, clear:clear_stop].all()


def test_blocks_outside_the_window_or_the_segment_are_skipped():
    segments, positions, _ = line(1024, 512, 128)[:, None]
    local = AttentionMask.of(segments, positions, window=64).block_ranges(64, 64)[0].tolist()
    whole = AttentionMask.of(segments, positions).block_ranges(64, 64)[0].tolist()
    assert local[3] == [2, 5, 3, 4]
    assert (whole[3], whole[9], whole[12][:2]) == ([0, 8, 0, 8], [8, 10, 8, 10], [12, 13])
