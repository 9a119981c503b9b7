"""Telling texts that no option fits from the others, by the model's low confidence."""

import numpy as np

from laya_jax.logits.predictions import Predictions
from laya_jax.logits.table import Logits
from laya_jax.metrics.bootstrap import Estimate, Resampling
from laya_jax.metrics.selective import Ranking

# With what each means, and which end is better.
METRICS = {
    "oos_auroc": ("The chance that an out-of-scope text is less confident than another.", "high"),
    "oos_aupr": ("The average precision of flagging out-of-scope texts.", "high"),
    "oos_fpr95": ("The share of other texts flagged when 95% of out-of-scope ones are.", "low"),
}


def detection_metrics(
    logits: Logits, predictions: Predictions, resampling: Resampling
) -> dict[str, Estimate]:
    """Over the questions that have rows out of scope. Nothing, unless they have others too."""
    ids = logits.questions.map(lambda key: key.id).codes
    rows = np.isin(ids, ids[logits.out_of_scope])
    is_inside = (~logits.out_of_scope[rows]).astype(float)
    if not is_inside.any():
        return {}
    ranking = Ranking(resampling.take(rows), predictions.confidence[rows], is_inside)
    found = ranking.auroc(), ranking.average_precision(), ranking.false_alarms_at(0.95)
    return {name: it for name, it in zip(METRICS, found, strict=True) if it}
