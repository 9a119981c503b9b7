"""The whole runtime on a Hopper GPU, which runs every GPU backend. Other tests run there too."""

import dataclasses
import functools
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import laya_jax
from benchmarks.outliers import write_with_outliers
from benchmarks.upstream import differences
from laya_jax._util.cache import LRU
from laya_jax.runtime import executables, program
from laya_jax.runtime.buckets import Bucket, default_ladder
from tests.support.pallas import needs_hopper
from tests.support.requests import NOUL, QUESTIONS, text_of
from tests.support.standins import BYTE_LEVEL, FULL_SIZE, ROOT, noise, write_standin, write_variant

pytestmark = [pytest.mark.gpu, needs_hopper]
LARGE = dataclasses.replace(FULL_SIZE, vocab_size=1280, global_layers=FULL_SIZE.global_layers[:7])
BASE = dataclasses.replace(LARGE, width=768, heads=12, mlp_width=1152, option_layout="parallel")
FLOAT16_ERROR = 5e-3  # Rounding moves these logits by about 1e-3.
each_kernels = pytest.mark.parametrize("kernels", ["pallas", "cudnn"])
TEXTS = [text_of(count) for count in (2, 15, 60, 130, 300)]
# For the tests of a given bucket, which would otherwise borrow one that is ready.
load_exactly = functools.partial(laya_jax.load, deterministic=True)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A function from a config to its stand-in's folder, and the CPU's output for `TEXTS`."""

    @functools.cache
    def made(config):
        folder = tmp_path_factory.mktemp("wide")
        write_standin(folder, config, BYTE_LEVEL)
        agent = laya_jax.load(folder, "cpu")
        return folder, jax.jit(lambda model, batch: model(batch))(
            agent.model, agent.encode(TEXTS, NOUL)
        )

    return made


def picks_filling(agent, tokens):
    """Indices of `TEXTS` whose rows nearly add up to so many tokens."""
    rng, picks = random.Random(tokens), []
    lengths = (agent.encode(TEXTS, NOUL).segments > 0).sum(1)
    while fitting := np.flatnonzero(lengths <= tokens).tolist():
        picks.append(rng.choice(fitting))
        tokens -= lengths[picks[-1]]
    return picks


PALLAS_BUCKETS = default_ladder("gpu", True, 512, None, 1).buckets
CUDNN_BUCKETS = default_ladder("gpu", False, 512, None, 1).batched


@pytest.mark.parametrize(
    ("kernels", "config", "bucket"),
    [("pallas", LARGE, bucket) for bucket in PALLAS_BUCKETS]
    + [("pallas", BASE, bucket) for bucket in PALLAS_BUCKETS[2::4]]
    + [("cudnn", LARGE, bucket) for bucket in CUDNN_BUCKETS]
    + [("cudnn", BASE, bucket) for bucket in CUDNN_BUCKETS[2::4]],
    ids=lambda value: getattr(value, "width", str(value)),
)
def test_each_bucket_agrees_with_float32(wide, kernels, config, bucket, empty_cache):
    folder, expected = wide(config)
    agent = load_exactly(folder, kernels=kernels)
    assert (agent.backend.kernels, agent.backend.dtype) == (kernels, "float16")
    spare = 0 if bucket.lines == 1 else 300 if kernels == "pallas" else bucket.tokens // 4
    picks = picks_filling(agent, bucket.tokens - spare)
    states = [TEXTS[pick] for pick in picks]
    actual = agent.logits(states, NOUL)
    assert agent.stats.padded_tokens == bucket.tokens
    np.testing.assert_allclose(actual.values, np.array(expected.logits)[picks], atol=FLOAT16_ERROR)
    actions = np.array(expected.action_logits)[picks, 0]
    np.testing.assert_allclose(actual.action, actions, atol=FLOAT16_ERROR)
    for _ in range(20):  # A result that moves is a race.
        np.testing.assert_array_equal(agent.logits(states, NOUL).values, actual.values)


@pytest.fixture(scope="module")
def with_outliers(tmp_path_factory):
    """The stand-in's folder, and the CPU's logits for `TEXTS` in float32 and in int8."""
    folder = write_with_outliers(tmp_path_factory.mktemp("outliers"), LARGE, BYTE_LEVEL)
    agents = (laya_jax.load(folder, "cpu", dtype=name) for name in ("float32", "int8"))
    return folder, *(agent.logits(TEXTS, QUESTIONS).values for agent in agents)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(
    ("kernels", "token_budget"),
    [("pallas", 512), ("pallas", 4096), ("pallas", 16_384), ("cudnn", 4096), ("xla", 4096)],
)
def test_a_pretrained_models_outliers_do_no_harm(with_outliers, kernels, token_budget, dtype):
    folder, exact, reference = with_outliers
    agent = load_exactly(folder, kernels=kernels, dtype=dtype, token_budget=token_budget)
    actual = agent.logits(TEXTS * 8, QUESTIONS).values.reshape(8, *exact.shape)
    assert agent.stats.rows == 8 * len(exact)  # None ran again for want of a finite result.
    is_option = np.isfinite(exact)
    actual, exact, reference = (it[..., is_option] for it in (actual, exact, reference))
    if dtype == "float16":
        np.testing.assert_allclose(actual - exact, 0, atol=FLOAT16_ERROR)
    else:
        # Both round the weights alike, and each rounds the activations its own way.
        errors = (actual - exact, actual - reference, reference - exact)
        own, apart, expected = (np.sqrt(np.mean(np.square(it))) for it in errors)
        assert max(own, apart) < 1.5 * expected
    again = agent.logits(TEXTS * 8, QUESTIONS).values.reshape(8, *is_option.shape)
    np.testing.assert_array_equal(again[..., is_option], actual)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", FLOAT16_ERROR), ("bfloat16", 4e-2)])
@each_kernels
def test_the_longest_row(new_agent, kernels, dtype, tolerance):
    actual, expected = (
        new_agent(**options).logits([text_of(9000)], NOUL, max_len=8192)
        for options in ({"kernels": kernels, "dtype": dtype}, {})
    )
    np.testing.assert_allclose(actual.values, expected.values, atol=tolerance)


def test_float32_is_not_tf32(new_agent):
    on_gpu, on_cpu = (new_agent(device).logits([text_of(50)], NOUL) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu.values, on_cpu.values, atol=1e-5)


def test_threads_never_share_a_pinned_buffer(new_agent):
    agent, states = (
        new_agent(dtype="float16", deterministic=True),
        [text_of(count) for count in range(1, 20)],
    )
    agent.warmup([(1, 64)])
    expected = [agent.predict(state, NOUL) for state in states]
    with ThreadPoolExecutor(16) as pool:
        assert (
            list(pool.map(lambda state: agent.predict(state, NOUL), states * 50)) == expected * 50
        )


@pytest.fixture
def small_gpu_agent(checkpoints, monkeypatch, tmp_path):
    def as_a_new_process_has_it(kernels):
        monkeypatch.setattr(executables, "SHARED", LRU(8))
        return laya_jax.load(checkpoints(), kernels=kernels, cache_dir=tmp_path)

    return as_a_new_process_has_it


@pytest.fixture(params=["pallas", "cudnn"])
def one_layer(tmp_path, request):
    """A model on the GPU and on the CPU, and a batch. Small, since XLA tunes each product."""
    folder = write_variant(tmp_path / "model", global_layers=(False,), head_layers=0)
    on_gpu, on_cpu = laya_jax.load(folder, kernels=request.param), laya_jax.load(folder, "cpu")
    return (on_gpu.model, on_cpu.model), on_gpu.encode(["the chain slips"], QUESTIONS)


def test_grad_through_the_kernels(one_layer):
    models, batch = one_layer
    gradient = jax.jit(jax.grad(lambda model: model(batch).logits[:, 0].sum()))
    actual, exact = (
        np.float32(gradient(model).encoder.layers[0].qkv.kernel[...]) for model in models
    )
    assert np.linalg.norm(actual - exact) < 0.02 * np.linalg.norm(exact)


def test_vmap_through_the_kernels(one_layer):
    models, batch = one_layer
    mapped = jax.jit(jax.vmap(lambda model, line: model(line).logits, (None, 0)))
    np.testing.assert_allclose(*(mapped(model, batch) for model in models), atol=FLOAT16_ERROR)


@pytest.mark.parametrize(("kernels", "compiles"), [("auto", 3), ("cudnn", 1)])
def test_steps_compile_during_load_and_return_from_disk(small_gpu_agent, kernels, compiles):
    first = small_gpu_agent(kernels)
    executables.wait_for_all()
    text = text_of(1000)
    expected = first.logits([text], NOUL).values
    assert (first.stats.compiles, first.stats.wait_seconds) == (compiles, 0)
    second = small_gpu_agent(kernels)
    np.testing.assert_array_equal(second.logits([text], NOUL).values, expected)
    assert second.stats.compiles == 0 < second.stats.disk_hits


def test_a_step_that_another_process_lowered_gives_the_same_logits(checkpoints, monkeypatch):
    def logits():
        monkeypatch.setattr(executables, "SHARED", LRU(8))
        agent = load_exactly(checkpoints(), cache_dir=None)
        agent.engine.runner.executables.start(Bucket(1, 64)).result()
        values = agent.logits(TEXTS[:1], NOUL).values
        assert agent.stats.compiles == 1
        return values

    replies, elsewhere = [], program._lowered_elsewhere

    def recording(*request):
        replies.append(elsewhere(*request))
        return replies[-1]

    monkeypatch.setattr(program, "_lowered_elsewhere", recording)
    helped = logits()
    ((_, kernels),) = replies
    assert len(kernels) > 5
    monkeypatch.setattr(program, "_lowered_elsewhere", lambda *_: None)
    np.testing.assert_array_equal(logits(), helped)


def test_agents_load_and_answer_in_many_threads_at_once(checkpoints, empty_cache):
    def answer(kernels):
        return laya_jax.load(checkpoints(), kernels=kernels).logits(TEXTS, NOUL).values

    with ThreadPoolExecutor(9) as pool:
        first, *others = pool.map(answer, ["cudnn", "pallas", "xla"] * 3)
    np.testing.assert_allclose(np.array(others) - first, 0, atol=FLOAT16_ERROR)


def test_a_long_row_whose_stream_would_overflow_float16(tmp_path):
    config = dataclasses.replace(LARGE, global_layers=(True, False), head_layers=0)
    name = "encoder.layers.0.mlp.Wo.weight"
    large = {name: 6e5 * noise(name, (config.width, config.mlp_width))}
    write_standin(tmp_path, config, BYTE_LEVEL, tensors=large)
    actual, expected = (
        load_exactly(tmp_path, device).logits([text_of(3000)], NOUL, max_len=4096).values
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(actual, expected, atol=FLOAT16_ERROR)


def test_the_demo_and_its_embeddings():
    """Its width, 192, is no multiple of most tiles."""
    agents = [laya_jax.load("demo", device) for device in ("cuda", "cpu")]
    texts = ["I lost my card"]
    assert agents[0].backend.is_pallas
    answers = [agent.predict(texts[0], QUESTIONS) for agent in agents]
    assert differences(*answers, tolerance=0.01) == []
    np.testing.assert_allclose(*(agent.embed(texts) for agent in agents), atol=FLOAT16_ERROR)


def test_a_run_resumes_with_remat_to_the_losses_of_an_unbroken_one(small_folder, tmp_path):
    def interrupt(done, *_):
        if done == 4:
            raise KeyboardInterrupt

    rows = [
        {"text": f"{n} the {('brake', 'chain')[n % 2]}", "label": "ab"[n % 2]} for n in range(16)
    ]
    settings = {"epochs": 8, "batch_size": 8, "holdout": 0, "loss": "soft-ce", "head_lr": 1e-2}
    train = functools.partial(laya_jax.train, small_folder, rows, **settings)
    whole = train(out=tmp_path / "whole")
    with (
        pytest.raises(KeyboardInterrupt),
        pytest.warns(laya_jax.TrainingWarning, match="interrupted"),
    ):
        train(out=tmp_path / "broken", progress=interrupt)
    resumed = train(out=tmp_path / "broken", remat=True)
    assert any("resumed after" in note for note in resumed.notes)
    assert np.ptp(whole.losses) > 0.1
    np.testing.assert_allclose(resumed.losses, whole.losses, atol=0.01)


def test_really_running_out_of_memory_halves_the_batch(tmp_path):
    config = dataclasses.replace(LARGE, global_layers=(True,), head_layers=0)
    write_standin(tmp_path, config, BYTE_LEVEL)
    script = f"""
import laya_jax, numpy
agent = laya_jax.load({str(tmp_path)!r}, deterministic=True)  # Or it would borrow a small bucket.
values = agent.logits([{TEXTS[-1]!r}] * 50, {NOUL!r}).values
print(agent.stats.out_of_memory, len(values), numpy.ptp(values, axis=0).max())
"""
    # With the weights, half a step takes 167 MB. XLA can squeeze a full one into 201, and does.
    # JAX's usual limit is 3/4 of the card.
    share = 0.75 * 185e6 / jax.devices()[0].memory_stats()["bytes_limit"]
    cap = {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{share:f}", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=os.environ | cap)
    halvings, rows, spread = map(float, output.split())
    assert (halvings >= 1, rows) == (True, 50)
    assert spread < FLOAT16_ERROR
