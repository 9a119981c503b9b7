import dataclasses
import functools
import itertools

import jax
import pytest

from laya_jax.kernels import geglu, project, residual
from laya_jax.kernels.matmul import matmul
from laya_jax.kernels.tiles import SHAPES, Tiles, choose_tiles
from laya_jax.kernels.weights import Affine
from tests.support.arrays import assert_close, linear, normal, product
from tests.support.pallas import pallas_running

IN_USE = [
    *((tiles, 1, "float16") for tiles in (*SHAPES, *project.TILES.values())),
    *(
        (tiles, 2, "float16")
        for tiles in (*SHAPES, *geglu.TILES.values())
        if tiles.columns % 64 == 0
    ),
    *((tiles, 1, "float32") for tiles in residual.TILES.values()),
    *((dataclasses.replace(tiles, splits=3), 1, "float32") for tiles in SHAPES[::2]),
]


@pytest.mark.parametrize(("tiles", "halves", "out_dtype"), IN_USE, ids=str)
def test_every_tiling_in_use(tiles, halves, out_dtype):
    """With more tiles than cores, and a last tile and a last step that overhang."""
    columns = 64 * (tiles.columns // halves // 64 + 1)
    x = normal(2 * tiles.rows * tiles.cluster, 7 * 64, dtype="float16")
    weights = linear(columns * halves, 7 * 64, "float16")
    expected = product(x, weights)
    if halves == 2:
        expected = expected[:, :columns] - expected[:, columns:]
    run = functools.partial(
        matmul,
        name="test",
        tiles=tiles,
        cores=tiles.cluster,
        out_dtype=out_dtype,
        halves=halves,
        epilogue=(lambda _: lambda _, first, second: first - second) if halves == 2 else None,
    )
    with pallas_running():
        assert_close(jax.jit(run)(x, weights).sum(0), expected, out_dtype)


def chosen(tokens, columns, depth, **options):
    x, weight = (jax.ShapeDtypeStruct((rows, depth), "float16") for rows in (tokens, columns))
    return choose_tiles(x, Affine(weight), 132, residual.TILES, **options)


def test_the_tiles_fit_any_product():
    shapes = itertools.product((64, 192, 576, 1536, 4160, 8192), (64, 768, 5248), (64, 2624))
    for (tokens, columns, depth), unit in itertools.product(shapes, (16, 64)):
        tiles = chosen(tokens, columns, depth, unit=unit, may_split=True)
        assert tokens % (tiles.rows * tiles.cluster) == tiles.columns % unit == 0
        assert tiles.columns <= columns
        assert (tiles.splits - 1) * tiles.step_bytes < 2 * depth


@pytest.mark.parametrize("tokens", [64, 192, 512, 1024])
@pytest.mark.parametrize(("columns", "depth"), [(1024, 2624), (768, 1152)])
def test_few_tokens_occupy_most_cores_once(tokens, columns, depth):
    tiles = chosen(tokens, columns, depth, may_split=True)
    assert 88 <= tokens // tiles.rows * -(-columns // tiles.columns) * tiles.splits <= 132


def test_many_tokens_take_the_tiles_that_were_tuned_for_them():
    assert chosen(16_384, 1024, 1024) == Tiles(128, 128, ping_pong=2)
    assert chosen(4096, 1024, 1024) == Tiles(128, 128, ping_pong=2, cluster=2)
