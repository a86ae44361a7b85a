"""torchrun --nproc-per-node 2 from_pytorch.py --recompute --activation-offloading

A two-stage pipeline whose recomputation, offload, schedule and asynchronous checkpoints are
PyTorch's own.
"""

import contextlib

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as sharded
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

parser = common.parser(steps=300)
parser.add_argument("--recompute", action="store_true")
parser.add_argument("--activation-offloading", action="store_true")
parser.add_argument("--pipeline-schedule", choices=["GPipe", "1F1B"], default="GPipe")
parser.add_argument("--async-save", action="store_true")
parser.add_argument("--save-every", type=int, default=50)
args = parser.parse_args()
dist.init_process_group("gloo")
saving_group = (
    dist.new_group()
)  # a save in the background would tangle with the training's collectives
torch.manual_seed(args.seed)
whole, rank = common.language_model(depth=4), dist.get_rank()
layers = [checkpoint_wrapper(layer) if args.recompute else layer for layer in whole.stages[0]]
model = (
    nn.Sequential(*layers[2:], whole.heads[0])
    if rank
    else nn.Sequential(whole.embeddings[0], *layers[:2])
)
stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
kind = getattr(pipelining, f"Schedule{args.pipeline_schedule}")
schedule = kind(stage, 4, lambda logits, targets: F.cross_entropy(logits.transpose(1, 2), targets))
optimizer, saving = torch.optim.AdamW(model.parameters(), 3e-3), None

for step, rows in enumerate(common.random_batches(args.steps), 1):
    optimizer.zero_grad()
    with (
        torch.autograd.graph.save_on_cpu()
        if args.activation_offloading
        else contextlib.nullcontext()
    ):
        schedule.step(target=rows[:, 1:]) if rank else schedule.step(rows[:, :-1].contiguous())
    optimizer.step()
    if step % args.save_every == 0:
        if saving:
            saving.result()
        save = sharded.async_save if args.async_save else sharded.save
        pending = save(
            {f"stage{rank}": model.state_dict()}, checkpoint_id="saved", process_group=saving_group
        )
        saving = pending if args.async_save else None
if saving:
    saving.result()
dist.barrier()
