"""Causal attention, written out.

outpace optimize --kind function --inputs attention.py:make -- attention.py:attend
"""

import math

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make(seed, size):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(3, 1, 4, size, 32, generator=generator).to(DEVICE).unbind()


def attend(query, key, value):
    length = query.size(-2)
    future = torch.ones(length, length, dtype=torch.bool, device=query.device).triu(1)
    scores = query @ key.transpose(-2, -1) / math.sqrt(query.size(-1))
    scores = scores.masked_fill(future, -math.inf)
    return scores.softmax(dim=-1) @ value
