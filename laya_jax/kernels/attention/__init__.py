"""Self-attention over packed rows: the mask, the XLA reference, and a file for each kernel.

Each takes queries, keys and values side by side, [B, L, 3D], and gives [B, L, D] of the same type.
"""
