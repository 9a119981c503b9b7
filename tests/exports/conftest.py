import functools

import pytest

import laya_jax
from tests.support.requests import QUESTIONS


@pytest.fixture(scope="session")
def exports(agents, tmp_path_factory):
    """A function to the folder of a stand-in's export, which tests must not change."""

    @functools.cache
    def folder(variant="english-sequential", format="onnx", dtype="float32"):
        out = tmp_path_factory.mktemp(format)
        laya_jax.export(agents(variant), out, format, dtype, check=["a"], questions=QUESTIONS)
        return out

    return folder
