import functools
import random

import pytest

import laya_jax
from tests.support.standins import write_variant


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    sizes = {"width": 64, "mlp_width": 64, "heads": 1, "global_layers": (True,), "head_layers": 1}
    return write_variant(tmp_path_factory.mktemp("base") / "model", **sizes)


@pytest.fixture(scope="session")
def rows():
    """One word in each text gives its label away."""
    rng, parts = random.Random(0), ("brake", "chain", "water")
    return [
        {"text": f"{rng.randrange(10**6):06} the {parts[index % 3]}", "label": "abc"[index % 3]}
        for index in range(120)
    ]


@pytest.fixture
def train(base, rows):
    """The same shapes and rates in every test, so that they share what is compiled."""
    settings = {"epochs": 5, "batch_size": 16, "holdout": 0.2, "encoder_lr": 3e-3, "head_lr": 3e-3}
    return functools.partial(laya_jax.train, base, rows, device="cpu", **settings)
