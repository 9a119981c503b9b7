"""Training on the kernels of a GPU: its shapes here, and its loss curves on a Hopper."""

import csv
import dataclasses
import functools
import json

import jax
import numpy as np
import pytest

import laya_jax
from laya_jax import Backend, TrainConfig
from laya_jax.checkpoints.checkpoint import read_checkpoint
from laya_jax.checkpoints.tensors import inventory
from laya_jax.training import parameters, step
from laya_jax.training.batches import Batches
from laya_jax.training.custom import traced_loss
from tests.support.pallas import CAN_LOWER, needs_hopper
from tests.support.standins import FULL_SIZE, ROOT

DATA = ROOT / "examples/labelled.csv", ROOT / "examples/questions.json"
WINDOW = 20


@pytest.fixture(scope="module")
def batches(checkpoints):
    checkpoint, examples = read_checkpoint(checkpoints()), laya_jax.read_dataset(*DATA).examples
    return Batches(examples, checkpoint.tokenizer, "sequential", checkpoint.budget, TrainConfig())


@pytest.mark.parametrize("budget", [16_384, 2000, 700, 1])
def test_a_long_line_holds_each_row_once_within_the_budget(batches, budget):
    bucket = batches.choose_line(budget)
    assert bucket.lines == 1
    assert bucket.length <= max(budget, batches.length)
    micro = batches.micro_batches(0, bucket)
    items = [item for each in micro for item in each.items[each.items >= 0]]
    assert sorted(map(id, batches.items_of(0))) == sorted(id(batches.items[it]) for it in items)
    assert {each.batch.tokens.shape for each in micro} == {bucket}
    if budget == 16_384:
        assert len(micro) == 1
        assert (micro[0].batch.segments == 0).sum() < 512


@pytest.mark.skipif(not CAN_LOWER, reason="the kernels need JAX 0.11.2")
@pytest.mark.parametrize(("tune", "remat"), [("full", False), ("lora", True)])
def test_the_gradient_lowers_to_pallas_kernels(batches, tune, remat):
    model = dataclasses.replace(FULL_SIZE, global_layers=(True, False))
    backend = Backend("pallas", "bfloat16", platform="gpu", trains=True)
    (micro,) = batches.micro_batches(0, batches.choose_line(8192))
    loss = traced_loss(laya_jax.cross_entropy, batches.logits_shape)

    def gradient(tensors):
        trained, frozen = parameters.partition(tensors, TrainConfig(tune=tune))
        fixed = frozen | parameters.operands(trained, frozen, model, backend)
        objective = step.Objective(model, backend, loss, remat=remat)
        return jax.grad(objective, has_aux=True)(trained, fixed, micro, None, None, None)

    shapes = {name: jax.ShapeDtypeStruct(it.shape, "f2") for name, it in inventory(model).items()}
    text = jax.jit(gradient).trace(shapes).lower(lowering_platforms=("cuda",)).as_text()
    assert "key_gradients" in text


@pytest.fixture(scope="module")
def curves(tmp_path_factory):
    """The demo model learns to send each team's messages to the next team."""
    teams, questions = ["cards", "payments", "account"], json.loads(DATA[1].read_text())
    rows = [
        {"text": row["text"], "label": teams[teams.index(row["team"]) - 2]}
        for row in csv.DictReader(DATA[0].read_text().splitlines())
    ]

    @functools.cache
    def curve(tune, **settings):
        """The mean loss over each 20 of 200 updates."""
        settings |= {"loss": "soft-ce", "dropout": 0, "holdout": 0, "batch_size": 6, "epochs": 11}
        settings |= {"encoder_lr": 1e-4 if tune == "full" else 3e-4, "head_lr": 1e-4}
        settings |= {"out": tmp_path_factory.mktemp("trained") / "out", "tune": tune}
        losses = laya_jax.train("demo", rows, {"team": questions["team"]}, **settings).losses
        return np.reshape(losses[:200], (-1, WINDOW)).mean(1)

    return curve


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("tune", ["full", "lora"])
@pytest.mark.parametrize("kernels", ["pallas", "cudnn"])
def test_the_loss_follows_the_references(curves, kernels, tune):
    fast, exact = curves(tune, kernels=kernels), curves(tune, kernels="xla", dtype="float32")
    print(kernels, tune, fast.round(3), exact.round(3))
    assert exact[-1] < 0.05 * exact[0]
    np.testing.assert_allclose(fast, exact, rtol=0.02, atol=0.05)
