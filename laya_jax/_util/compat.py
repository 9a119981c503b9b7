"""What upstream offers and laya-jax does not, with what to use instead."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from laya_jax.errors import UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])

_HOOKS = "there are no hooks; wrap the call in a function of your own"
_BACKENDS = "every step is compiled already; choose with load(kernels=..., dtype=...)"
_ARGUMENTS = {
    **dict.fromkeys(("hooks", "on_predict_start", "on_predict_end"), _HOOKS),
    **dict.fromkeys(("hooks_raise", "hooks_timeout", "hooks_concurrent"), _HOOKS),
    **dict.fromkeys(("fast", "compile", "backend", "onnx_path"), _BACKENDS),
    **dict.fromkeys(("compile_mode", "compile_warmup", "compile_cache"), _BACKENDS),
    **dict.fromkeys(("explain", "diagnostics"), "read the decision's 'reason' and 'detection'"),
}
_NAMES = {
    **dict.fromkeys(("Hook", "BaseHook", "AsyncHook", "PredictHook", "PredictContext"), _HOOKS),
    **dict.fromkeys(("hooks", "add_hook", "remove_hook", "hooks_installed"), _HOOKS),
    **dict.fromkeys(("accelerate", "deaccelerate", "set_backend", "ONNXAgent"), _BACKENDS),
    **dict.fromkeys(("dtype", "dtype_for"), "read agent.backend.dtype"),
    **dict.fromkeys(("temperature_raw", "temperature_by_options_raw"), "read agent.cfg"),
    **dict.fromkeys(("email_state", "clean_email_body"), "pass a dict of subject and body"),
    **dict.fromkeys(("evals", "ece_score"), "use evaluate, or Report.of"),
    **dict.fromkeys(("fit_temperature_map", "fit_one_temperature"), "use fit_temperatures"),
    **dict.fromkeys(
        ("integrations", "LayaRouter", "LayaGuardrail", "LayaDecision"),
        "call predict from the chain",
    ),
    "OptionStabilityHook": "use evaluate(option_orders=...)",
    "lang": "use detect_language",
    **dict.fromkeys(
        ("presets", "router", "structured", "shortlist", "calibrate"),
        "its names are at the top of the package",
    ),
    **dict.fromkeys(("onnx_agent", "backends", "fast", "tl_kernels"), _BACKENDS),
    **dict.fromkeys(
        ("evals_cli", "evals_shortlist", "evals_tournament", "evidence"), "use evaluate"
    ),
    **dict.fromkeys(("common", "confidence"), "see agent.model, agent.logits and calibrate"),
    "revisions": "use load(revision=..., expected_sha256=...)",
    "train_cli": "run `laya-jax train`",
    "email": "pass a dict of subject and body",
    "mcp": "there is no MCP server; `laya-jax serve` answers over HTTP",
    "RLAgent": "use Agent",
    **dict.fromkeys(("finetune", "train"), "use laya_jax.train(model, data, out=...)"),
    "serve": "run `laya-jax serve`",
    "tok": "read tokenizer/tokenizer.json in agent.folder",
}


def advice_on(name: str) -> str:
    return f"; upstream has it, but here {_NAMES[name]}" if name in _NAMES else ""


def absent_attribute(owner: object, name: str) -> NoReturn:
    raise AttributeError(f"{type(owner).__name__} has no attribute {name!r}{advice_on(name)}")


class AbsentModules:
    """The last finder on `sys.meta_path`, so that `from laya_jax.lang import ...` gets advice too.

    It finds nothing, and speaks only of this package's names.
    """

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> None:
        package, _, name = fullname.partition(".")
        if package == __package__ and name in _NAMES:
            # With the name, `from laya_jax import BaseHook` would drop the advice. Without it,
            # `help("laya_jax.train")` would not go on to our function of that name.
            is_ours = name in sys.modules[package].__all__
            message = f"laya_jax has no importable {name!r}{advice_on(name)}"
            raise ModuleNotFoundError(message, name=fullname if is_ours else None)


def explains_absent(function: Function) -> Function:
    """Upstream's other arguments are refused with advice, unless they ask for nothing."""

    @functools.wraps(function)
    def checking(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs.keys() & _ARGUMENTS.keys():
            if kwargs.pop(name) not in (None, False, [], (), "auto"):
                raise UnsupportedError(f"laya-jax does not take {name}=: {_ARGUMENTS[name]}")
        return function(*args, **kwargs)

    return cast(Function, checking)
