"""Exceptions and warnings. Each also derives from the built-in type that upstream raises."""

import difflib
import importlib
import inspect
import numbers
import reprlib
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).parent)
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


class LayaError(Exception):
    """Base of every error that laya_jax raises on purpose."""


class ArgumentError(LayaError, ValueError):
    """An argument is out of range, or asks for something this machine cannot do."""


class QuestionError(LayaError, ValueError):
    """A question is malformed or does not fit its token budget."""


class SchemaError(LayaError, ValueError):
    """A schema has a field that no typed question can answer."""


class UnsupportedError(LayaError, TypeError):
    """An argument is for a feature of upstream's that is not here."""


class InputTypeError(LayaError, TypeError):
    """The questions or the batch of states came in the wrong container."""


class StateError(LayaError, TypeError, ValueError):
    """A state cannot be turned into text."""


class DataError(LayaError, ValueError):
    """A file or table cannot be read, or holds a bad value."""


class CheckpointError(LayaError, ValueError):
    """A checkpoint is damaged or does not match its own config. `problems` lists each fault."""

    def __init__(self, source: object, problems: Iterable[str]) -> None:
        self.source, self.problems = str(source), list(problems)
        super().__init__(self.source, self.problems)

    def __str__(self) -> str:
        return "\n  - ".join([f"cannot load the checkpoint {self.source}:", *self.problems])


class CheckpointNotFoundError(LayaError, FileNotFoundError):
    """No checkpoint lies at the given place."""


class HubError(LayaError, OSError):
    """The model hub is unreachable or refused the request."""


class NonFiniteError(LayaError, FloatingPointError):
    """The model produced NaN or an infinity."""


class DeviceMemoryError(LayaError, MemoryError):
    """The device cannot hold even one row."""


class MissingExtraError(LayaError, ImportError):
    """A feature needs an optional package that is not installed."""


class LayaWarning(RuntimeWarning):
    """The call went ahead, but probably not as its author meant."""


def warn(message: str) -> None:
    """Issue a `LayaWarning` that points at the caller's code, not at ours."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LayaWarning, stacklevel=level)


def require_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtraError(
            f"this needs {module.partition('.')[0]}, from laya-jax's {extra!r} extra: "
            f'in the clone, run pip install ".[{extra}]"'
        ) from None


def require_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        wanted = "a positive integer" if least == 1 else f"an integer, {least} or more"
        raise ArgumentError(f"{name} must be {wanted}, not {brief(value)}")
    return int(value)


def require_share(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ArgumentError(f"{name} must lie between 0 and 1, not {brief(value)}")
    return float(value)


def brief(value: object) -> str:
    """A repr short enough for a message."""
    return _BRIEF.repr(value)


def nearest(name: object, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The known name that `name` is probably a misspelling of."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(str(name)[:100].lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggestion(name: object, known: Iterable[str]) -> str:
    """A "did you mean" clause for a message, or nothing."""
    match = nearest(name, known)
    return f" (did you mean {match!r}?)" if match else ""
