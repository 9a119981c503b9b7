"""`evaluate`: one packed pass over labelled data."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from laya_jax._util.files import StrPath
from laya_jax.agent import Agent
from laya_jax.calibration.abstention import MinConfidence, parse_thresholds
from laya_jax.datasets.columns import ColumnName, TextColumns
from laya_jax.datasets.examples import Dataset, Example, digest_examples
from laya_jax.datasets.labelled import read_dataset
from laya_jax.datasets.readers import Data
from laya_jax.errors import require_count, require_type, warn
from laya_jax.evaluation import models
from laya_jax.evaluation.chunks import (
    ChunkStore,
    all_succeeded,
    gather,
    require_agreement,
    share_of,
)
from laya_jax.evaluation.models import ExampleOutput
from laya_jax.evaluation.report import Report
from laya_jax.logits.column import Column
from laya_jax.logits.table import Logits
from laya_jax.logits.tabulate import tabulate
from laya_jax.metrics.bootstrap import DRAWS
from laya_jax.prompt.prompts import HeadMaxLen, require_budgets
from laya_jax.prompt.questions import Question, Questions
from laya_jax.routing.router import Router

Progress = Callable[[int, int], None]  # Examples done, and their total.

CHUNK_SIZE = 512
_ORDERINGS = 16  # Examples take turns among this many sets of orders, whose tokens are reused.


def evaluate(
    agent: Agent | Router,
    data: Dataset | Data,
    questions: Questions | StrPath | None = None,
    *,
    text_column: TextColumns = None,
    label_column: ColumnName | None = None,
    max_len: int | None = None,
    head_max_len: HeadMaxLen = None,
    min_confidence: MinConfidence | None = None,
    option_orders: int = 0,
    work_dir: StrPath | None = None,
    chunk_size: int = CHUNK_SIZE,
    draws: int = DRAWS,
    seed: int = 0,
    progress: Progress | None = None,
    deliver: Callable[[Report], object] | None = None,
    skip_unlabelled: bool = False,
    header: bool = True,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Report:
    """Run a model once over labelled data. The report's `logits` serve all later analysis.

    Under `jax.distributed`, every process must call this; each takes a share and gets the whole.

    Args:
        agent: An agent or a router.
        data, questions, text_column, label_column: As for `read_dataset`.
        max_len, head_max_len: As for `Agent.predict`.
        min_confidence: Adds `coverage` and `selective_risk` at this threshold.
        option_orders: Also ask each question in this many other orders, for `flip_rate`.
        work_dir: Keeps each finished chunk until the run ends, so that the same call resumes.
        chunk_size: The examples in a chunk.
        draws: The number of bootstrap draws, or 0 for no intervals.
        seed: Fixes the draws and the option orders.
        progress: Is called with the examples that are done, and their total.
        deliver: Is called with the report while `work_dir` still holds the chunks. If it raises,
            as saving to a full disk does, they stay, and the same call needs no model time.
        skip_unlabelled, header, encoding, sheet: As for `read_dataset`.

    Returns:
        Every figure of the run.

    Raises:
        DataError: If the data are bad. Nothing has run by then.
        QuestionError: If a question's options do not fit, likewise.

    Example:
        >>> report = laya_jax.evaluate(agent, "examples/labelled.csv", "examples/questions.json")
        >>> accuracy = report.figures["accuracy"]
        >>> accuracy.low > accuracy.majority
        True
    """
    require_type("agent", agent, Agent | Router, 'laya_jax.load("demo")')
    for name, count in (("option_orders", option_orders), ("draws", draws), ("seed", seed)):
        require_count(name, count, 0)
    require_count("chunk_size", chunk_size)
    require_budgets(max_len, head_max_len)
    if min_confidence is not None:
        parse_thresholds(min_confidence)
    dataset = read_dataset(
        data,
        questions,
        text_column=text_column,
        label_column=label_column,
        skip_unlabelled=skip_unlabelled,
        header=header,
        encoding=encoding,
        sheet=sheet,
    )
    started = time.perf_counter()
    examples = models.assigned(agent, dataset.examples)
    evaluation = _Evaluation(
        agent, examples, max_len, head_max_len, option_orders, chunk_size, seed
    )
    store = ChunkStore(work_dir, evaluation.fingerprint) if work_dir is not None else None
    logits, resumed = evaluation.run(store, progress or (lambda done, total: None))

    notes = list(dataset.notes)
    if resumed:
        notes.append(f"resumed: {resumed:,} examples were answered by an earlier run")
    config = {"data": dataset.name, "seconds": round(time.perf_counter() - started, 3)}
    report = Report.of(
        logits, min_confidence=min_confidence, draws=draws, seed=seed, config=config, notes=notes
    )
    is_delivered = False
    try:
        if deliver:
            deliver(report)
        is_delivered = True
    finally:
        if all_succeeded(is_delivered) and store:
            store.discard(share_of(len(evaluation.chunks)))
        elif store and store.is_whole:
            warn(f"the answers are kept in {work_dir}; the same run again will reuse them")
    return report


@dataclasses.dataclass(frozen=True)
class _Evaluation:
    model: Agent | Router
    examples: Sequence[Example]
    max_len: int | None
    head_max_len: HeadMaxLen
    option_orders: int
    chunk_size: int
    seed: int

    @functools.cached_property
    def chunks(self) -> list[range]:
        count, size = len(self.examples), self.chunk_size
        return [range(start, min(count, start + size)) for start in range(0, count, size)]

    @functools.cached_property
    def fingerprint(self) -> str:
        settings = self.max_len, self.head_max_len, self.option_orders, self.chunk_size, self.seed
        return digest_examples(self.examples, models.identity(self.model, self.examples), settings)

    def run(self, store: ChunkStore | None, progress: Progress) -> tuple[Logits, int]:
        """The whole table, and how many examples this process found already answered."""
        require_agreement(lambda: self.fingerprint)
        mine = share_of(len(self.chunks))
        tables = store.finished(mine) if store else {}
        waiting = [number for number in mine if number not in tables]
        total = sum(len(self.chunks[number]) for number in mine)
        resumed = sum(len(self.chunks[number]) for number in tables)
        progress(resumed, total)

        def counted(outputs: Iterator[ExampleOutput]) -> Iterator[ExampleOutput]:
            for done, output in enumerate(outputs, start=resumed + 1):
                progress(done, total)
                yield output

        asked = self._reordered([index for number in waiting for index in self.chunks[number]])
        budgets = self.max_len, self.head_max_len
        size = (
            models.rough_tokens(self.examples, self.max_len) * (1 + self.option_orders)
            if store
            else None
        )
        outputs = counted(models.outputs(self.model, asked, budgets, self.chunk_size, size))
        writes = []
        with ThreadPoolExecutor(1) as writer:  # So that the device never waits for the disk.
            for number in waiting:
                examples = [self.examples[index] for index in self.chunks[number]]
                tables[number] = _table(examples, itertools.islice(outputs, len(examples)))
                if store:
                    writes.append(writer.submit(store.keep, number, tables[number]))
        for write in writes:
            write.result()
        return Logits.concatenate(gather(tables, len(self.chunks))), resumed

    def _reordered(self, indices: Sequence[int]) -> list[Example]:
        """The examples, each with its questions followed by their copies in other orders."""
        if not self.option_orders:
            return [self.examples[index] for index in indices]
        known: dict[tuple[int, int], tuple[Question, ...]] = {}
        examples = []
        for index in indices:
            example = self.examples[index]
            key = id(example.questions), index % _ORDERINGS
            if key not in known:
                rng = np.random.default_rng([self.seed, key[1]])
                copies = [_shuffled(each, rng) for each in example.questions * self.option_orders]
                known[key] = (*example.questions, *copies)
            examples.append(example._replace(questions=known[key]))
        return examples


def _shuffled(question: Question, rng: np.random.Generator) -> Question:
    order = question.order
    while order == question.order and len(order) > 1:
        order = tuple(rng.permutation(len(order)).tolist())
    return dataclasses.replace(question, order=order)


def _table(examples: Sequence[Example], outputs: Iterator[ExampleOutput]) -> Logits:
    sources, states, flips = [], [], []
    for example, (source, state, prepared, rows) in zip(examples, outputs, strict=True):
        count = len(example.questions)
        sources.append(source)
        states.append((state, prepared, rows[:count]))
        if len(rows) > count:
            answers = np.array([np.argmax(row.logits) for row in rows]).reshape(-1, count)
            flips += (answers[1:] != answers[0]).mean(0).tolist()
    table = tabulate(states, sources[0])
    for row, target in enumerate(target for example in examples for target in example.targets):
        if isinstance(target, int):
            table.targets[row, target] = 1
        else:
            table.targets[row, : len(target)] = target
    return dataclasses.replace(
        table,
        flips=np.array(flips, np.float32) if flips else table.flips,
        languages=Column.of(example.language for example in examples).take(table.state_index),
        tags=Column.of(example.tags for example in examples).take(table.state_index),
        sources=Column.of_objects(sources, lambda source: source).take(table.state_index),
    )
