"""The model and data of each stack's example: a small GPT-like network on counting sequences."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY, LENGTH = 256, 32
LLAMA = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}


class Model(nn.Module):
    def __init__(self, width=64, depth=3, recompute=False):
        super().__init__()
        self.recompute = recompute
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
            for _ in range(depth)
        )

    def forward(self, tokens, targets):
        x = self.embedding(tokens) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device, x.dtype)
        for layer in self.layers:
            x = (
                checkpoint(layer, x, mask, use_reentrant=False)
                if self.recompute
                else layer(x, mask)
            )
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def dataset(size=16384):
    starts, strides = torch.randint(
        VOCABULARY, (2, size, 1), generator=torch.Generator().manual_seed(0)
    )
    rows = (starts + strides * torch.arange(LENGTH + 1)) % VOCABULARY
    return torch.utils.data.TensorDataset(rows[:, :-1], rows[:, 1:])
