"""Generates from a small decoder, which gets its whole text again at each step."""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(32, 96)
        self.mix = nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.projection(x)[:, None].chunk(3, -1)
        return x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(50, 32)
        self.positions = nn.Embedding(16, 32)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(32, 50)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.head(self.blocks(x))


def generate(model, rows):
    tokens = torch.tensor([[3, 4, 5]] * rows)
    for _ in range(18):
        logits = model(tokens[:, -16:])[:, -1]
        chosen = torch.multinomial((logits / 0.8).softmax(-1), 1)
        tokens = torch.cat([tokens, chosen], 1)
    return tokens.tolist()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Decoder().eval()
    # SEED
    texts = [generate(model, 1)[0] for _ in range(3)]
    for text in texts:
        print("".join(chr(65 + token) for token in text))
