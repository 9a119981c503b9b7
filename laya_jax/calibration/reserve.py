"""The rows that are kept back for guarantees.

A guarantee assumes that the calibration examples and future ones are independent draws from one
distribution, and that these rows played no part in fitting the probabilities.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from laya_jax.errors import DataError
from laya_jax.logits.column import Indices
from laya_jax.logits.table import Logits

# A temperature needs few examples and a test many, so small data give the test up to four fifths.
_FITS_A_TEMPERATURE, _LEAST_SHARE, _AMPLE_FOR_A_TEST = 40, 0.2, 600


def split_off(logits: Logits, seed: int, *, favours_tests: bool) -> tuple[Logits, Logits]:
    """The rows to fit on, and those to reserve, which are half unless tests are favoured.

    It is by example and not by text: a text that recurs in traffic must weigh as often as it does.
    """
    examples, numbers = np.unique(logits.state_index, return_inverse=True)
    if (count := len(examples)) < 2:
        raise DataError("a guarantee needs two examples or more")
    ranks = np.random.default_rng(seed).permutation(count)[numbers]
    wanted = max(_FITS_A_TEMPERATURE, round(_LEAST_SHARE * count), count - _AMPLE_FOR_A_TEST)
    fitted = (ranks % 2 == 0) & (ranks < 2 * (wanted if favours_tests else count))
    return logits.take(fitted), logits.take(~fitted)


def independent_rows(
    logits: Logits, groups: Mapping[Any, Indices], seed: int
) -> dict[Any, Indices]:
    """In each group, one row of each example, since its rows fail together."""
    rng, found = np.random.default_rng(seed), {}
    for name, rows in groups.items():
        shuffled = rng.permutation(rows)
        found[name] = shuffled[np.unique(logits.state_index[shuffled], return_index=True)[1]]
    return found
