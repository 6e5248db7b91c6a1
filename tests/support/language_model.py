"""A small language model with dropout, which learns a made-up language."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, BATCH, LENGTH = 600, 128, 8, 64


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1])
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + F.dropout(self.out(attended), 0.1)
        logits = self.head(self.norm(x + self.mlp(x)))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def losses(compile_loss, steps, device):
    """Each token is the one before it plus 1 or 2, so the loss can fall to log 2."""
    torch.manual_seed(0)
    text, model = torch.Generator().manual_seed(1), Model().to(device)
    compiled, optimizer, curve = compile_loss(model), torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(steps):
        starts = torch.randint(VOCABULARY, (BATCH, 1), generator=text)
        tokens = (starts + torch.randint(1, 3, (BATCH, LENGTH + 1), generator=text).cumsum(1)) % VOCABULARY
        with torch.autocast(device, torch.bfloat16):
            loss = compiled(tokens.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.detach())
    return torch.stack(curve)
