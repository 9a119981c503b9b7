"""The buffers that carry a step's ids to the device."""

import collections
import ctypes
from typing import Any, NamedTuple

import jax
import numpy as np

from laya_jax.prompt.prompts import Ids
from laya_jax.runtime.buckets import Bucket
from laya_jax.runtime.devices import Placement

_KEPT_PER_BUCKET = 4


class Buffer(NamedTuple):
    host: Ids  # Where the ids are written.
    argument: Any  # The same memory, as the step takes it.


class Staging:
    """Lends buffers, each to one step at a time.

    Given a NumPy array, JAX uploads it on another thread and waits, which takes up to a third of a
    short request on a GPU. There the ids are instead written straight into a pinned array.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._free: dict[Bucket, collections.deque[Buffer]] = {}

    def take(self, bucket: Bucket) -> Buffer:
        try:
            return self._free[bucket].pop()
        except (KeyError, IndexError):
            host = np.zeros(bucket.buffer_shape, np.int32)
        if not self._placement.is_single_gpu:
            return Buffer(host, host)
        pinned = jax.device_put(host, self._placement.buffers).block_until_ready()
        memory = (ctypes.c_int32 * host.size).from_address(pinned.unsafe_buffer_pointer())
        return Buffer(np.ctypeslib.as_array(memory).reshape(host.shape), pinned)

    def give_back(self, bucket: Bucket, buffer: Buffer) -> None:
        """Only once the step that read the buffer has finished."""
        self._free.setdefault(bucket, collections.deque(maxlen=_KEPT_PER_BUCKET)).append(buffer)
