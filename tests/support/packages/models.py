"""The models that packages are tested with. Each takes a tensor of (batch, length, width)."""

import torch.nn.functional as F
from torch import nn


def mlp(width):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Layer(nn.Module):
    """A transformer layer with a gated MLP."""

    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.RMSNorm(width, eps=1e-6)

    def forward(self, x):
        y = self.first_norm(x)
        heads = (linear(y).unflatten(-1, (-1, 64)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        y = self.second_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))
