"""What upstream offers and laya-jax does not, with what to use instead."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from laya_jax.errors import UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])

_HOOKS = "there are no hooks; wrap the call in a function of your own"
_BACKENDS = "every step is compiled already; choose with load(kernels=..., dtype=...)"
_ONNX = "write the graph with export(agent, folder), and run it with load(folder)"
_REASONS = "read the decision's 'reason' and 'detection'"
_ARGUMENTS = {
    **dict.fromkeys(("hooks", "on_predict_start", "on_predict_end"), _HOOKS),
    **dict.fromkeys(("hooks_raise", "hooks_timeout", "hooks_concurrent"), _HOOKS),
    **dict.fromkeys(("fast", "compile", "backend"), _BACKENDS),
    **dict.fromkeys(("compile_mode", "compile_warmup", "compile_cache"), _BACKENDS),
    "onnx_path": _ONNX,
    "diagnostics": _REASONS,
    "explain": f"for the words behind an answer, use agent.explain; for a route, {_REASONS}",
}
_NAMES = {
    **dict.fromkeys(("Hook", "BaseHook", "AsyncHook", "PredictHook", "PredictContext"), _HOOKS),
    **dict.fromkeys(("hooks", "add_hook", "remove_hook", "hooks_installed"), _HOOKS),
    **dict.fromkeys(("accelerate", "deaccelerate", "set_backend"), _BACKENDS),
    **dict.fromkeys(("dtype", "dtype_for"), "read agent.backend.dtype"),
    **dict.fromkeys(("temperature_raw", "temperature_by_options_raw"), "read agent.cfg"),
    **dict.fromkeys(("email_state", "clean_email_body"), "pass a dict of subject and body"),
    **dict.fromkeys(("evals", "ece_score"), "use evaluate, or Report.of"),
    **dict.fromkeys(("fit_temperature_map", "fit_one_temperature"), "use fit_temperatures"),
    **dict.fromkeys(
        ("integrations", "LayaRouter", "LayaGuardrail", "LayaDecision"),
        "call predict from the chain",
    ),
    "ONNXAgent": _ONNX,
    "OptionStabilityHook": "use evaluate(option_orders=...)",
    "RLAgent": "use Agent",
    "finetune": "use laya_jax.train(model, data, out=...)",
    "lang": "use detect_language",
    "serve": "run `laya-jax serve`",
    "tok": "read agent.tokenizer",
}


def advice_on(name: str) -> str:
    return f"; upstream has it, but here {_NAMES[name]}" if name in _NAMES else ""


def absent_attribute(owner: object, name: str) -> NoReturn:
    raise AttributeError(f"{type(owner).__name__} has no attribute {name!r}{advice_on(name)}")


def explains_absent(function: Function) -> Function:
    """Upstream's other arguments are refused with advice, unless they ask for nothing."""

    @functools.wraps(function)
    def checking(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs.keys() & _ARGUMENTS.keys():
            if kwargs.pop(name) not in (None, False, [], (), "auto"):
                raise UnsupportedError(f"laya-jax does not take {name}=: {_ARGUMENTS[name]}")
        return function(*args, **kwargs)

    return cast(Function, checking)
