"""accelerate launch --cpu with_accelerate.py"""

import argparse

import torch
import toy
from accelerate import Accelerator

parser = argparse.ArgumentParser()
parser.add_argument("--per_device_train_batch_size", type=int, default=1)
parser.add_argument("--gradient_accumulation_steps", type=int, default=8)
args = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=args.gradient_accumulation_steps)
model = toy.Model()
loader = torch.utils.data.DataLoader(toy.dataset(), args.per_device_train_batch_size)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for tokens, targets in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(tokens, targets))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
