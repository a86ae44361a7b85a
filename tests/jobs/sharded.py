"""One small language model, dense or with experts, in several layouts over two ranks."""

import sys

import ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

KIND, LAYOUT = [*sys.argv, "ddp"][1:3]
WIDTH = 16


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH, bias=False)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(Mlp() for _ in range(3))

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).topk(2)
        mixed = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            row, slot = (chosen == number).nonzero(as_tuple=True)
            mixed = mixed.index_add(0, row, expert(rows[row]) * weights[row, slot, None])
        return mixed.view_as(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.layers = nn.ModuleList(Experts() if KIND == "experts" else Mlp() for _ in range(2))

    def forward(self, tokens, targets):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


ranks.start()
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
model, data = Model(), torch.randint(50, (100, 8, 17))
if LAYOUT == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif LAYOUT == "fsdp":
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh)
elif LAYOUT.startswith("tensor"):
    for mlp in [module for module in model.modules() if isinstance(module, Mlp)]:
        parallelize_module(mlp, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if LAYOUT == "tensor_unreduced":  # each rank goes on with its own part of the sum
        mlp.down.register_forward_hook(lambda module, args, output: output.to_local(), prepend=True)
        mlp.down._forward_hooks.popitem()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)

for batch in data:
    rows = batch if LAYOUT.startswith("tensor") else batch.chunk(2)[dist.get_rank()]
    model(rows[:, :-1], rows[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
