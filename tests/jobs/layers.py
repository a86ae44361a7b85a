"""A small transformer-like job, with a place for each fault that the profiler has to find."""

import sys
import threading
import time

import torch
from torch import nn

FAULT = sys.argv[1] if len(sys.argv) > 1 else ""
WIDTH = 128
WAVE = torch.arange(WIDTH).sin()


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        if FAULT == "loader":
            time.sleep(0.01)
        return torch.full((64, WIDTH), index / 10_000) + WAVE


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Mixer(nn.Linear):
    def forward(self, x):
        if self.coarse:
            return (x.bfloat16() @ self.weight.bfloat16().T).float() + self.bias
        return super().forward(x)


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.norm, self.mixer = Norm(), Mixer(WIDTH, WIDTH)
        self.mixer.coarse = FAULT == "precision" and number == 1

    def forward(self, x):
        if FAULT == "repeat":
            return (
                x + self.mixer(self.norm(x) + self.norm(x)) * self.norm(x) * self.norm(x).sigmoid()
            )
        h = self.norm(x)
        if FAULT == "break" and h.sum() > 1e9:
            return x
        return x + self.mixer(h + h) * h * h.sigmoid()


def monitor():
    while True:
        sum(number * number for number in range(10_000))


model = nn.Sequential(*(Block(number) for number in range(3)))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
# SETUP
if FAULT == "gil":
    threading.Thread(target=monitor, name="monitor", daemon=True).start()
total = 0.0
for index, rows in enumerate(torch.utils.data.DataLoader(Rows(), batch_size=4)):
    loss = model(rows).square().mean()
    loss.backward()
    if FAULT == "sync":
        total += loss.item()
    if index % 2 == 1:
        optimizer.step()
        optimizer.zero_grad()
    if index == 17:
        break
