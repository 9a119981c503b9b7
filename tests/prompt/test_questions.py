import numpy as np
import pytest

from laya_jax import InputTypeError, LayaWarning, QuestionError
from laya_jax.prompt.questions import MAX_OPTIONS, MAX_QUESTION_CHARS, parse_questions


def parse(kind="choice", **fields):
    return parse_questions({"why": {"type": kind, "instructions": "Which?", **fields}})[0]


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("Choice", {}, "did you mean 'choice'"),
        (["noul"], {}, "'type' must be"),
        *[
            ("noul", {"instructions": bad}, "'instructions'")
            for bad in (None, " ", [], {}, (1,), b"a")
        ],
        ("noul", {"instructions": {"a": object()}}, "JSON"),
        ("noul", {"instructions": "cut \ud83d"}, "lone surrogate"),
        ("noul", {"instructions": "x" * MAX_QUESTION_CHARS}, "the limit is"),
        *[("choice", {"criteria": bad}, "'criteria'") for bad in (None, [], {}, "ab", {1, 2}, 3)],
        ("choice", {"criteria": ["a", None]}, "label 1 must be"),
        ("choice", {"criteria": [["a"]]}, "label 0 must be"),
        ("choice", {"criteria": {("a",): "b"}}, "label 0 must be"),
        ("choice", {"criteria": [1, 2, True]}, "label 2, True, equals"),
        ("choice", {"criteria": list(range(MAX_OPTIONS + 1))}, "the limit is 2,048"),
        ("choice", {"criteria": ["a"], "labels": None}, "'labels' is for noul"),
        ("choice", {"critera": ["a"]}, "did you mean 'criteria'"),
        ("score", {"criteria": {"a": "b"}}, "'criteria'"),
        ("score", {"criteria": ["a", None]}, "level 1 is None"),
        ("noul", {"criteria": ["a", "b"]}, "keyed true and false"),
        ("noul", {"criteria": {"yes": "a"}}, "'yes'"),
        *[
            ("noul", {"labels": bad}, "'labels' must")
            for bad in (
                {"true": "a"},
                {"true": "a", "false": "a "},
                {"true": " ", "false": "b"},
                {"true": 1, "false": "b"},
                ["a", "b"],
            )
        ],
        *[
            ("noul", {"option_order": bad}, "'option_order'")
            for bad in (None, [0], [0, 0], [1, 2], [False, True], [0.0, 1.0], "01")
        ],
    ],
    ids=lambda value: ascii(value)[:40].partition(" at ")[0],
)
def test_refusals_name_the_question_and_the_fault(kind, fields, message):
    with pytest.raises(QuestionError, match=f"^question 'why': .*{message}"):
        parse(kind, **fields)


@pytest.mark.parametrize("name", ["", "  ", None, 1.5, ("a",)])
def test_bad_ids(name):
    with pytest.raises(QuestionError, match="an id must be"):
        parse_questions({name: {"type": "noul", "instructions": "Safe?"}})


def test_wrong_containers():
    with pytest.raises(InputTypeError, match="must be a dict"):
        parse_questions([{"type": "noul"}])
    with pytest.raises(QuestionError, match="question 'q': the definition must be a dict"):
        parse_questions({"q": "Is it safe?"})


@pytest.mark.parametrize("kind", ["choice", "score"])
@pytest.mark.parametrize("container", [tuple, np.array])
def test_tuples_and_arrays_read_like_lists(kind, container):
    given = parse(kind, criteria=container(["a", "b"]), option_order=container([1, 0]))
    assert repr(given) == repr(parse(kind, criteria=["a", "b"], option_order=[1, 0]))


def test_numpy_labels_come_back_as_plain_values():
    labels = parse(criteria=[np.int64(3), np.str_("a"), np.float32(0.1), np.False_]).labels
    assert repr(labels) == "(3, 'a', 0.1, False)"


def test_the_most_options_are_accepted():
    assert len(parse(criteria=range(MAX_OPTIONS)).options) == MAX_OPTIONS


@pytest.mark.parametrize("criteria", [[1, "1"], ["true", True], {"0.5": "a", 0.5: "b"}])
def test_labels_that_would_be_one_json_key_are_refused(criteria):
    with pytest.raises(QuestionError, match="same JSON key"):
        parse(criteria=criteria)


def test_ids_that_would_be_one_json_key_get_a_warning():
    with pytest.warns(LayaWarning, match="same key in JSON"):
        parse_questions({name: {"type": "noul", "instructions": "Is it?"} for name in (1, "1")})
