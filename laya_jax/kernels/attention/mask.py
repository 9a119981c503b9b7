"""Which keys each query may see, in a form that needs no L by L mask."""

import dataclasses

import jax
import jax.numpy as jnp

UNBOUNDED = 8191  # The farthest apart that two positions of one row can be.
_SEGMENT_STRIDE = 2 * (UNBOUNDED + 1)
NOWHERE = 0  # A global position that no token sees, since segments count from 1.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionMask:
    """Two tokens see each other if they lie within the window, and not in different options.

    A global position is offset by its segment, so one comparison covers window and segment.
    """

    global_positions: jax.Array  # int32 [B, L]
    options: jax.Array | None  # int32 [B, L], 0 outside options; None if options see each other.
    window: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        segments: jax.Array,
        positions: jax.Array,
        options: jax.Array | None = None,
        window: int | None = None,
    ) -> "AttentionMask":
        # Each padding token gets a segment to itself, so that no softmax is empty.
        length = segments.shape[1]
        own = jnp.where(segments > 0, segments, length + 1 + jnp.arange(length, dtype=jnp.int32))
        window = UNBOUNDED if window is None else min(window, UNBOUNDED)
        return cls(own * _SEGMENT_STRIDE + positions, options, window)

    @property
    def segments(self) -> jax.Array:
        """int32 [B, L], equal for just the tokens of one row."""
        return self.global_positions // _SEGMENT_STRIDE

    def sees(self, keys: "AttentionMask") -> jax.Array:
        """bool [B, queries, keys], where these tokens are the queries."""
        distance = self.global_positions[:, :, None] - keys.global_positions[:, None, :]
        near = jnp.abs(distance) <= self.window
        if self.options is None or keys.options is None:
            return near
        return near & compatible(self.options[:, :, None], keys.options[:, None, :])

    def reaches_past(self, tokens: int) -> jax.Array:
        """Whether any token may see one that lies more than so many places from it."""
        highest_before = jax.lax.cummax(self.global_positions, axis=1)[:, : -tokens - 1]
        lowest_after = jax.lax.cummin(self.global_positions, axis=1, reverse=True)[:, tokens + 1 :]
        return (lowest_after - highest_before <= self.window).any()

    def block_ranges(self, query_block: int, key_block: int) -> jax.Array:
        """For each block of queries, int32 [B, blocks, 4]: two half-open ranges of key blocks.

        Outside the first range no key is visible. Inside the second all are, to every query.
        """

        def extremes(values: jax.Array, block: int, axis: int) -> tuple[jax.Array, jax.Array]:
            blocks = jnp.expand_dims(values.reshape(len(values), -1, block), axis)
            return blocks.min(-1), blocks.max(-1)

        query_low, query_high = extremes(self.global_positions, query_block, 2)
        key_low, key_high = extremes(self.global_positions, key_block, 1)
        some = (key_low <= query_high + self.window) & (key_high >= query_low - self.window)
        every = (key_high <= query_low + self.window) & (key_low >= query_high - self.window)
        if self.options is not None:
            query_option = extremes(self.options, query_block, 2)[1]
            every &= (query_option == 0) | (extremes(self.options, key_block, 1)[1] == 0)

        count = some.shape[-1]
        index = jnp.arange(count, dtype=jnp.int32)
        first = jnp.where(some, index, count).min(-1)
        stop = jnp.where(some, index + 1, 0).max(-1)
        clear = jnp.where(every, index, count).min(-1)
        clear_stop = jnp.where(~every & (index > clear[..., None]), index, count).min(-1)
        return jnp.stack([first, stop, clear, clear_stop], axis=-1)


def compatible(query_option: jax.Array, key_option: jax.Array) -> jax.Array:
    return (query_option == key_option) | (query_option == 0) | (key_option == 0)
