"""Rows with no label, cells with several, and the message that lists the bad ones."""

import math

import pytest

from laya_jax import DataError, read_dataset
from tests.support.requests import QUESTIONS

PART = {"part": QUESTIONS["part"]}


def rows(*labels):
    return [{"text": f"text {index}", "label": label} for index, label in enumerate(labels)]


@pytest.mark.parametrize("missing", [-1, "-1", -1.0, None, " ", "#N/A", math.nan, []])
@pytest.mark.parametrize(
    "question", [*QUESTIONS.values(), QUESTIONS["wear"] | {"criteria": ["1", "2", "3+"]}]
)
def test_unlabelled_rows_are_left_out_only_on_request(missing, question):
    with pytest.raises(DataError, match=r"data\[0\]: .*no label.*skip_unlabelled=True"):
        read_dataset(rows(missing, 1), {"q": question})
    dataset = read_dataset(rows(missing, 1), {"q": question}, skip_unlabelled=True)
    assert dataset.examples[0].targets == read_dataset(rows(1), {"q": question}).examples[0].targets
    assert "left out 1 of 2 rows, which have no label" in dataset.notes


@pytest.mark.parametrize("kind", ["choice", "score"])
def test_minus_one_may_be_an_option(kind):
    asked = {"q": {"type": kind, "instructions": "Mood?", "criteria": [-1, 0, 1]}}
    examples = read_dataset(rows(-1, "1"), asked, skip_unlabelled=True).examples
    assert [it.targets for it in examples] == [(0,), (2,)]


def test_with_no_questions_minus_one_is_a_class_with_a_warning():
    assert "-1 counts as a class" in read_dataset(rows(-1, 0, 1)).notes[-1]
    dataset = read_dataset(rows(-1, 0, 1, ""), skip_unlabelled=True)
    assert (len(dataset), dataset.questions["label"]["criteria"]) == (2, [0, 1])
    with pytest.raises(DataError, match="no labelled examples"):
        read_dataset(rows(-1), PART, skip_unlabelled=True)


def test_all_bad_labels_are_listed_by_kind():
    with pytest.raises(DataError) as caught:
        read_dataset(rows("tyre", *["chian"] * 5, "", "bell"), PART)
    first, *kinds = str(caught.value).splitlines()
    assert first == "the data has 7 labels that cannot be used:"
    assert kinds[0].startswith("  - data[1], data[2], data[3] and 2 more: question 'part': 'chian'")
    assert [kind.split(":")[0] for kind in kinds[1:]] == ["  - data[6]", "  - data[7]"]


def test_a_column_of_anything_but_labels_is_not_read_to_its_end():
    given = iter(rows(*(f"word {n}" for n in range(1000))))
    with pytest.raises(DataError, match="is this the right column"):
        read_dataset(given, PART)
    assert len(list(given)) > 900


def test_cells_that_hold_several_labels():
    (note, *_) = read_dataset(rows("chain", "tyre", "chain;tyre", "tyre;chain")).notes
    assert "['chain;tyre', 'tyre;chain']" in note
    assert "one noul question for each" in note
    assert read_dataset(rows("Bells, whistles", "Nuts, bolts", "Other")).notes == ()
    with pytest.raises(DataError, match="one noul question for each"):
        read_dataset(rows(["chain"], ["chain", "tyre"]))


def test_a_record_may_lack_the_labels_field():
    assert len(read_dataset([{"text": "a"}, *rows("tyre")], PART, skip_unlabelled=True)) == 1
    with pytest.raises(DataError, match="label_column="):
        read_dataset([{"text": "a", "kind": "tyre"}], PART, skip_unlabelled=True)


def test_labels_that_an_annotator_turned_down_are_warned_of():
    assert "reject" in read_dataset([rows("tyre")[0] | {"answer": "reject"}], PART).notes[0]
