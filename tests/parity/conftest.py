import pytest

from laya_jax.checkpoints import hub


@pytest.fixture(scope="session")
def modernbert_tokenizer():
    folder = hub.download(
        "answerdotai/ModernBERT-base", ["tokenizer.json"], revision=None, token=None
    )
    return folder / "tokenizer.json"
