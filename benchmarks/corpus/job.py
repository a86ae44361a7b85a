"""A small language-model job with the features that real ones have.

The corpus's edits are made to this file.
"""

import argparse
import contextlib
import os
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--eval-every", type=int, default=100)
parser.add_argument("--save-every", type=int, default=100)
parser.add_argument("--resume", action="store_true")
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--experts", type=int, default=0)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--recompute", action="store_true")
parser.add_argument("--augment", action="store_true", help="crop each text at random")
parser.add_argument("--scaler", action="store_true")
parser.add_argument(
    "--closure", action="store_true", help="run the passes inside the step, as Lightning does"
)
parser.add_argument("--two-optimizers", action="store_true")
parser.add_argument("--bf16", action="store_true")
parser.add_argument(
    "--kernel-noise", action="store_true", help="round differently in every run, as GPU kernels do"
)
parser.add_argument(
    "--pretrained", action="store_true", help="start from the first layers of Pythia-14M"
)
args = parser.parse_args()

WIDTH, HIDDEN = (128, 512) if args.pretrained else (64, 128)
LAYERS, HEADS, CONTEXT, TOP_K = 2, 4, 48, 2
GLOBAL_BATCH, MICRO_BATCH = 16, 4
PAD = 0
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

if "RANK" in os.environ:
    dist.init_process_group("gloo")
rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
torch.manual_seed(0)
unseeded = torch.Generator()
unseeded.seed()


def through_float32(product):
    """Multiply bf16 values, add them in float32 and round once, as bf16 instructions do."""

    def kernel(*tensors, **options):
        dtype = tensors[0].dtype
        tensors = [tensor.float() if dtype == torch.bfloat16 else tensor for tensor in tensors]
        return product(*tensors, **options, out=tensors[0].new_empty(0)).to(dtype)

    return kernel


# Without bf16 instructions, torch's own bf16 products would make the corpus take days.
if args.bf16 and DEVICE == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
    kernels = torch.library.Library("aten", "IMPL")
    for name in ("mm", "addmm", "bmm"):
        kernels.impl(name, through_float32(getattr(torch.ops.aten, name).out), "CPU")


class Texts(Dataset):
    def __init__(self, lines):
        self.lines = lines

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        start = int(torch.randint(8, ())) if args.augment else 0
        return list(self.lines[index].encode()[start : start + 12 + index % 37])


def collate(texts):
    length = CONTEXT
    tokens = torch.tensor([text[:-1] + [PAD] * (length - len(text) + 1) for text in texts])
    labels = torch.tensor([text[1:] + [-100] * (length - len(text) + 1) for text in texts])
    return tokens, labels


class Linear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        if args.lora:
            self.lora_a = nn.Parameter(torch.randn(inputs, 4) / inputs**0.5)
            self.lora_b = nn.Parameter(torch.zeros(4, outputs))

    def forward(self, x):
        y = super().forward(x)
        if args.kernel_noise:  # another order of summation, before the result is rounded
            y = (y * (1 + 2.0**-9 * torch.randn(y.shape, generator=unseeded).to(DEVICE))).to(
                y.dtype
            )
        return y + x @ self.lora_a @ self.lora_b if args.lora else y


def mlp():
    return nn.Sequential(Linear(WIDTH, HIDDEN), nn.GELU(), Linear(HIDDEN, WIDTH))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, args.experts, bias=False)
        self.experts = nn.ModuleList(mlp() for _ in range(args.experts))

    def forward(self, x):
        flat = x.flatten(0, 1)
        scores = self.router(flat).float().softmax(-1)
        gates, chosen = scores.topk(TOP_K)
        load = F.one_hot(chosen, args.experts).float().mean((0, 1))
        self.balance = args.experts * (load * scores.mean(0)).sum()
        out = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows, slots = (chosen == number).nonzero(as_tuple=True)
            out = out.index_add(0, rows, gates[rows, slots, None] * expert(flat[rows]))
        return out.view_as(x)


def rotated(x, mask):
    """Apply Pythia's rotary positions to 8 features of each head.

    A token's position is the number of those that it sees.
    """
    angles = mask.sum(-1, keepdim=True) * 10.0 ** -torch.arange(4, device=DEVICE)
    a, b, rest = x[..., :4], x[..., 4:8], x[..., 8:]
    return torch.cat(
        [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], -1
    ).to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = Linear(WIDTH, 3 * WIDTH), Linear(WIDTH, WIDTH)
        self.mlp = Mixture() if args.experts else mlp()
        self.drop = nn.Dropout(args.dropout)

    def attend(self, q, k, v, mask):
        scores = (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5).masked_fill(~mask, float("-inf"))
        return self.drop(scores.softmax(-1)) @ v

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if args.pretrained:
            q, k = rotated(q, mask), rotated(k, mask)
        attended = x + self.drop(self.out(self.attend(q, k, v, mask).transpose(1, 2).flatten(2)))
        return attended + self.drop(self.mlp(self.norm2(x if args.pretrained else attended)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.position = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(WIDTH), Linear(WIDTH, 256)

    def forward(self, tokens, labels, position_ids=None):
        length = tokens.shape[1]
        mask = torch.ones(length, length, device=DEVICE, dtype=torch.bool).tril()
        positions = torch.arange(length, device=DEVICE) if position_ids is None else position_ids
        x = self.embedding(tokens) + self.position(positions)
        for block in self.blocks:
            x = (
                checkpoint(block, x, mask, use_reentrant=False)
                if args.recompute
                else block(x, mask)
            )
        logits = self.head(self.norm(x))
        loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        if args.experts:
            loss = loss + 0.02 * (labels != -100).sum() * sum(
                block.mlp.balance for block in self.blocks
            )
        return loss


def load_pretrained(model):
    """Load the first layers of Pythia-14M.

    Each byte gets the embedding of the token for that character, and each expert the layer's one
    MLP.
    """
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    stored = load_file(hf_hub_download("EleutherAI/pythia-14m", "model.safetensors"))

    def load(module, name):
        for kind in ("weight", "bias"):
            values = stored[f"gpt_neox.{name}.{kind}"]
            if name.endswith("query_key_value"):  # stored head by head
                values = values.unflatten(0, (HEADS, 3, -1)).transpose(0, 1).flatten(0, 2)
            getattr(module, kind).data.copy_(values)

    tokens = [byte - 31 if 33 <= byte < 127 else 209 for byte in range(256)]  # 209 is the space
    model.embedding.weight.data.copy_(stored["gpt_neox.embed_in.weight"][tokens])
    model.head.weight.data.copy_(stored["embed_out.weight"][tokens])
    model.position.weight.data.zero_()
    load(model.norm, "final_layer_norm")
    for number, block in enumerate(model.blocks):
        parts = [(block.norm1, "input_layernorm"), (block.norm2, "post_attention_layernorm")]
        parts += [(block.qkv, "attention.query_key_value"), (block.out, "attention.dense")]
        for layers in block.mlp.experts if args.experts else [block.mlp]:
            parts += [(layers[-3], "mlp.dense_h_to_4h"), (layers[-1], "mlp.dense_4h_to_h")]
        for module, name in parts:
            load(module, f"layers.{number}.{name}")


lines = [
    line.strip() for text in topics.values() for line in text.splitlines() if len(line.strip()) > 60
]
held_out = [part.to(DEVICE) for part in collate([list(line.encode()[:40]) for line in lines[:8]])]
dataset = Texts(lines[8:][: 104 * ranks][rank::ranks])
order = torch.Generator().manual_seed(1)
loader = DataLoader(dataset, GLOBAL_BATCH, shuffle=True, generator=order, collate_fn=collate)

raw_model = Model().to(DEVICE)
if args.pretrained:
    load_pretrained(raw_model)
for name, parameter in raw_model.named_parameters():
    parameter.requires_grad = "lora" in name or not args.lora
trained = [parameter for parameter in raw_model.parameters() if parameter.requires_grad]
by_sgd = [parameter for parameter in trained if args.two_optimizers and parameter.dim() == 1]
by_adam = [parameter for parameter in trained if not (args.two_optimizers and parameter.dim() == 1)]
optimizer = torch.optim.AdamW(by_adam, lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1)
optimizers = [optimizer, torch.optim.SGD(by_sgd, lr=0.05, momentum=0.9)] if by_sgd else [optimizer]
scaler = torch.amp.GradScaler(DEVICE, init_scale=1024.0, enabled=args.scaler)
step = 0
if args.resume:
    state = torch.load("state.pt")
    raw_model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
model = nn.parallel.DistributedDataParallel(raw_model) if ranks > 1 else raw_model


def passes(tokens, labels):
    total = (labels != -100).sum()
    parts = list(zip(tokens.split(MICRO_BATCH), labels.split(MICRO_BATCH), strict=True))
    for number, (x, y) in enumerate(parts):  # noqa: B007
        with contextlib.nullcontext(), torch.autocast(DEVICE, torch.bfloat16, enabled=args.bf16):
            loss = model(x, y) / total
            scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(trained, 0.5)


def evaluate():
    model.eval()
    with torch.no_grad():
        print("held-out loss", raw_model(*held_out).item())
    model.train()


started = time.perf_counter()
while step < args.steps:
    for tokens, labels in loader:
        tokens, labels = tokens.to(DEVICE), labels.to(DEVICE)
        optimizer.param_groups[0]["lr"] = 1e-3 * min(1.0, step / 4)
        if args.closure:
            optimizer.step(lambda batch=(tokens, labels): passes(*batch))
        else:
            passes(tokens, labels)
            for each in optimizers:
                scaler.step(each)
        scaler.update()
        model.zero_grad()
        step += 1
        if step % args.eval_every == 0:
            evaluate()
        if step % args.save_every == 0 and rank == 0:
            torch.save(
                {
                    "model": raw_model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "step": step,
                },
                "state.pt",
            )
        if step == args.steps:
            break
print(f"{time.perf_counter() - started:.2f} s")
