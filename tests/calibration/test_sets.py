import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

from benchmarks.simulation import Model, Task
from laya_jax import Logits, Report, calibrate
from tests.support.tables import simulated


class Given(ClassifierMixin, BaseEstimator):
    """A classifier whose inputs are its probabilities."""

    classes_, n_features_in_ = np.arange(10), 10

    def fit(self, *_):
        return self

    def predict_proba(self, p):
        return np.asarray(p)

    def predict(self, p):
        return p.argmax(1)


def test_lac_sets_are_mapies_with_the_answer_added():
    known, new = simulated(1000, 10), simulated(2000, 10, seed=1)
    peer = SplitConformalClassifier(Given(), 0.9, "lac", prefit=True)
    theirs = peer.conformalize(known.probabilities, known.labels).predict_set(new.probabilities)[1][
        ..., 0
    ]
    theirs[np.arange(2000), new.values.argmax(1)] = True
    ours = calibrate(known, "none", coverage=0.9).calibration.apply(new).sets
    assert (ours == theirs).mean() > 0.998  # MAPIE's quantile may lie one row further out.


@pytest.mark.parametrize("score", ["aps", "raps"])
def test_adaptive_sets_cover_as_mapies_do_and_are_no_larger(score):
    known, new = simulated(4000, 10), simulated(4000, 10, seed=1)
    peer = SplitConformalClassifier(Given(), 0.9, score, prefit=True, random_state=0)
    theirs = peer.conformalize(known.probabilities, known.labels).predict_set(new.probabilities)[1][
        ..., 0
    ]
    ours = Report.of(new, calibrate(known, "none", coverage=0.9, score=score), draws=0).overall
    assert 0.885 < ours["set_coverage"] < theirs[np.arange(4000), new.labels].mean() + 0.015
    assert ours["set_size"] < 1.05 * theirs.sum(1).mean()


def test_sets_by_question_cover_a_hard_question_that_a_bucket_lets_down():
    def table(seed):
        parts = [
            simulated(2000, 4, seed=seed + n, spread=(6, 1)[n], question_ids="ab"[n])
            for n in (0, 1)
        ]
        return Logits.concatenate(parts)

    def coverage(by):
        report = Report.of(table(7), calibrate(table(0), "none", coverage=0.9, by=by), draws=0)
        assert sum(it.n for it in report.by("set_size", "set_coverage").values()) == 4000
        return report.by("question", "set_coverage")["b"].value

    assert coverage("bucket") < 0.87 < 0.88 < coverage("question")


@pytest.mark.slow
@pytest.mark.parametrize("score", ["lac", "aps", "raps"])
@pytest.mark.parametrize(
    ("classes", "rows", "by"), [(3, 40, "bucket"), (77, 60, "question"), (8, 300, "class")]
)
def test_sets_keep_their_rate_with_few_rows_and_skewed_classes(score, classes, rows, by):
    task, model, covered = Task(classes, skew=1), Model(0.6, 2.5), []
    new = task.logits(model, 4000, 10**6)
    for seed in range(60):
        fit = calibrate(task.logits(model, rows, seed), "type", coverage=0.8, score=score, by=by)
        hits = fit.calibration.apply(new).sets[np.arange(4000), new.labels]
        groups = new.labels if by == "class" else 0 * new.labels
        covered.append(np.bincount(groups, hits) / np.bincount(groups))
    assert (np.mean(covered, 0) >= 0.8 - 3 * np.std(covered, 0) / np.sqrt(60) - 0.01).all()
