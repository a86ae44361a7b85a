"""A byte-level language model that looks at the last few bytes."""

import torch
import torch.nn.functional as F
from torch import nn

WINDOW, WIDTH = 4, 96


class Model(nn.Module):
    context = 32

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 24)
        self.mix = nn.Conv1d(24, WIDTH, WINDOW)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, rows):
        past = F.pad(self.embedding(rows).transpose(1, 2), (WINDOW - 1, 0))
        return self.head(F.gelu(self.mix(past)).transpose(1, 2))


def load():
    model = Model()
    model.load_state_dict(torch.load("model.pt"))
    return model
