"""Showing a question with its options sampled or shuffled."""

import dataclasses
import random

from laya_jax.datasets.labels import Target
from laya_jax.prompt.questions import Question
from laya_jax.training.config import TrainConfig


def varied(
    question: Question, target: Target, config: TrainConfig, rng: random.Random
) -> tuple[Question, list[float]]:
    """The question as it is shown this time, and its target in slot order.

    Only choices vary. A score's levels and a noul's sides are always asked in their own order.
    """
    shown = list(question.order)
    if question.type == "choice":
        if config.max_options:
            count = rng.randint(config.min_options or config.max_options, config.max_options)
            shown = _sampled(shown, target, count, rng)
        if config.shuffle_options:
            rng.shuffle(shown)
    if isinstance(target, int):
        shares = [float(option == target) for option in shown]
    else:
        shares = [target[option] for option in shown]
    total, smoothing = sum(shares), config.label_smoothing
    shares = [(1 - smoothing) * share / total + smoothing / len(shown) for share in shares]
    if tuple(shown) == question.order:
        return question, shares
    labels = tuple(question.labels[option] for option in shown)
    options, order = tuple(question.options[option] for option in shown), tuple(range(len(shown)))
    return dataclasses.replace(question, labels=labels, options=options, order=order), shares


def _sampled(order: list[int], target: Target, count: int, rng: random.Random) -> list[int]:
    """The target's likeliest options, and random others."""
    if count >= len(order):
        return order
    if isinstance(target, int):
        kept = {target}
    else:
        kept = {o for o in sorted(order, key=target.__getitem__)[-count:] if target[o] > 0}
    others = [option for option in rng.sample(order, count) if option not in kept]
    kept.update(others[: count - len(kept)])
    return [option for option in order if option in kept]
