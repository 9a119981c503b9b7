"""A table's predictions under the calibrations that its checkpoints served."""

from laya_jax.calibration.file import served_by
from laya_jax.logits.predictions import Predictions
from laya_jax.logits.table import Logits


def served_predictions(table: Logits) -> Predictions:
    groups = table.sources.groups()
    if len(groups) == 1:
        return served_by(table.sources[0]).apply(table)
    parts = [(rows, served_by(source).apply(table.take(rows))) for source, rows in groups.items()]
    return Predictions.assemble(table.values.shape, parts)
