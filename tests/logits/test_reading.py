"""Other models' outputs, in the files that people keep them in."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from laya_jax import DataError, LayaWarning, Logits, read_logits
from laya_jax.logits.reading import kind_of_file

pytestmark = pytest.mark.usefixtures("in_tmp_path")

NAMES = ("rim", "hub", "spoke")
SHARES = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6], [0.25, 0.5, 0.25]])
GOLD = [0, 1, 2]


def assert_read(table, options=NAMES):
    np.testing.assert_allclose(softmax(table.values, 1), SHARES, atol=1e-6)
    assert (table.labels.tolist(), table.options[0]) == (GOLD, options)


def lines(*records):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "a.jsonl"


@pytest.mark.parametrize(
    "arrays",
    [
        {"probs": SHARES, "labels": GOLD},
        {"logits": np.log(SHARES) + 3, "y": GOLD},
        {"predictions": np.log(SHARES), "label_ids": np.array(GOLD, float)},
        {"scores": SHARES.astype(np.float32), "y_true": np.eye(3)},
    ],
)
def test_an_archive_of_arrays(arrays):
    np.savez_compressed("a.npz", **arrays)
    assert_read(read_logits("a.npz"), ("0", "1", "2"))
    np.savez("a.npz", classes=NAMES, **arrays)
    assert_read(read_logits("a.npz"))


def test_an_array_with_its_labels_in_another_file():
    np.save("a.npy", SHARES)
    np.save("gold.npy", GOLD)
    Path("gold.txt").write_text("Rim\nhub\nspoke\n")
    Path("gold.csv").write_text("id,label\n7,0\n8,1\n9,2\n")
    for labels in ("gold.npy", "gold.txt", "gold.csv", NAMES):
        assert_read(read_logits("a.npy", labels, options=NAMES))
    with pytest.raises(DataError, match=r"a\.npy, row 0: .*'Rim' is no index.*options="):
        read_logits("a.npy", "gold.txt")
    with pytest.raises(DataError, match="one label for each of the 3 rows"):
        read_logits("a.npy", [0, 1])


@pytest.mark.parametrize("pattern", ["p_{}", "Prob {}", "{}_score", "{}", "logit_{}"])
@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.xlsx"])
def test_a_column_for_each_option(pattern, name):
    values = np.log(SHARES) if "logit" in pattern else SHARES
    frame = pd.DataFrame(values, columns=map(pattern.format, NAMES)).assign(id=GOLD, gold=NAMES)
    frame.to_csv("a.csv", sep=";", decimal=",")
    frame.to_parquet("a.parquet")
    frame.to_excel("a.xlsx")
    assert_read(read_logits(name))
    assert kind_of_file(name) == "outputs"


def test_columns_that_are_named_outright():
    frame = pd.DataFrame(SHARES, columns=[f"m1/{it}" for it in (1, 2, 3)]).assign(stars=[1, 2, 3])
    assert_read(read_logits(frame, outputs="m1/*", label_column="stars"), ("1", "2", "3"))
    frame = pd.DataFrame(SHARES, columns=NAMES).assign(label=GOLD)
    assert_read(read_logits(frame, outputs=list(NAMES)))


@pytest.mark.parametrize(
    "written",
    [
        lambda row: {"y_prob": row, "options": NAMES},
        lambda row: {"scores": dict(zip(NAMES, row, strict=True))},
        lambda row: {"probs": json.dumps(row), "classes": NAMES},
        lambda row: {
            "predictions": [{"label": n, "score": p} for n, p in zip(NAMES, row, strict=True)]
        },
    ],
)
def test_json_lines_under_other_names(written):
    rows = [
        written(row) | {"true_label": it} for row, it in zip(SHARES.tolist(), NAMES, strict=True)
    ]
    assert_read(read_logits(lines(*rows)))


def test_json_lines_below_a_line_of_metadata():
    rows = [{"out": {"p": row}, "y": it} for row, it in zip(SHARES.tolist(), NAMES, strict=True)]
    with pytest.warns(LayaWarning, match="line 1: taken for metadata"):
        assert_read(read_logits(lines({"model": "m", "labels": NAMES}, *rows), outputs="out.p"))
    with pytest.raises(DataError, match="line 1: expected 'logits'"):
        read_logits(lines({"gold": 1}, {"gold": 0, "probs": [0.5, 0.5]}))


def test_one_probability_is_that_of_the_second_of_two_options():
    table = read_logits([{"prob": 0.8, "label": "true"}, {"prob": 0.1, "label": 0}])
    np.testing.assert_allclose(softmax(table.values, 1), [[0.2, 0.8], [0.9, 0.1]], atol=1e-6)
    assert table.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"predictions": [0, 1, 1], "labels": GOLD}, "answers, not probabilities"),
        ({"scores": SHARES / 2, "labels": GOLD}, "row 0: .*sum to 1"),
        ({"first": SHARES, "second": SHARES}, "name them with outputs="),
        ({"probs": np.array([None], object)}, "Python objects"),
        ({"probs": SHARES, "classes": NAMES, "y": ["rim", "hubs", ""]}, "row 1: .*mean 'hub'"),
    ],
)
def test_bad_archives(arrays, message):
    np.savez("a.npz", **arrays)
    with pytest.raises(DataError, match=f"a.npz.*{message}"):
        read_logits("a.npz")


def test_labels_by_name():
    assert_read(Logits.from_logits(np.log(SHARES), np.array(NAMES), options=NAMES))
    assert_read(Logits.from_probabilities(pd.DataFrame(SHARES, columns=NAMES), pd.Series(NAMES)))
    table = Logits.from_probabilities(SHARES, ["1", 1, None], options=["1", "2", "3"])
    assert table.labels.tolist() == [0, 1, -1]


def sorted_by_score(row):
    return sorted(zip(NAMES, row, strict=True), key=lambda pair: -pair[1])


@pytest.mark.parametrize(
    "written",
    [
        lambda pairs: {"scores": [{"label": name, "score": share} for name, share in pairs]},
        lambda pairs: {"labels": [name for name, _ in pairs], "scores": [it for _, it in pairs]},
    ],
)
def test_rows_that_order_their_options_by_score(written):
    rows = [written(sorted_by_score(row)) for row in SHARES.tolist()]
    numbered = [row | {"gold": index} for index, row in enumerate(rows)]
    assert_read(read_logits(numbered, options=np.array(NAMES)))
    with pytest.raises(DataError, match="give their order with options="):
        read_logits(numbered)
    table = read_logits(rows, NAMES)
    assert [table.options[0][index] for index in table.labels] == list(NAMES)
    np.testing.assert_allclose(softmax(table.values, 1)[GOLD, table.labels], np.diag(SHARES), 1e-5)


def test_rows_with_options_of_their_own():
    rows = [{"options": ["x", "y"], "probs": [0.9, 0.1], "gold": "x"}]
    rows += [{"options": ["z", "y", "x"], "probs": [0.1, 0.1, 0.8], "gold": it} for it in ("x", 1)]
    assert read_logits(rows).labels.tolist() == [0, 2, 1]


def test_given_options_order_a_files_own_or_replace_them():
    frame = pd.DataFrame(SHARES[:, ::-1], columns=[f"p_{it}" for it in NAMES[::-1]])
    assert_read(read_logits(frame, GOLD, options=NAMES))
    assert_read(read_logits(pd.DataFrame(SHARES).add_prefix("p_"), NAMES, options=NAMES))
    with pytest.raises(DataError, match="its options are"):
        read_logits(frame, GOLD, options=["rim", "hub", "nut"])


@pytest.mark.parametrize(
    ("options", "labels", "expected"),
    [("123", [1.0, 2.0, np.nan], [0, 1, -1]), ([-1, 0, 1], [-1.0, 1.0, 0.0], [0, 2, 1])],
)
def test_a_number_that_is_an_options_name(options, labels, expected):
    assert read_logits(SHARES, labels, options=list(options)).labels.tolist() == expected
    rows = [{"p_true": 0.9, "p_false": 0.1, "label": False, "y_true": True, "type": "email"}]
    assert read_logits(rows).labels.tolist() == [0]


def test_a_column_vector_is_one_output_for_each_row():
    np.savez("a.npz", logits=[[2.0], [-1.5]], labels=[[1], [1]])
    with pytest.warns(LayaWarning, match="second of two"):
        table = read_logits("a.npz")
    assert (table.values.tolist(), table.labels.tolist()) == ([[0, 2], [0, -1.5]], [1, 1])
