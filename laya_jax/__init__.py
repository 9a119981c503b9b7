"""The Laya decision model in JAX.

agent = laya_jax.load("english")
agent.predict("Please refund me.", {"angry": {"type": "noul", "instructions": "Is it angry?"}})
"""

from laya_jax.agent import Agent, load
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
from laya_jax.kernels.backend import Backend
from laya_jax.logits import Logits
from laya_jax.model.batch import Batch
from laya_jax.model.config import ModelConfig
from laya_jax.model.network import DecisionModel
from laya_jax.prompt.questions import QuestionSpec
from laya_jax.results import Answer, ChoiceAnswer, NoulAnswer, Result, ScoreAnswer, Usage
from laya_jax.runtime.stats import Stats
from laya_jax.version import __version__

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
