"""Trains a byte-level GPT on the language reference that ships with Python.

python train.py
torchrun --nproc-per-node 2 train.py
"""

import argparse
import contextlib
import itertools
import math
import os
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from model import GPT
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--batch-size", type=int, default=8, help="sequences in one forward pass")
parser.add_argument("--grad-accum", type=int, default=4, help="forward passes in one step")
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--heads", type=int, default=4)
parser.add_argument("--experts", type=int, default=0, help="make each MLP a mixture of this many")
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--warmup", type=int, default=50)
parser.add_argument("--eval-every", type=int, default=250)
parser.add_argument("--fused", action="store_true", help="use the fused AdamW kernel")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--out-dir", default="out")
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

distributed = "RANK" in os.environ
device = torch.device(
    f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
)
if device.type == "cuda":
    torch.cuda.set_device(device)
if distributed:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world_size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
torch.manual_seed(0)

text = torch.tensor(list("\n".join(topics.values()).encode()))
windows = text.unfold(0, args.context + 1, args.context)
held_out = windows[-32:].to(device)
dataset = TensorDataset(windows[:-32, :-1], windows[:-32, 1:])
sampler = DistributedSampler(dataset, num_replicas=world_size, rank=rank)
loader = DataLoader(dataset, batch_size=args.batch_size, sampler=sampler, drop_last=True)

raw_model = GPT(256, args.context, args.width, args.layers, args.heads, args.experts).to(device)
optimizer = torch.optim.AdamW(
    raw_model.parameters(), lr=args.lr, weight_decay=0.1, fused=args.fused or None
)
checkpoint_path = os.path.join(args.out_dir, "checkpoint.pt")
first_step = 0
if args.resume:
    checkpoint = torch.load(checkpoint_path, map_location=device)
    raw_model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    first_step = checkpoint["step"]

model = torch.compile(raw_model) if args.compile else raw_model
if distributed:
    model = DistributedDataParallel(model)


def batches():
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def learning_rate(step):
    return args.lr * min(
        (step + 1) / args.warmup, 0.55 + 0.45 * math.cos(math.pi * step / args.steps)
    )


stream = itertools.islice(batches(), first_step * args.grad_accum, None)
started = time.time()
for step in range(first_step, args.steps):
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(step)
    for micro_step in range(args.grad_accum):
        tokens, targets = next(stream)
        last = micro_step == args.grad_accum - 1
        with model.no_sync() if distributed and not last else contextlib.nullcontext():
            loss = model(tokens.to(device), targets.to(device))
            (loss / args.grad_accum).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

    if rank == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}, {time.time() - started:.1f} s", flush=True)
    if rank == 0 and (step + 1) % args.eval_every == 0:
        with torch.no_grad():
            print(f"held-out loss {raw_model(held_out[:, :-1], held_out[:, 1:]).item():.4f}")
        os.makedirs(args.out_dir, exist_ok=True)
        state = {
            "model": raw_model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "step": step + 1,
        }
        torch.save(state, checkpoint_path)

if distributed:
    dist.destroy_process_group()
