import dataclasses
import io
import json
import math

import jax
import numpy as np
import pytest
from rich.console import Console

import laya_jax
from laya_jax import ArgumentError, Calibration, LayaWarning, QuestionKey, Temperatures
from laya_jax.calibration.rules import rule_for
from laya_jax.inspection.gradients import blank_embedding
from laya_jax.inspection.quadrature import integrate
from laya_jax.inspection.quantity import Quantity
from laya_jax.inspection.words import words_of
from laya_jax.prompt.questions import parse_questions
from tests.support.standins import write_variant

PART = {"type": "choice", "instructions": "?", "criteria": list("abc"), "option_order": [2, 0, 1]}
WEAR = {"type": "score", "instructions": "?", "criteria": ["new", "old"]}
ONE = {"part": PART}
KEY = QuestionKey("part", "choice", ("a", "b", "c"))
BIAS = (0.3, -0.2, 0.1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"width": 32, "mlp_width": 32, "global_layers": (True,), "head_layers": 0}
    return write_variant(tmp_path_factory.mktemp("small"), **sizes)


@pytest.fixture(scope="module")
def agent(folder):
    return laya_jax.load(folder, dtype="float32")


def assert_complete(found):
    assert found.is_converged
    assert abs(found.error) <= 0.01 * max(abs(found.value - found.baseline), 0.1)


def test_the_served_answers_are_what_is_explained(agent):
    safe = {"type": "noul", "instructions": "?", "criteria": {"true": "y", "false": "n"}}
    questions = {"part": PART, "wear": WEAR, "safe": safe}
    explanation = agent.explain("the brake is worn", questions)
    assert explanation.result == agent.predict("the brake is worn", questions)
    part, wear, safe = explanation.result["answers"].values()
    values = [it.value for it in explanation.values()]
    served = [part["probabilities"][part["choice"]], wear["score"], safe["noul"]]
    found = [1 / (1 + math.exp(-values[0])), values[1], 1 / (1 + math.exp(-values[2]))]
    assert found == pytest.approx(served, abs=1e-4)
    for attribution in explanation.values():
        assert [word.text for word in attribution.words] == ["the", "brake", "is", "worn"]
        assert_complete(attribution)


def test_the_baseline_is_the_state_as_padding_tokens(agent):
    found = agent.explain("the brake", {"wear": WEAR})["wear"]
    count = agent.predict("the brake", {"wear": WEAR})["usage"]["state_tokens"]
    padded = agent.predict("[PAD]" * count, {"wear": WEAR})["answers"]["wear"]["score"]
    assert found.baseline == pytest.approx(padded, abs=1e-4)


def test_a_padding_token_of_zeros_is_no_baseline(folder):
    model = laya_jax.load(folder).model
    table = model.encoder.embed.embedding
    table[...] = table[...].at[3].set(0)
    np.testing.assert_array_equal(blank_embedding(model, 3), table[...].mean(0))


@pytest.mark.parametrize(
    "fields",
    [
        {"temperatures": Temperatures((2.5, 1, 1))},
        {"mixtures": {"choice:3-5": 0.2}, "priors": {KEY: (0.5, 1.0, 2.0)}},
        {"questions": {KEY: laya_jax.Scaling((0.5, 1.0, 2.0), BIAS)}},
        {"questions": {KEY: laya_jax.OneVsRest((0.5, 1.0, 2.0), BIAS)}},
        {"questions": {KEY: laya_jax.MatrixScaling(((1, 2, 0), (0, 1, 0), (0.5, 0, 1)), BIAS)}},
    ],
)
def test_the_quantity_follows_every_kind_of_calibration(agent, fields):
    calibration, table = Calibration(**fields), agent.logits(["the brake"], ONE)
    (p,) = calibration.apply(table).probabilities
    (question,), rule = parse_questions(ONE), rule_for(calibration, KEY)
    shown = np.pad(table.values[0, PART["option_order"]], (0, 13), constant_values=-1e4)
    for option, expected in ((1, math.log(p[1] / (1 - p[1]))), (None, p @ [0, 1, 2])):
        value, slope = _value_and_slope(Quantity.of(question, rule, option, 16), shown)
        assert value == pytest.approx(expected, abs=1e-5)
        assert np.isfinite(slope).all()


_value_and_slope = jax.jit(jax.value_and_grad(Quantity.at, 1))


def jump(places):
    height = np.tanh(500 * (np.array(places) - 0.3))
    return height, 500 * (1 - height[:, None] ** 2) * [0.25, 0.75]


def test_steps_go_where_the_function_jumps():
    integral = integrate(jump, 0.001, 512)
    assert integral.is_converged
    assert integral.steps < 80
    np.testing.assert_allclose(integral.shares, [0.5, 1.5], atol=0.002)
    assert integrate(jump, 0.001, 20)[3:] == (19, False)


def test_too_few_steps_are_warned_of(agent):
    with pytest.warns(LayaWarning, match="'part'.*after 15 steps.*max_steps"):
        explanation = agent.explain("the brake", ONE, tolerance=1e-12, max_steps=15)
    assert not explanation["part"].is_converged
    assert "scores are rough" in str(explanation)


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ("", []),
        ("  ", ["  "]),
        ("don't [MASK] stop, ok", ["don't", "[MASK]", "stop", ",", "ok"]),
        ("日本 и мир 😀", ["日", "本", "и", "мир", "😀"]),
        ({"a": 12}, ['{"', "a", '":', "12", "}"]),
    ],
)
def test_words_are_the_states_own(agent, state, words):
    explanation = agent.explain(state, ONE)
    found = explanation["part"]
    assert [word.text for word in found.words] == words
    assert [explanation.text[word.start : word.end] for word in found.words] == words
    assert_complete(found)
    assert json.loads(json.dumps(explanation.to_json()))["explanation"]["text"] == explanation.text


def test_blank_tokens_and_marks_lose_no_score():
    spans = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5)]
    words = words_of("कि\na ", spans, [1, 2, 4, 8, 16])
    assert [(word.text, word.score) for word in words] == [("कि", 3), ("a", 28)]


@pytest.mark.parametrize("repeats", [100, 20_000])
def test_a_truncated_state_is_explained_where_it_was_read(agent, repeats):
    text = f"first {'the ' * repeats}last"
    start, end = (agent.explain(state, ONE, max_len=64) for state in (text, [text]))
    assert start["part"].words[0].text == "first"
    assert "last" not in [word.text for word in start["part"].words]
    assert "last" in [word.text for word in end["part"].words]
    assert end["part"].words[-1].end == len(end.text)
    assert (start["part"].is_truncated, end["part"].is_truncated) == (True, True)
    assert "only this part was read" in str(end)


def test_one_option_and_no_questions(agent):
    lone = agent.explain("the brake", {"q": PART | {"criteria": ["a"], "option_order": [0]}})["q"]
    assert [word.score for word in lone.words] == [0, 0]
    assert dict(agent.explain("the brake", {})) == {}


def test_an_int8_agent_is_explained_in_float32(agent, folder):
    narrow, exact = (
        it.explain("the brake", {"wear": WEAR})["wear"]
        for it in (laya_jax.load(folder, dtype="int8"), agent)
    )
    np.testing.assert_allclose(*([w.score for w in it.words] for it in (narrow, exact)), atol=1e-6)


def test_text_stays_text_and_reads_without_colour(agent):
    explanation = agent.explain("<b>\x1b[2J[red]", ONE)
    assert "<b>" not in explanation._repr_html_()
    assert "&lt;" in explanation._repr_html_()
    assert "\x1b" not in str(explanation) + explanation._repr_html_()

    words = laya_jax.Word("[red]", 0, 5, 2.0), laya_jax.Word("no", 6, 8, -1.0)
    found = dataclasses.replace(explanation["part"], words=words)
    made = laya_jax.Explanation("[red] no", explanation.result, {"part": found})
    assert "\n[red][+2.00] no[-1.00]\nStrongest: [red] +2.00, no -1.00\n" in str(made)
    Console(file=(out := io.StringIO()), color_system="truecolor", no_color=False).print(made)
    assert "48;2;96;165;250m[red]" in out.getvalue()


@pytest.mark.parametrize("bad", [{"tolerance": 0}, {"max_steps": 14}])
def test_bad_settings_are_named(agent, bad):
    with pytest.raises(ArgumentError, match=next(iter(bad))):
        agent.explain("a", ONE, **bad)
