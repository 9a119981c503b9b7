import threading

import jax
import numpy as np
import pytest

from laya_jax.runtime import transfers
from laya_jax.runtime.buckets import Bucket
from laya_jax.runtime.devices import choose_placement

BUCKET = Bucket(1, 64)


@pytest.fixture
def sealed():
    """The sealed outputs of two steps in a row that gave the same logits, with their stamps."""
    pinned = transfers.PinnedTransfers(choose_placement(None, None))
    step = jax.jit(
        pinned.wrap(lambda _, ids: ids[:, :8] / 3, BUCKET), out_shardings=pinned.sharding
    )
    outputs = []
    for _ in range(2):
        parcel = pinned.take(BUCKET)
        parcel.ids[:] = np.arange(parcel.ids.size)
        output, stamp = step((), parcel.argument), int(parcel.stamp[0])
        np.testing.assert_allclose(pinned.read(parcel, output), [np.arange(8) / 3], rtol=1e-6)
        outputs.append((np.array(output), stamp))
    return outputs


def test_only_this_steps_whole_output_is_accepted(sealed):
    (earlier, _), (output, stamp) = sealed
    np.testing.assert_array_equal(transfers.watch(output, stamp, 1), output)
    torn = output.copy()
    torn[3] = 0
    for memory in (earlier, torn, 0 * output, output[[1, 0, *range(2, 9)]]):
        assert transfers.watch(memory, stamp, 0.001) is None


def test_an_output_is_seen_when_it_arrives(sealed):
    (memory, _), (output, stamp) = sealed
    threading.Timer(0.02, np.copyto, (memory, output)).start()
    np.testing.assert_array_equal(transfers.watch(memory, stamp, 30), output)
