"""A checkpoint on a device: from states and questions to finite logits in declared order."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from laya_jax._util.files import StrPath
from laya_jax.checkpoints.checkpoint import Checkpoint
from laya_jax.checkpoints.tensors import build_model
from laya_jax.datasets.examples import Example
from laya_jax.errors import (
    ArgumentError,
    DeviceMemoryError,
    NonFiniteError,
    QuestionError,
    brief,
    require_count,
)
from laya_jax.kernels.backend import Kernels, choose_backend
from laya_jax.logits.tabulate import Scored
from laya_jax.model.network import DecisionModel
from laya_jax.prompt.prompts import MAX_LEN, Budget, HeadMaxLen, fitted, is_auto
from laya_jax.prompt.questions import Question, Questions, parse_questions
from laya_jax.prompt.rows import PreparedQuestions, RowBuilder
from laya_jax.prompt.states import State
from laya_jax.runtime.buckets import default_ladder
from laya_jax.runtime.devices import Placement
from laya_jax.runtime.memory import when_out_of_memory
from laya_jax.runtime.packing import Size, best_bucket
from laya_jax.runtime.runner import RowOutput, Runner


class Engine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        dtype: DTypeLike,
        kernels: Kernels,
        token_budget: int | None,
        cache_dir: StrPath | None,
    ) -> None:
        if token_budget is not None:
            token_budget = require_count("token_budget", token_budget)
        config, device = checkpoint.config, placement.devices[0]
        self.budget = checkpoint.budget
        self.builder = RowBuilder(checkpoint.tokenizer, config.option_layout)
        head_dims = {config.head_dim, config.width // config.decision_heads}
        backend = choose_backend(
            kernels, dtype, device, head_dims=head_dims, mlp_width=config.mlp_width
        )
        ladder = default_ladder(
            device.platform,
            backend.is_pallas,
            self.budget.max_len,
            token_budget,
            len(placement.devices),
        )
        no_room = f"{device} has no memory for the weights; free some, or pass device='cpu'"
        with ThreadPoolExecutor(1) as pool, when_out_of_memory(lambda: DeviceMemoryError(no_room)):
            digest = pool.submit(checkpoint.digest)  # Beside the upload, so that it adds no wait.
            model = build_model(config, checkpoint.weights.tensors, backend, device)
            self.runner = Runner(model, placement, ladder, cache_dir)
        self.digest = digest.result()

    def prepare(
        self, questions: Questions, max_len: int | None, head_max_len: HeadMaxLen
    ) -> PreparedQuestions:
        asked = parse_questions(questions) if is_auto(head_max_len) else ()
        return self.builder.prepare(questions, self.budget_for(asked, max_len, head_max_len))

    def budget_for(
        self, questions: Sequence[Question], max_len: int | None, head_max_len: HeadMaxLen
    ) -> Budget:
        return fitted(self.budget, questions, self.builder.tokenizer, max_len, head_max_len)

    def score(
        self, work: Iterable[tuple[State, PreparedQuestions]], max_rows: int | None = None
    ) -> Iterator[list[Scored]]:
        """Each state's rows, in order. States are drawn a few steps ahead of what is returned."""
        ahead, behind = itertools.tee(work)
        rows = self.builder.rows((state, asked.prompts) for state, asked in ahead)
        outputs = self.runner.run(rows, max_rows)
        for index, (_, asked) in enumerate(behind):
            yield [_declared(self.runner, index, each, next(outputs)) for each in asked.questions]

    def warm_up(self, shapes: Iterable[Sequence[int]] | None) -> float:
        start, ladder = time.perf_counter(), self.runner.ladder
        if shapes is None:
            longest = best_bucket([Size(self.budget.max_len, 1)], ladder)
            buckets = [b for b in ladder.buckets if b in ladder.batched or b <= longest]
        else:
            listed = shapes if isinstance(shapes, Iterable) else [shapes]
            buckets = list({best_bucket(_rows_of(shape), ladder) for shape in listed})
        self.runner.warm_up(buckets)
        return time.perf_counter() - start

    def replace_model(self, model: DecisionModel) -> None:
        config = self.runner.model.config
        if not isinstance(model, DecisionModel) or (
            (model.config.option_layout, model.config.vocab_size)
            != (config.option_layout, config.vocab_size)
        ):
            raise ArgumentError(
                "agent.model takes a DecisionModel of the same vocabulary and option layout"
            )
        self.runner.set_model(model)
        self.runner.acquire_model()


def prompted(
    builder: RowBuilder,
    examples: Sequence[Example],
    budget_for: Callable[[Sequence[Question]], Budget],
) -> list[tuple[State, PreparedQuestions]]:
    """Tokenise all questions first, so that one which cannot fit is refused before any row runs."""
    known: dict[
        int, PreparedQuestions
    ] = {}  # Examples share their tuple of questions wherever they can.
    for example in examples:
        if id(example.questions) not in known:
            try:
                budget = budget_for(example.questions)
                prompts = tuple(builder.prompt(question, budget) for question in example.questions)
            except QuestionError as error:
                raise QuestionError(f"{example.location}: {error}") from None
            known[id(example.questions)] = PreparedQuestions(example.questions, prompts)
    return [(example.state, known[id(example.questions)]) for example in examples]


def _declared(runner: Runner, state_index: int, question: Question, output: RowOutput) -> Scored:
    if not _is_finite(output):  # One row's NaN spreads along its line, so this may be a victim.
        (output,) = runner.run([output.row])
    if not _is_finite(output):
        raise NonFiniteError(
            f"the logits for state {state_index}, question {brief(question.id)} are not "
            f"finite: {_why_not_finite(runner.model)}"
        )
    logits = [0.0] * len(output.logits)
    for option, logit in zip(question.order, output.logits, strict=True):
        logits[option] = logit
    return Scored(question, output.row, logits, output.action_logits)


def _is_finite(output: RowOutput) -> bool:
    return math.isfinite(sum(output.logits) + sum(output.action_logits))


def _why_not_finite(model: DecisionModel) -> str:
    damaged = [
        ".".join(map(str, path))
        for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param))
        if not jnp.isfinite(param.get_value()).all()
    ]
    if damaged:
        return f"the weights {brief(damaged)} hold NaN or infinity in {model.backend.dtype}"
    advice = "; load with dtype='bfloat16' or 'float32'" * (model.backend.dtype == "float16")
    return f"a value overflowed {model.backend.dtype}{advice}"


def _rows_of(shape: Sequence[int]) -> list[Size]:
    if not isinstance(shape, Sequence) or len(shape) < 2:
        raise ArgumentError(f"warmup takes a list of (rows, tokens) pairs, not of {brief(shape)}")
    rows, tokens = require_count("rows", shape[0]), require_count("tokens", shape[1])
    return [Size(min(tokens, MAX_LEN), 1)] * min(rows, MAX_LEN)
