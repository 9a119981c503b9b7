"""The Laya decision model in JAX.

agent = laya_jax.load("english")
agent.predict("Please refund me.", {"angry": {"type": "noul", "instructions": "Is it angry?"}})
"""

import importlib
from typing import TYPE_CHECKING, Any

from laya_jax.errors import (
    ArgumentError,
    CheckpointError,
    CheckpointNotFoundError,
    DataError,
    DeviceMemoryError,
    HubError,
    InputTypeError,
    LayaError,
    LayaWarning,
    NonFiniteError,
    QuestionError,
    StateError,
)
from laya_jax.version import __version__

if TYPE_CHECKING:
    from laya_jax.agent import Agent, load
    from laya_jax.kernels.backend import Backend
    from laya_jax.logits import Logits
    from laya_jax.model.batch import Batch
    from laya_jax.model.config import ModelConfig
    from laya_jax.model.network import DecisionModel
    from laya_jax.prompt.questions import QuestionSpec
    from laya_jax.results import Answer, ChoiceAnswer, NoulAnswer, Result, ScoreAnswer, Usage
    from laya_jax.runtime.stats import Stats

# Imported on first use, so that the parts that need no JAX do not wait seconds for it.
_MODULE_OF = {
    **dict.fromkeys(("Agent", "load"), "agent"),
    "Backend": "kernels.backend",
    "Logits": "logits",
    "Batch": "model.batch",
    "ModelConfig": "model.config",
    "DecisionModel": "model.network",
    "QuestionSpec": "prompt.questions",
    **dict.fromkeys(("Answer", "ChoiceAnswer", "NoulAnswer", "ScoreAnswer"), "results"),
    **dict.fromkeys(("Result", "Usage"), "results"),
    "Stats": "runtime.stats",
}

__all__ = [
    "Agent",
    "Answer",
    "ArgumentError",
    "Backend",
    "Batch",
    "CheckpointError",
    "CheckpointNotFoundError",
    "ChoiceAnswer",
    "DataError",
    "DecisionModel",
    "DeviceMemoryError",
    "HubError",
    "InputTypeError",
    "LayaError",
    "LayaWarning",
    "Logits",
    "ModelConfig",
    "NonFiniteError",
    "NoulAnswer",
    "QuestionError",
    "QuestionSpec",
    "Result",
    "ScoreAnswer",
    "StateError",
    "Stats",
    "Usage",
    "__version__",
    "load",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
