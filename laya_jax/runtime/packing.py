"""Choosing a bucket for the rows that are waiting, and packing them into its lines."""

from collections.abc import Sequence
from typing import NamedTuple

from laya_jax.runtime.buckets import Bucket, Ladder


class Size(NamedTuple):
    """All that packing needs to know of a row."""

    tokens: int
    options: int


def pack(sizes: Sequence[Size], bucket: Bucket) -> list[list[int]]:
    """The indices of the rows in each line: in arrival order, each goes where it first fits.

    Rows that fit nowhere are left out. They lead the next step, so none waits for long.
    """
    lines: list[list[int]] = [[] for _ in range(bucket.lines)]
    room = [bucket.length] * bucket.lines
    for index, size in enumerate(sizes):
        needed = bucket.footprint(*size)
        for line, free in enumerate(room):
            if needed <= free:
                lines[line].append(index)
                room[line] -= needed
                break
    return lines


def holds(bucket: Bucket, size: Size) -> bool:
    return bucket.footprint(*size) <= bucket.length


def best_bucket(sizes: Sequence[Size], ladder: Ladder) -> Bucket:
    """The smallest bucket for all the rows; failing that, the largest usual one for the first."""
    full = ladder.batched[-1]
    if not holds(full, sizes[0]):
        return next(bucket for bucket in ladder.buckets if holds(bucket, sizes[0]))
    tokens = sum(size.tokens for size in sizes)
    for bucket in ladder.batched[:-1]:
        if bucket.tokens >= tokens and sum(map(len, pack(sizes, bucket))) == len(sizes):
            return bucket
    return full
