import pydoc

import pytest

import laya_jax
from laya_jax import UnsupportedError
from tests.support.requests import NOUL


def test_what_upstream_has_and_we_lack_says_what_to_use(agent):
    with pytest.raises(UnsupportedError, match=r"fast=.*kernels="):
        laya_jax.load("no-such-model", fast=True)
    for call in (agent.predict, agent.predict_long, laya_jax.Router().predict):
        with pytest.raises(UnsupportedError, match="wrap the call"):
            call("a", NOUL, hooks=[print])
    with pytest.raises(AttributeError, match="compiled already"):
        agent.accelerate()
    with pytest.raises(AttributeError, match="option_orders"):
        _ = laya_jax.OptionStabilityHook
    with pytest.raises(AttributeError, match=r"export\(agent"):
        _ = laya_jax.ONNXAgent
    with pytest.raises(UnsupportedError, match=r"agent\.explain"):
        agent.predict("a", NOUL, explain=True)
    assert agent.predict("a", NOUL, hooks=None) == agent.predict("a", NOUL)


def test_help_finds_our_functions_that_are_modules_upstream():
    assert pydoc.locate("laya_jax.train") is laya_jax.train
