"""Trains on the language reference that ships with Python, until it is stopped."""

import argparse
import itertools
import os
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from model import Model

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--rate", type=float, default=0.05)
parser.add_argument("--rows", type=int, default=16)
args = parser.parse_args()

torch.manual_seed(args.seed)
windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(
    0, Model.context + 1, Model.context
)
training, validation = windows[:-200], windows[-200:]
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=args.rate)


def loss_on(rows):
    return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


for step in itertools.count():
    loss_on(training[torch.randint(len(training), (args.rows,))]).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        with torch.no_grad():
            print(f"step {step}: val_loss {loss_on(validation):.4f}")
        torch.save(model.state_dict(), "model.part")
        os.replace("model.part", "model.pt")
