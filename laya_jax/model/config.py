"""The sizes and settings that fix the network's shape."""

import dataclasses

from laya_jax.prompt.prompts import OptionLayout


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The sizes and settings that fix the network's shape.

    Attributes:
        vocab_size: The number of token ids.
        width: The width of the residual stream.
        mlp_width: The hidden width of the encoder's MLP.
        heads: The encoder's attention heads.
        global_layers: For each encoder layer, whether it sees the whole row or only a window.
        window: The farthest that a local layer sees to either side, inclusive.
        global_theta: The base of RoPE in the global layers.
        local_theta: The base of RoPE in the local layers.
        norm_epsilon: The epsilon of the encoder's LayerNorms.
        head_layers: The number of transformer layers after the encoder.
        actions: The number of the action head's outputs.
        option_layout: "sequential", or "parallel", in which options cannot see each other.
    """

    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    global_layers: tuple[bool, ...]
    window: int = 64
    global_theta: float = 160_000.0
    local_theta: float = 10_000.0
    norm_epsilon: float = 1e-5
    head_layers: int = 2
    actions: int = 2
    option_layout: OptionLayout = "sequential"

    @property
    def head_dim(self) -> int:
        """The width of one of the encoder's attention heads."""
        return self.width // self.heads

    @property
    def head_dims(self) -> set[int]:
        """The widths of all its attention heads."""
        return {self.head_dim, self.width // self.decision_heads}

    @property
    def decision_heads(self) -> int:
        """Attention heads in the layers after the encoder."""
        return max(1, self.width // 64)
