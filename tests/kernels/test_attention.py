import jax
import jax.numpy as jnp
import numpy as np
import pytest

from laya_jax import Backend
from laya_jax.kernels.attention import xla
from laya_jax.kernels.attention.mask import AttentionMask
from tests.support.arrays import TOLERANCE, assert_close, f64, normal
from tests.support.backends import running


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


# Long enough for every backend's band: options that fit its spare room, and options that do not.
LONG_BATCHES = {
    "uneven": [line(720, 500, 150)],
    "long": [line(768, 700, 60), line(768, 1, 767)],
    "few-options": [line(2048, (70, [49] * 5, 900), (9, [3, 4], 700))],
    "many-options": [line(2048, (70, [20] * 40, 900))],
}


def assert_attends(backend, lines, window):
    segments, positions, options = np.stack(lines, axis=1)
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


@pytest.mark.parametrize("window", [None, 64])
@pytest.mark.parametrize("name", BATCHES)
def test_attention(attending, name, window):
    assert_attends(attending, BATCHES[name], window)


@pytest.mark.parametrize("kernels", ["xla-float32", "cudnn-float16"])
@pytest.mark.parametrize(
    ("name", "window"),
    [*((name, 64) for name in LONG_BATCHES), ("uneven", 7), ("long", 100), ("few-options", None)],
)
def test_long_lines(kernels, name, window):
    with running(kernels) as backend:
        assert_attends(backend, LONG_BATCHES[name], window)


@pytest.mark.parametrize(("name", "expected"), [("few-options", False), ("many-options", True)])
def test_only_options_past_the_bands_room_take_the_whole_line(name, expected):
    mask = AttentionMask.of(*np.stack(LONG_BATCHES[name], axis=1), window=64)
    assert mask.reaches_past(64 + 256) == expected


def test_a_local_layers_work_grows_linearly():
    def flops(length):
        segments, positions, _ = line(length, length)[:, None]
        mask = AttentionMask.of(segments, positions, window=64)
        qkv = jax.ShapeDtypeStruct((1, length, 192), "float32")
        attention = Backend(
            platform="gpu"
        ).ops.attention  # Where no loop hides work from the count.
        return (
            attention.trace(qkv, mask, heads=1)
            .lower(lowering_platforms=("cpu",))
            .cost_analysis()["flops"]
        )

    assert flops(512) == pytest.approx(2 * flops(256), rel=0.02)


def test_heads_taken_a_few_at_a_time_give_the_same(monkeypatch):
    monkeypatch.setattr(xla, "_CPU_SCORES", 1)
    assert_attends(Backend(cores=1, platform="cpu"), BATCHES["packed"], 64)  # Not traced before.


def test_gradients_and_vmap_through_the_band(attending):
    segments, positions, options = np.stack([line(256, 200, 30)], axis=1)
    qkv, visible = (
        normal(1, 256, 192, dtype=attending.dtype),
        allowed(segments, positions, options, 64),
    )
    plan = attending.ops.plan_attention(AttentionMask.of(segments, positions, window=64))

    def ours(qkv):
        return attending.ops.attention(qkv, plan, heads=1)[:, :230].astype("float32")

    def plain(qkv):
        q, k, v = jnp.split(qkv.astype("float32"), 3, axis=-1)
        return (jax.nn.softmax(jnp.where(visible, q @ k.mT / 8, -1e9)) @ v)[:, :230]

    def transformed(attend):
        gradient = jax.jit(jax.grad(lambda qkv: attend(qkv)[..., ::3].sum()))(qkv)
        return f64(gradient), f64(jax.jit(jax.vmap(attend))(jnp.stack([qkv, -qkv])))

    with jax.default_matmul_precision("highest"):
        expected = transformed(plain)
    for actual, exact in zip(transformed(ours), expected, strict=True):
        assert np.linalg.norm(actual - exact) < TOLERANCE[attending.dtype] * np.linalg.norm(exact)


def test_the_window_ends_at_exactly_64(attending):
    backend = attending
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
