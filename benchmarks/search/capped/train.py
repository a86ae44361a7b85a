"""A model with large activations and a large vocabulary.

torch refuses an optimizer that is both fused and foreach.

Run it with MALLOC_MMAP_THRESHOLD_=1000000, so that its resident memory follows its tensors, as a
GPU's peak does.
"""

import argparse

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--no-recompute", action="store_true")
parser.add_argument("--chunked-loss", action="store_true")
parser.add_argument("--fused", action="store_true")
parser.add_argument("--foreach", action="store_true")
args = parser.parse_args()
VOCABULARY, WIDTH = 8192, 384


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = (
            nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, WIDTH)),
            nn.Sequential(nn.Linear(WIDTH, 16), nn.Linear(16, VOCABULARY)),
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(WIDTH, 1024),
                nn.GELU(),
                nn.LayerNorm(1024),
                nn.SiLU(),
                nn.Linear(1024, WIDTH),
            )
            for _ in range(8)
        )

    def summed_loss(self, hidden, targets):
        return functional.cross_entropy(self.head(hidden), targets, reduction="sum")

    def forward(self, tokens, targets):
        hidden = self.embedding(tokens).flatten(0, 1)
        for block in self.blocks:
            hidden = hidden + (
                block(hidden)
                if args.no_recompute
                else checkpoint(block, hidden, use_reentrant=False)
            )
        if not args.chunked_loss:
            return self.summed_loss(hidden, targets.flatten()) / targets.numel()
        pieces = zip(hidden.chunk(16), targets.flatten().chunk(16), strict=True)
        return (
            sum(checkpoint(self.summed_loss, *piece, use_reentrant=False) for piece in pieces)
            / targets.numel()
        )


model = Model()
optimizer = torch.optim.AdamW(
    model.parameters(), fused=args.fused or None, foreach=args.foreach or None
)
for _ in range(10_000):
    text = torch.randint(VOCABULARY, (8, 129))
    model(text[:, :-1], text[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
