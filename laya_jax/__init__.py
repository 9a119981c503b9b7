"""The Laya decision model in JAX.

Example:
    >>> import laya_jax
    >>> agent = laya_jax.load("demo")
    >>> refund = {"type": "noul", "instructions": "Does the customer ask for money back?"}
    >>> agent.predict("Please refund me.", {"refund": refund})["answers"]["refund"]["noul"] > 0.5
    True
"""

from typing import Any

import lazy_loader

from laya_jax._util.compat import advice_on

# Names are imported on first use, so that the parts that need no JAX do not wait seconds for it.
_import, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice_on(name)}")
    return _import(name)
