"""Option buckets: upstream's grouping of questions by their type and number of options."""

import math

from laya_jax.prompt.questions import QUESTION_TYPES, QuestionType

_SIZES = {"2": 2, "3-5": 5, "6-10": 10, "11+": math.inf}
OPTION_BUCKETS = tuple(f"{kind}:{size}" for kind in QUESTION_TYPES for size in _SIZES)


def option_bucket(kind: QuestionType, option_count: int) -> str:
    """The key that temperatures and thresholds use for such a question, like `choice:3-5`."""
    size = next(size for size, most in _SIZES.items() if option_count <= most)
    return f"{kind}:{size}"


def type_of(option_bucket: str) -> str:
    return option_bucket.partition(":")[0]
