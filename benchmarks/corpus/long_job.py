"""A small classifier of sequences, whose run has the late events that real ones have.

It has long epochs, a decaying learning rate, a moving average, evaluation and checkpoints.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--noise", type=float, default=0.0)
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()

WIDTH, HEADS, LENGTH, BATCH = 16, 2, 6, 16
torch.manual_seed(0)
points = torch.randn(6500, LENGTH, 4)
classes = (points.sum(1) @ torch.randn(4, 5)).argmax(1)


class Noisy(Dataset):
    epoch = 0

    def __len__(self):
        return 6400

    def __getitem__(self, index):
        return points[index] + math.sin(self.epoch + index) / 4, classes[index]


def drop(x, training):
    if not (training and args.dropout):
        return x
    return x * (torch.rand_like(x) > args.dropout) / (1 - args.dropout)


def corrupted(x):
    strength = torch.rand(len(x), 1, 1)
    noise = torch.randn_like(x)
    return x + args.noise * strength * noise


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        parts = [layer(x) for layer in (self.q, self.k, self.v)]
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Linear(4, WIDTH), Attention()
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, inputs):
        x = self.embedding(inputs)
        x = x + drop(self.attention(x), self.training)
        logits = self.head(x.mean(1)).float()
        return 15 * (logits / 15).tanh()


@torch.no_grad()
def evaluate():
    model.eval()
    batches = list(zip(points[6400:].split(10), classes[6400:].split(10), strict=True))
    loss = sum(F.cross_entropy(model(x), y) for x, y in batches) / len(batches)
    print(f"validation loss {loss:.5f}")
    model.train()


dataset = Noisy()
loader = DataLoader(dataset, BATCH, shuffle=True)
model = Model()
average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
horizon = args.epochs * len(loader)
scheduler = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min((step + 1) / 500, max(0.0, 1 - step / horizon))
)
step = 0
for epoch in range(args.epochs):
    dataset.epoch = epoch
    for inputs, labels in loader:
        inputs = corrupted(inputs) if args.noise else inputs
        with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
            F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        for name, tensor in model.state_dict().items():
            if name in average:
                average[name].lerp_(tensor, 0.05)
        step += 1
        if step % 1000 == 0:
            torch.save(model.state_dict(), "last.pt")
    evaluate()
torch.save(average, "average.pt")
