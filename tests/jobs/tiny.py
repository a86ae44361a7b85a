"""A tiny regression job. `delay` stands for removable work, so no test depends on real speed."""

import argparse
import json
import os
import time

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--config")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--grad-accum", type=int, default=2)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--delay", type=float, default=0.0)
parser.add_argument("--mode", default="plain")
args = parser.parse_args()
if args.config:
    with open(args.config) as file:
        vars(args).update(json.load(file))

# Unseeded on purpose: the probe has to make this repeat.
inputs, targets = torch.randn(64, 8), torch.randn(64, 1)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
# SETUP
if args.mode == "crash":
    raise RuntimeError("this mode is broken")

position = 0
for step in range(args.steps):  # noqa: B007
    for _ in range(args.grad_accum):
        rows = torch.arange(position, position + args.batch_size) % 64
        position += args.batch_size
        rows = rows[:-1] if args.mode == "cheat" else rows
        loss = torch.nn.functional.mse_loss(model(inputs[rows]), targets[rows])
        (loss / args.grad_accum).backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0 if args.mode == "cheat" else args.delay)
    # EACH UPDATE
print("finished in", os.getcwd())
