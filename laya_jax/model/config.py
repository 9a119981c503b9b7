"""The sizes and settings that fix the network's shape."""

import dataclasses

from laya_jax.prompt.prompts import OptionLayout


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    global_layers: tuple[bool, ...]  # One for each encoder layer; the others look through a window.
    window: int = 64  # The farthest that a local layer sees to either side, inclusive.
    global_theta: float = 160_000.0
    local_theta: float = 10_000.0
    norm_epsilon: float = 1e-5
    head_layers: int = 2
    actions: int = 2
    option_layout: OptionLayout = "sequential"

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def decision_heads(self) -> int:
        """Attention heads in the layers after the encoder."""
        return max(1, self.width // 64)
