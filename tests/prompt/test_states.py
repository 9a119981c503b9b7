import datetime
import decimal
import warnings

import numpy as np
import pandas as pd
import pytest

from laya_jax import InputTypeError, LayaWarning, StateError
from laya_jax.prompt.states import MAX_STATE_CHARS, parse_state, parse_states
from tests.support.requests import NOUL


def test_numpy_values_dates_and_decimals_are_read():
    state = {
        "n": np.int64(3),
        "x": np.float32(0.1),
        "ok": np.True_,
        "grid": np.eye(2, dtype=int),
        datetime.date(2024, 2, 1): datetime.datetime(2024, 2, 1, 9, 30),
        "sums": (decimal.Decimal("19.90"), decimal.Decimal(7)),
    }
    assert parse_state(state).text == (
        '{"n": 3, "x": 0.1, "ok": true, "grid": [[1, 0], [0, 1]], '
        '"2024-02-01": "2024-02-01T09:30:00", "sums": [19.9, 7]}'
    )


def containing_itself():
    state = [np.int8(1)]
    state.append(state)
    return state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "is None"),
        (b"bytes", "JSON"),
        ({"a": {1, 2}}, "JSON"),
        (containing_itself(), "contains itself"),
        (["ok", "cut \ud83d"], "lone surrogate, U\\+D83D"),
    ],
    ids=["none", "bytes", "set", "cycle", "surrogate"],
)
def test_a_bad_state_is_named_by_its_index(state, message):
    with pytest.raises(StateError, match=rf"^states\[2\] .*{message}"):
        list(parse_states(["a", "b", state]))


def test_the_size_limit_from_both_sides():
    assert len(parse_state("x" * MAX_STATE_CHARS).text) == MAX_STATE_CHARS
    with pytest.raises(StateError, match="the limit is 16,000,000"):
        parse_state("x" * (MAX_STATE_CHARS + 1))


class Frame(list):
    columns = ("text",)


@pytest.mark.parametrize("states", ["text", b"text", {"a": 1}, {"a"}, None, 3, Frame(["text"])])
def test_what_only_looks_like_a_batch_is_refused(states):
    with pytest.raises(InputTypeError, match=r"call predict|text_column="):
        parse_states(states)


@pytest.mark.parametrize("missing", [float("nan"), np.float32("nan"), pd.NaT])
def test_an_empty_cell_is_answered_with_one_warning(agent, missing):
    with pytest.warns(LayaWarning, match=r"states\[1\] is Na[NT].*empty cell") as caught:
        results = agent.predict_batch(["NaN", missing, missing], NOUL)
    assert (len(results), len(caught)) == (3, 1)


@pytest.mark.parametrize(
    "wrap", [tuple, np.array, lambda turns: {"messages": turns}, lambda turns: {"a": {"b": turns}}]
)
def test_a_conversation_that_loses_its_newest_turn_gets_a_warning(agent, wrap):
    turns = [{"role": "user", "content": "the chain"}] * 8
    with pytest.warns(LayaWarning, match="newest turns"):
        agent.predict(wrap(turns), NOUL, max_len=64)
    with warnings.catch_warnings(action="error"):
        agent.predict_batch([turns, {"parts": ["the chain"] * 40}], NOUL, max_len=64)
        agent.predict_batch([np.arange(90.0), {"history": [], "a": "b " * 90}], NOUL, max_len=64)
        agent.predict(wrap(turns[:1]), NOUL)
