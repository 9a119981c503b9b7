"""Comparing attention maps with those of transformers. Needs PyTorch."""

import jax
import numpy as np


def assert_maps_are_transformers(agent, batch, encoder, tolerance):
    """For a batch of one row that is longer than the window, and has padding after it.

    `tolerance` is one number, or one for each layer.
    """
    import torch

    used = int(batch.segments.sum())
    assert 2 * agent.model.config.window + 1 < used < batch.tokens.shape[1]
    ours = jax.jit(lambda model: model(batch, return_attention=True).attention.encoder)(agent.model)
    with torch.no_grad():
        ids = torch.tensor(batch.tokens[:, :used].tolist())
        theirs = encoder(input_ids=ids, output_attentions=True).attentions
    gaps = [
        np.abs(np.asarray(own)[..., :used, :used] - other.numpy()).max()
        for own, other in zip(ours, theirs, strict=True)
    ]
    print(f"the largest difference is {max(gaps):.1e}")
    np.testing.assert_array_less(gaps, tolerance)
