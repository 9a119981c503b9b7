"""A run's outputs joined to the data's labels and columns."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from laya_jax.datasets.examples import OUT_OF_SCOPE, Dataset, Example
from laya_jax.evaluation.models import ExampleOutput
from laya_jax.logits.column import Column
from laya_jax.logits.fields import cell, user_columns
from laya_jax.logits.table import Logits
from laya_jax.logits.tabulate import tabulate


def labelled_table(examples: Sequence[Example], outputs: Iterator[ExampleOutput]) -> Logits:
    """An example's rows may be followed by their copies in other option orders."""
    sources, states, copies, orders = [], [], [], []
    for example, (source, state, prepared, rows) in zip(examples, outputs, strict=True):
        count = len(example.questions)
        sources.append(source)
        states.append((state, prepared, rows[:count]))
        for first in range(count, min(2 * count, len(rows))):
            copies.append([row.logits for row in rows[first::count]])
            orders.append(tuple(question.order for question in prepared.questions[first::count]))
    table = tabulate(states, sources[0])
    for row, target in enumerate(target for example in examples for target in example.targets):
        if isinstance(target, int):
            table.targets[row, target] = 1
        elif target == OUT_OF_SCOPE:
            table.out_of_scope[row] = True
        else:
            table.targets[row, : len(target)] = target
    table = dataclasses.replace(
        table,
        languages=Column.of(example.language for example in examples).take(table.state_index),
        tags=Column.of(example.tags for example in examples).take(table.state_index),
        sources=Column.of_objects(sources, lambda source: source).take(table.state_index),
    )
    if not copies:
        return table
    reordered = np.full((len(table), len(copies[0]), table.values.shape[1]), -np.inf, np.float32)
    for row, logits in enumerate(copies):
        reordered[row, :, : len(logits[0])] = logits
    flips = (reordered.argmax(2) != table.values.argmax(1)[:, None]).mean(1, np.float32)
    return dataclasses.replace(table, reordered=reordered, orders=Column.of(orders), flips=flips)


def with_data(table: Logits, dataset: Dataset) -> Logits:
    """With the texts and the kept columns, which a run's chunks do not hold."""
    examples, rows = dataset.examples, table.state_index
    columns = {
        name: Column.of(cell(example.kept[index]) for example in examples).take(rows)
        for index, name in enumerate(dataset.columns)
    }
    texts = np.array([example.state.text for example in examples], object)[rows]
    # A copy of the texts would reach files that were not asked to hold them.
    columns = {name: it for name, it in columns.items() if list(it) != texts.tolist()}
    return dataclasses.replace(table, texts=texts, columns=user_columns(columns))
