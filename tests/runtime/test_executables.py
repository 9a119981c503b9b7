import functools
import itertools

import chex
import jax
import jaxlib
import numpy as np
import pytest

import laya_jax
from laya_jax._util.cache import LRU
from laya_jax.runtime import executables, program
from tests.support.requests import NOUL, choice, text_of
from tests.support.standins import edit_json

SHORT, MIDDLE, LONG = text_of(2), text_of(70), text_of(130)


@pytest.fixture
def load(small_folder, empty_cache):
    """Each row of these agents runs in its own bucket, so that the compiles can be counted."""
    return functools.partial(laya_jax.load, small_folder, dtype="float32", deterministic=True)


@pytest.fixture
def restart(load, monkeypatch, tmp_path):
    """An agent as a new process would have it, after its first answer."""

    def agent(**options):
        monkeypatch.setattr(executables, "SHARED", LRU(8))
        loaded = load(**{"cache_dir": tmp_path / "steps"} | options)
        return loaded, loaded.logits([SHORT], NOUL).values

    return agent


def test_agents_of_one_architecture_share_executables_but_not_weights(load):
    first, second = load(), load()
    second.model.scorer.out.bias[...] += 1
    np.testing.assert_allclose(
        first.logits([SHORT], NOUL)[0] + 1, second.logits([SHORT], NOUL)[0], atol=1e-5
    )
    assert (first.stats.compiles, second.stats.compiles, second.stats.hits) == (1, 0, 1)


def test_a_new_process_loads_from_disk_without_tracing(restart, monkeypatch):
    first, expected = restart()
    monkeypatch.delattr(laya_jax.DecisionModel, "__call__")
    second, actual = restart()
    np.testing.assert_array_equal(actual, expected)
    assert (first.stats.compiles, second.stats.compiles, second.stats.disk_hits) == (1, 0, 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-99],
        lambda data: data[:999] + b"\xff" * 9 + data[1008:],
    ],
    ids=["emptied", "truncated", "overwritten"],
)
def test_a_damaged_cache_costs_one_compile(restart, tmp_path, damage):
    _, expected = restart()
    (file,) = (tmp_path / "steps").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    agent, actual = restart()
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert (agent.stats.compiles, agent.stats.disk_errors) == (1, 1)
    assert restart()[0].stats.disk_hits == 1


def test_another_model_or_precision_misses_the_disk(restart, small_folder):
    agent, _ = restart()
    assert restart(dtype="bfloat16")[0].stats.disk_hits == 0
    edit_json(small_folder / "encoder/config.json", norm_eps=0.5)
    assert restart()[0].stats.disk_hits == 0

    edited = agent.model
    edited.scorer.norm.epsilon = 0.5
    agent.model = edited
    agent.predict(SHORT, NOUL)
    assert (agent.stats.compiles, agent.stats.disk_hits) == (2, 0)


@pytest.fixture(params=["in a file", 0o770, 0o707, 0o1777])
def unusable(request, tmp_path):
    """A folder that cannot be made, or one that others can write to."""
    if request.param == "in a file":
        (tmp_path / "file").touch()
        return tmp_path / "file/steps"
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(request.param)
    return tmp_path / "open"


def test_steps_are_kept_by_default_in_the_users_cache(restart, monkeypatch, tmp_path):
    monkeypatch.delenv("LAYA_JAX_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    restart(cache_dir="auto")
    assert restart(cache_dir="auto")[0].stats.compiles == 0
    assert len(list((tmp_path / "laya-jax").iterdir())) == 1
    assert restart(cache_dir=None)[0].stats.compiles == 1


def test_an_unusable_folder_costs_only_the_compile(load, restart, unusable, monkeypatch):
    monkeypatch.setenv("LAYA_JAX_CACHE", str(unusable))
    for asked_for in (unusable, "auto"):
        with pytest.warns(laya_jax.LayaWarning, match="not kept in"):
            agent, _ = restart(cache_dir=asked_for)
        assert agent.stats.compiles == 1
    monkeypatch.delenv("LAYA_JAX_CACHE")
    monkeypatch.setattr(executables, "own_folder", lambda *_: unusable)
    assert load().predict(SHORT, NOUL)["answers"]  # Nobody asked for this one, so no warning.
    assert not list(unusable.glob("*"))


def test_the_disk_cache_is_bounded_and_leaves_other_files(restart, tmp_path, monkeypatch):
    agent, _ = restart()
    (first,) = (tmp_path / "steps").iterdir()
    monkeypatch.setattr(executables, "MAX_DISK_BYTES", 1.5 * first.stat().st_size)
    (tmp_path / "steps/notes.txt").touch()
    agent.predict(MIDDLE, NOUL)
    assert sorted(file.name[:5] for file in (tmp_path / "steps").iterdir()) == ["1x128", "notes"]


def test_a_step_that_another_agent_built_is_saved_too(load, restart, tmp_path):
    restart(cache_dir=None)
    load(cache_dir=tmp_path / "steps").predict(SHORT, NOUL)
    agent, _ = restart()
    assert (agent.stats.disk_hits, agent.stats.compiles) == (1, 0)
    load(cache_dir=tmp_path / "other").predict(SHORT, NOUL)  # This one came from disk.
    assert restart(cache_dir=tmp_path / "other")[0].stats.compiles == 1


def test_another_jaxlib_or_precision_setting_misses_the_disk(restart, monkeypatch):
    restart()
    with jax.default_matmul_precision("highest"):
        assert restart()[0].stats.disk_hits == 0
    monkeypatch.setattr(jaxlib, "__version__", "0.0.1")
    assert restart()[0].stats.disk_hits == 0


@pytest.mark.parametrize("name", ["top.py", "kernels/deep/er.py"])
def test_the_key_covers_every_source_file(tmp_path, name):
    (tmp_path / "kernels/deep").mkdir(parents=True)
    digests = set()
    for text in ("a = 1", "a = 2"):
        (tmp_path / name).write_text(text)
        digests.add(program.source_digest.__wrapped__(tmp_path))
    assert len(digests) == 2


def test_a_step_that_others_could_have_written_is_not_run(restart, tmp_path):
    restart()
    (file,) = (tmp_path / "steps").iterdir()
    file.chmod(0o666)
    assert restart()[0].stats.disk_hits == 0
    assert restart()[0].stats.disk_hits == 1


def test_a_bucket_is_traced_once_for_all_agents_and_questions(load, monkeypatch):
    chex.clear_trace_counter()
    step = chex.assert_max_traces(program.Program.step, n=1)
    monkeypatch.setattr(program.Program, "step", step)
    for agent, questions in itertools.product([load(), load()], [NOUL, choice(2), choice(5)]):
        assert agent.predict(SHORT, questions)["answers"]
    with pytest.raises(AssertionError, match="traced > 1 times"):
        agent.predict(LONG, NOUL)
