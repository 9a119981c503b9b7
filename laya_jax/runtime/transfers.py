"""Getting a step's ids to the device and its logits back.

On a GPU, JAX hands both the upload and the news that a step is done from thread to thread, and
waking those threads takes about as long as a short request's arithmetic. `PinnedTransfers` avoids
both waits.
"""

import collections
import ctypes
import functools
import itertools
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier as barrier
from numpy.typing import NDArray

from laya_jax._util.jax_defaults import jax_defaults
from laya_jax._util.turns import DEVICE_TURNS
from laya_jax.errors import warn
from laya_jax.kernels.backend import is_hopper
from laya_jax.prompt.prompts import Ids
from laya_jax.runtime.buckets import Bucket
from laya_jax.runtime.devices import Placement

Step = Callable[[Any, jax.Array], jax.Array]  # From weights and ids to logits.

_KEPT_PER_BUCKET = 12  # More than one call ever has in flight.
_MAX_POLLED_TOKENS = 2048  # Larger steps take so long that a wake-up is nothing beside them.
_POLL_SECONDS, _CHECK_SECONDS = 0.005, 1.0
_PINNED_JAX_VERSIONS = ("0.11.2",)


class StagedInput(NamedTuple):
    """The input of one step."""

    bucket: Bucket
    ids: Ids  # To be filled.
    argument: Any  # The same memory, as the step takes it.
    nonce: Any = None  # A view of one integer of that memory, if it is pinned.


class Transfers:
    """NumPy arrays in, NumPy arrays out."""

    def __init__(self, placement: Placement) -> None:
        self.sharding = placement.lines

    def input_type(self, bucket: Bucket) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(bucket.buffer_shape, jnp.int32, sharding=self.sharding)

    def wrap(self, step: Step, bucket: Bucket) -> Step:
        """The step with the device's side of the transfers."""
        return step

    def take(self, bucket: Bucket) -> StagedInput:
        ids = np.empty(bucket.buffer_shape, np.int32)
        return StagedInput(bucket, ids, ids)

    def read(self, staged: StagedInput, output: jax.Array) -> NDArray[np.float32]:
        """Wait for a step's logits. The input must not be used again."""
        return np.asarray(output)


class PinnedTransfers(Transfers):
    """Ids are written straight into pinned memory, and small outputs are polled for there.

    Each input ends with a nonce that no other has had, and such an output with a checksum of the
    nonce and the logits. A checksum that holds shows that this step's logits have all arrived.
    """

    _nonces = itertools.count(int.from_bytes(os.urandom(3)))

    def __init__(self, placement: Placement) -> None:
        self.sharding = placement.weights.with_memory_kind("pinned_host")
        self._free: dict[Bucket, collections.deque[StagedInput]] = {}

    def input_type(self, bucket: Bucket) -> jax.ShapeDtypeStruct:
        lines, width = bucket.buffer_shape
        return jax.ShapeDtypeStruct((lines, width + 1), jnp.int32, sharding=self.sharding)

    def wrap(self, step: Step, bucket: Bucket) -> Step:
        def checksummed(weights: Any, pinned: jax.Array) -> jax.Array:
            with_nonce = jax.device_put(pinned, jax.memory.Space.Device)
            bits = step(weights, with_nonce[:, :-1]).view(jnp.uint32).ravel()
            words = jnp.append(bits, with_nonce[0, -1].astype(jnp.uint32))
            if bucket.tokens > _MAX_POLLED_TOKENS:
                return words
            # Without the barriers, XLA fuses the sum and all that feeds it into a single thread.
            words = barrier(words)
            return words.at[-1].set(
                barrier((words * _checksum_weights(len(words))).sum(dtype=jnp.uint32))
            )

        return checksummed

    def take(self, bucket: Bucket) -> StagedInput:
        try:
            staged = self._free[bucket].pop()
        except (KeyError, IndexError):
            zeros = np.zeros(self.input_type(bucket).shape, np.int32)
            pinned = jax.device_put(zeros, self.sharding).block_until_ready()
            memory = _memory_of(pinned).view(np.int32).reshape(zeros.shape)
            staged = StagedInput(bucket, memory[:, :-1], pinned, memory[0, -1:])
        staged.nonce[0] = 1 + next(self._nonces) % (2**31 - 1)  # Never 0, which zeros would match.
        return staged

    def read(self, staged: StagedInput, output: jax.Array) -> NDArray[np.float32]:
        bits = None
        if staged.bucket.tokens <= _MAX_POLLED_TOKENS:
            bits = poll(_memory_of(output), int(staged.nonce[0]), _POLL_SECONDS)
        if bits is None:
            bits = np.asarray(output)
        free = self._free.setdefault(staged.bucket, collections.deque(maxlen=_KEPT_PER_BUCKET))
        free.append(staged)
        return bits[:-1].view(np.float32).reshape(staged.bucket.lines, -1)


def transfers_for(placement: Placement) -> Transfers:
    return (PinnedTransfers if placement.pinned_io else Transfers)(placement)


def can_pin(placement: Placement) -> bool:
    """JAX does not promise what `PinnedTransfers` needs, so it serves only where it has run."""
    device, *others = placement.devices
    is_tried = is_hopper(device) and jax.__version__ in _PINNED_JAX_VERSIONS
    with DEVICE_TURNS:
        return is_tried and not others and pinning_works(placement)


@functools.cache
@jax_defaults()
def pinning_works(placement: Placement) -> bool:
    """Whether a step sees what is written into a reused input, and polling sees its output."""
    bucket = Bucket(1, 64)
    try:
        transfers = PinnedTransfers(placement)
        echo = transfers.wrap(lambda _, ids: ids[:, :8].astype(jnp.float32), bucket)
        step = jax.jit(echo, out_shardings=transfers.sharding)
        for value in (1, 2):
            staged = transfers.take(bucket)
            staged.ids[:] = value
            output = step((), staged.argument)
            polled = poll(_memory_of(output), int(staged.nonce[0]), _CHECK_SECONDS)
            if polled is None or not (transfers.read(staged, output) == value).all():
                raise ValueError("the step's output did not match its input")
    except Exception as error:
        warn(f"pinned memory failed its check, so JAX's own transfers are used ({error})")
        return False
    return True


def poll(memory: NDArray[np.uint32], nonce: int, seconds: float) -> NDArray[np.uint32] | None:
    """A copy of `memory` from when its checksum first holds, or None if it does not in time."""
    bits, weights = np.empty_like(memory), _checksum_weights(len(memory))
    target, source = bits.ctypes.data, memory.ctypes.data
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        ctypes.memmove(target, source, bits.nbytes)  # Releases the GIL, so other threads run.
        checksum, bits[-1] = bits[-1], nonce
        if bits @ weights == checksum:
            bits[-1] = checksum
            return bits
    return None


@functools.cache
def _checksum_weights(count: int) -> NDArray[np.uint32]:
    """Odd, so that a change in any one word changes the checksum."""
    return np.arange(1, 2 * count, 2, dtype=np.uint32) * np.uint32(2_654_435_761)


def _memory_of(pinned: jax.Array) -> NDArray[np.uint32]:
    """A view that is valid for as long as the array is kept."""
    words = (ctypes.c_uint32 * pinned.size).from_address(pinned.unsafe_buffer_pointer())
    return np.ctypeslib.as_array(words)
