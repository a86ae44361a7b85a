"""Checks of `outpace.techniques` that need real ranks. Each is an assertion."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from outpace.techniques import compression
from outpace.techniques.context_parallel import HeadwiseAttention

dist.init_process_group("gloo")
RANK = dist.get_rank()


def plain_attention(layer, x):
    def split(projection):
        return projection(x).unflatten(2, (-1, layer.head_width)).transpose(1, 2)

    def rotated(heads):
        half = layer.head_width // 2
        angles = torch.arange(x.shape[1])[:, None] * 10000.0 ** (-torch.arange(half) / half)
        turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    query, key, value = (
        rotated(split(layer.q_proj)),
        rotated(split(layer.k_proj)),
        split(layer.v_proj),
    )
    mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return layer.o_proj(mixed.transpose(1, 2).flatten(2))


def with_saved_bytes(call):
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.setdefault(t.data_ptr(), t.detach()) is None or t, lambda t: t
    ):
        output = call()
    return output, sum(tensor.nbytes for tensor in saved.values() if tensor.dim() > 2)


for kv_heads, at_once in ((8, 2), (4, 2), (2, 4), (1, 2), (4, 8)):
    torch.manual_seed(0)
    layer = HeadwiseAttention(32, 8, kv_heads=kv_heads, heads_at_once=at_once)
    x, pull = torch.randn(3, 12, 32, requires_grad=True), torch.randn(3, 12, 32)
    expected, plain_bytes = with_saved_bytes(lambda: plain_attention(layer, x))  # noqa: B023
    found, staged_bytes = with_saved_bytes(lambda: layer(x.chunk(2, 1)[RANK]))  # noqa: B023
    torch.testing.assert_close(found, expected.chunk(2, 1)[RANK])
    assert staged_bytes < plain_bytes / 2 / 1.5  # against one rank's half
    wanted = torch.autograd.grad(expected, [x, *layer.parameters()], pull)
    for own, whole in zip(
        torch.autograd.grad(found, [x, *layer.parameters()], pull.chunk(2, 1)[RANK]),
        wanted,
        strict=True,
    ):
        dist.all_reduce(own := own.contiguous())
        torch.testing.assert_close(own, whole, atol=1e-4, rtol=1e-4)


def train(kind):
    """Return the last loss, and the last update's bytes by the hook and by the collectives."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(31, 64), nn.Tanh(), nn.Linear(64, 8, bias=False))
    )
    teacher, optimizer = torch.randn(31, 8) / 6, torch.optim.Adam(model.parameters(), 3e-3)
    state = compression.EightBit()
    if kind == "eight":
        model.register_comm_hook(state, compression.eight_bit_hook)
    elif kind == "one":
        state = optimizer = compression.OneBitAdam(model.parameters(), 3e-3, warmup=20)
        model.register_comm_hook(optimizer, compression.one_bit_hook)
    torch.manual_seed(1 + RANK)
    for _ in range(200):
        before, on_the_wire[:] = state.bytes_sent, []
        rows = torch.randn(64, 31)
        optimizer.zero_grad()
        (loss := F.mse_loss(model(rows), rows @ teacher)).backward()
        optimizer.step()
    sent, copies = sum(on_the_wire), [torch.empty(64, 31) for _ in range(2)]
    all_gather(copies, model.module[0].weight.detach())
    assert torch.equal(*copies)
    return loss.item(), state.bytes_sent - before, sent


on_the_wire, all_to_all, all_gather = [], dist.all_to_all_single, dist.all_gather
dist.all_to_all_single = lambda out, sent, **more: (
    on_the_wire.append(sent.nbytes // 2),
    all_to_all(out, sent, **more),
)
dist.all_gather = lambda out, sent, **more: (
    on_the_wire.append(sent.nbytes),
    all_gather(out, sent, **more),
)
BLOCKS = 2560 // 256
plain, eight, one = train("plain"), train("eight"), train("one")
assert eight[1:] == (BLOCKS * (256 + 4),) * 2 and one[1:] == (BLOCKS * (32 + 4),) * 2, (eight, one)
assert plain[0] < 0.02 and eight[0] < 1.1 * plain[0] and one[0] < 2 * plain[0], (plain, eight, one)
dist.barrier()
os._exit(0)  # a gloo thread that frees a tensor while the interpreter shuts down aborts the process
