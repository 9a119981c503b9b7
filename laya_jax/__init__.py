"""The Laya decision model in JAX.

agent = laya_jax.load("english")
agent.predict("Please refund me.", {"angry": {"type": "noul", "instructions": "Is it angry?"}})
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from laya_jax._util.compat import AbsentModules, advice_on
from laya_jax._util.version import __version__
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
    MissingExtraError,
    NonFiniteError,
    QuestionError,
    SchemaError,
    StateError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from laya_jax.agent import Agent, load
    from laya_jax.calibration.file import load_calibration
    from laya_jax.calibration.fit import Fit
    from laya_jax.calibration.refit import calibrate
    from laya_jax.calibration.rules import Calibration
    from laya_jax.calibration.upstream_fits import (
        fit_abstention_thresholds,
        fit_binning_map,
        fit_temperatures,
    )
    from laya_jax.datasets.examples import Dataset
    from laya_jax.datasets.reader import read_dataset
    from laya_jax.evaluation.comparison import Comparison, compare
    from laya_jax.evaluation.report import Report
    from laya_jax.evaluation.run import evaluate
    from laya_jax.inference.results import (
        Answer,
        ChoiceAnswer,
        NoulAnswer,
        Result,
        ScoreAnswer,
        Usage,
    )
    from laya_jax.kernels.backend import Backend
    from laya_jax.logits.table import Logits
    from laya_jax.metrics.summary import Figure
    from laya_jax.model.batch import Batch
    from laya_jax.model.config import ModelConfig
    from laya_jax.model.network import DecisionModel
    from laya_jax.prompt.questions import QuestionSpec
    from laya_jax.routing.decision import RouteDecision
    from laya_jax.routing.language import detect_language, detect_script, is_english
    from laya_jax.routing.model_cache import DEFAULT_MODELS
    from laya_jax.routing.router import Router
    from laya_jax.runtime.stats import Stats
    from laya_jax.strategies.embedding import cached_embed_fn, embed_fn_from_agent
    from laya_jax.strategies.presets import (
        email_questions,
        guard_questions,
        moderation_questions,
        router_questions,
        triage_questions,
    )
    from laya_jax.strategies.schemas import DecisionResult, decide, decide_batch
    from laya_jax.strategies.shortlist import (
        predict_shortlist,
        predict_shortlist_batch,
        shortlist_choice,
    )
    from laya_jax.strategies.tournament import predict_tournament, predict_tournament_batch
    from laya_jax.training.config import Scratch, TrainConfig
    from laya_jax.training.result import Training
    from laya_jax.training.run import train

# Imported on first use, so that the parts that need no JAX do not wait seconds for it.
_NAMES_IN = {
    "agent": ("Agent", "load"),
    "calibration.file": ("load_calibration",),
    "calibration.fit": ("Fit",),
    "calibration.records": ("fit_abstention_thresholds", "fit_binning_map", "fit_temperatures"),
    "calibration.refit": ("calibrate",),
    "calibration.rules": ("Calibration",),
    "datasets.examples": ("Dataset",),
    "datasets.reader": ("read_dataset",),
    "evaluation.comparison": ("Comparison", "compare"),
    "evaluation.report": ("Report",),
    "evaluation.run": ("evaluate",),
    "kernels.backend": ("Backend",),
    "logits.table": ("Logits",),
    "metrics.summary": ("Figure",),
    "model.batch": ("Batch",),
    "model.config": ("ModelConfig",),
    "model.network": ("DecisionModel",),
    "prompt.questions": ("QuestionSpec",),
    "results": ("Answer", "ChoiceAnswer", "NoulAnswer", "Result", "ScoreAnswer", "Usage"),
    "routing.decision": ("RouteDecision",),
    "routing.language": ("detect_language", "detect_script", "is_english"),
    "routing.router": ("Router",),
    "routing.shelf": ("DEFAULT_MODELS",),
    "runtime.stats": ("Stats",),
    "strategies.embedding": ("cached_embed_fn", "embed_fn_from_agent"),
    "strategies.presets": (
        "email_questions",
        "guard_questions",
        "moderation_questions",
        "router_questions",
        "triage_questions",
    ),
    "strategies.schemas": ("DecisionResult", "decide", "decide_batch"),
    "strategies.shortlist": ("predict_shortlist", "predict_shortlist_batch", "shortlist_choice"),
    "strategies.tournament": ("predict_tournament", "predict_tournament_batch"),
    "training.config": ("Scratch", "TrainConfig"),
    "training.result": ("Training",),
    "training.run": ("train",),
}
_MODULE_OF = {name: module for module, names in _NAMES_IN.items() for name in names}

__all__ = [
    "DEFAULT_MODELS",
    "Agent",
    "Answer",
    "ArgumentError",
    "Backend",
    "Batch",
    "Calibration",
    "CheckpointError",
    "CheckpointNotFoundError",
    "ChoiceAnswer",
    "Comparison",
    "DataError",
    "Dataset",
    "DecisionModel",
    "DecisionResult",
    "DeviceMemoryError",
    "Figure",
    "Fit",
    "HubError",
    "InputTypeError",
    "LayaError",
    "LayaWarning",
    "Logits",
    "MissingExtraError",
    "ModelConfig",
    "NonFiniteError",
    "NoulAnswer",
    "QuestionError",
    "QuestionSpec",
    "Report",
    "Result",
    "RouteDecision",
    "Router",
    "SchemaError",
    "ScoreAnswer",
    "Scratch",
    "StateError",
    "Stats",
    "TrainConfig",
    "Training",
    "UnsupportedError",
    "Usage",
    "__version__",
    "cached_embed_fn",
    "calibrate",
    "compare",
    "decide",
    "decide_batch",
    "detect_language",
    "detect_script",
    "email_questions",
    "embed_fn_from_agent",
    "evaluate",
    "fit_abstention_thresholds",
    "fit_binning_map",
    "fit_temperatures",
    "guard_questions",
    "is_english",
    "load",
    "load_calibration",
    "moderation_questions",
    "predict_shortlist",
    "predict_shortlist_batch",
    "predict_tournament",
    "predict_tournament_batch",
    "read_dataset",
    "router_questions",
    "shortlist_choice",
    "train",
    "triage_questions",
]


sys.meta_path.append(AbsentModules)


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module(f"{__name__}.plots")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice_on(name)}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
