"""LoRA over frozen weights stored in bfloat16, in float8, or as packed 4-bit or 8-bit codes."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--storage", default="packed")
parser.add_argument("--parts", type=int, default=1)
parser.add_argument("--activation", default="none")
args = parser.parse_args()


class Frozen(nn.Module):
    def __init__(self, storage):
        super().__init__()
        self.storage, self.in_features, self.out_features = storage, 32, 32
        codes = torch.randint(16, (32, 32), dtype=torch.uint8)
        if storage == "packed":
            self.weight = nn.Parameter(codes[:, ::2] << 4 | codes[:, 1::2], requires_grad=False)
        elif storage == "int8":
            self.register_buffer("codes", codes.to(torch.int8) - 8)
        else:
            self.weight = nn.Parameter(
                (codes.float() - 8).to(getattr(torch, storage)), requires_grad=False
            )
        self.lora_a = nn.Parameter(torch.randn(32, 4).bfloat16() / 6)
        self.lora_b = nn.Parameter(torch.zeros(4, 32, dtype=torch.bfloat16))

    def forward(self, x):
        if self.storage == "packed":
            weight = (
                torch.stack([self.weight >> 4, self.weight & 15], -1).flatten(1).to(torch.bfloat16)
                - 8
            )
        else:
            weight = (self.codes if self.storage == "int8" else self.weight).to(torch.bfloat16)
        return x @ weight / 16 + x @ self.lora_a @ self.lora_b


layers = [
    Frozen(args.storage),
    nn.GELU(args.activation),
    Frozen("int8"),
    nn.Tanh(),
    Frozen("float8_e4m3fn"),
]
model = nn.Sequential(*layers)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
for batch in torch.randn(100, 8, 32).bfloat16():
    for rows in batch.chunk(args.parts):
        ((model(rows) - rows).float().square().mean() / args.parts).backward()
    optimizer.step()
    optimizer.zero_grad()
