import random

import pytest

from laya_jax.prompt.questions import MAX_OPTIONS
from laya_jax.runtime.buckets import Bucket, Size, Sizes, best_bucket, default_ladder, pack

LADDERS = {
    "cpu": default_ladder("cpu", False, 512, None, 1),
    "gpu-xla": default_ladder("gpu", False, 1024, None, 1),
    "pallas": default_ladder("gpu", True, 512, None, 1),
    "four-devices": default_ladder("gpu", True, 512, 3000, 4),
    "tiny-budget": default_ladder("cpu", False, 512, 1, 1),
}


def as_columns(sizes):
    return Sizes(*zip(*sizes, strict=True))


def first_fit(sizes, bucket):
    lines, room = [[] for _ in range(bucket.lines)], [bucket.length] * bucket.lines
    for index, size in enumerate(sizes):
        for line, free in enumerate(room):
            if bucket.footprint(*size) <= free:
                lines[line].append(index)
                room[line] -= bucket.footprint(*size)
                break
    return lines


@pytest.mark.parametrize("name", LADDERS)
def test_every_step_takes_the_oldest_row_and_overfills_nothing(name):
    ladder, rng = LADDERS[name], random.Random(0)
    assert len(ladder.buckets) <= 16
    for _ in range(300):
        lengths = [
            min(8192, 3 + int(rng.lognormvariate(4, 1.5))) for _ in range(rng.randint(1, 60))
        ]
        sizes = [Size(n, rng.choice([1, min(n - 2, MAX_OPTIONS)])) for n in lengths]
        bucket = best_bucket(as_columns(sizes), ladder)
        lines = pack(as_columns(sizes), bucket)
        assert lines == first_fit(sizes, bucket)
        placed = [index for line in lines for index in line]
        assert bucket in ladder.buckets
        assert 0 in placed
        assert len(placed) == len(set(placed))
        assert (
            bucket.tokens <= ladder.token_budget * ladder.devices or bucket.lines == ladder.devices
        )
        for line in lines:
            assert sum(sizes[index].tokens for index in line) <= bucket.length
            assert sum(sizes[index].option_count for index in line) <= bucket.option_slots
            assert len(line) <= bucket.rows


@pytest.mark.parametrize(
    ("sizes", "bucket"),
    [
        ([(64, 31)], (1, 64)),
        ([(65, 2)], (1, 128)),
        ([(60, 3)] * 3, (1, 192)),
        ([(512, 3)] * 99, (2, 8192)),
    ],
)
def test_the_smallest_bucket_is_chosen(sizes, bucket):
    assert best_bucket(as_columns(sizes), LADDERS["pallas"]) == Bucket(*bucket)


@pytest.mark.parametrize(("rows", "bucket"), [(17, (1, 8192)), (30, (2, 8192)), (5, (1, 3072))])
def test_rows_that_would_leave_much_of_a_large_bucket_empty_take_two_steps(rows, bucket):
    sizes = as_columns([(512, 3)] * rows)
    assert best_bucket(sizes, LADDERS["pallas"], may_split=True) == Bucket(*bucket)
