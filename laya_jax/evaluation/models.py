"""An agent and a router, as a run sees either."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from laya_jax._util.version import __version__
from laya_jax.agent import Agent, engine_of
from laya_jax.datasets.examples import Example, prepare_examples
from laya_jax.errors import ArgumentError, DataError, warn
from laya_jax.logits.origin import Source
from laya_jax.prompt.rows import PreparedQuestions, RowLogits
from laya_jax.prompt.states import State
from laya_jax.routing.router import Router, by_model

ExampleOutput = tuple[Source, State, PreparedQuestions, list[RowLogits]]


def assigned(model: Agent | Router, examples: Sequence[Example]) -> Sequence[Example]:
    """The examples, with the model and language that `predict` would use for each."""
    if isinstance(model, Router):
        return [_routed(model, example) for example in examples]
    if any(example.model for example in examples):
        warn("some rows name a model, which only a router obeys; this one answers them all")
    return examples


def identity(model: Agent | Router, examples: Sequence[Example]) -> list[object]:
    """All about the models that would change their logits, so that a resumed run mixes none."""
    names = sorted({str(example.model) for example in examples})
    agents = map(model.load, names) if isinstance(model, Router) else [model]
    found = ((agent.source, agent.backend.kernels, agent.backend.dtype) for agent in agents)
    models = [(it.weights, it.config, it.calibration, *backend) for it, *backend in found]
    return [__version__, *models]


def rough_tokens(examples: Sequence[Example], max_len: int | None) -> int:
    """From the texts' lengths, at four characters to a token."""
    return sum(
        min(max_len or 512, len(example.state.text) // 4 + 15 + 4 * len(question.options))
        for example in examples
        for question in example.questions
    )


def outputs(
    model: Agent | Router,
    examples: Sequence[Example],
    budgets: Sequence[Any],
    chunk_size: int,
    job_tokens: int | None,
) -> Iterator[ExampleOutput]:
    """In order. `job_tokens` is the rough size of the whole run, if that can be resumed."""
    chunks = (examples[start : start + chunk_size] for start in range(0, len(examples), chunk_size))
    if isinstance(model, Router):  # It finishes each chunk before it begins the next.
        for chunk in chunks:
            named = [(str(example.model), example) for example in chunk]
            yield from by_model(
                model,
                named,
                lambda agent, own: outputs(agent, own, budgets, chunk_size, job_tokens),
            )
        return
    source, engine = model.source, engine_of(model)
    work = iter(prepare_examples(engine.builder, examples, *budgets))
    # Where no step spans two chunks, a resumed run has the very steps of an unbroken one.
    parts = (itertools.islice(work, len(chunk)) for chunk in chunks)
    for part in parts if engine.runner.deterministic else [work]:
        yield from ((source, *output) for output in engine.run(part, job_tokens=job_tokens))


def _routed(router: Router, example: Example) -> Example:
    ids: Any = dict.fromkeys(question.id for question in example.questions)
    try:
        chosen = router.route(example.state.text, ids, example.model, lang=example.language)
    except ArgumentError as error:
        raise DataError(f"{example.location}: {error}") from None
    return example._replace(model=chosen.model, language=example.language or chosen.language)
