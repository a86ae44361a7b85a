"""Each guess is tried on real values by the probe, and the patched file must then agree in torch."""
# ruff: noqa: E501

import textwrap

import pytest
import torch

from outpace.diagnose.blocks import Tried
from outpace.diagnose.profile import Scene
from outpace.job.patch import patched
from outpace.patches import tested
from outpace.probe.locations import Locations
from outpace.probe.profiling.blocks import BlockTrials

HEAD = """import math

import torch
import torch.nn.functional as F
from torch import nn


def mean_without(rows, left_out):
    total = 0
    for number, row in enumerate(rows):
        if number == left_out:
            continue
        total = total + row
    return total / (len(rows) - 1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
        self.inner, self.pair = nn.Linear(8, 8), nn.Linear(16, 3)
        self.norms = nn.ModuleList(nn.BatchNorm1d(8) for _ in range(2))
        self.scratch = torch.zeros(4, 8)
        self.mlp = nn.Sequential(nn.Linear(16, 4), nn.Tanh())
        self.a, self.drop, self.width = nn.Parameter(torch.randn(16, 1)), nn.Dropout(0.5), 8

    def _pairs(self, h):
        n = h.size(0)
        both = torch.cat([h.repeat_interleave(n, dim=0), h.repeat(n, 1)], dim=1)
        return both.view(n, n, 2 * self.width)

    def forward(self, x):
"""


def layer(body):
    return HEAD + textwrap.indent(body.replace("; ", "\n"), " " * 8) + "\n"


def run(text, path, training):
    torch.manual_seed(0)
    exec(compile(text.lstrip("\ufeff"), str(path), "exec"), names := {})
    module = names["Layer"]().train(training)
    x = torch.randn(4, 6, 8, requires_grad=True)
    output = module(x)
    (output * torch.randn(output.shape)).sum().backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters()]
    return output, x.grad, gradients


def rewritten(text, name, folder):
    """Return the text with the first version that is equal, whatever its speed, or None."""
    first = HEAD.count("\n") + 1
    lines = [f"a.py:{number} forward" for number in range(first, text.count("\n") + 1)]
    marked = [at for at in lines if "# constant" in text.splitlines()[int(at[5:].split()[0]) - 1]]
    loops = [at for at in lines if "for " in text.splitlines()[int(at[5:].split()[0]) - 1]][:1]
    facts = {"loops": loops, "copies": lines, "constants": lines, "wholly_constant": marked}

    def try_blocks(blocks):
        where = Locations({"copy": None, "project": str(folder)})
        trials = BlockTrials(where, [block.model_dump() for block in blocks], torch.device("cpu"))
        try:
            run(text, folder / "a.py", training=True)
        finally:
            results = trials.report()["blocks"]
        for block, tried in zip(blocks, results, strict=True):
            for version, found in zip(block.versions, tried, strict=True):
                print(found["problem"], version.statements, sep="\n")
        return [
            [
                Tried(problem=each["problem"], saved_seconds=1 / (2 + n))
                for n, each in enumerate(tried)
            ]
            for tried in results
        ]

    crashes = []
    offered = tested.find({"a.py": text}, Scene(active=lines, **facts), try_blocks, crashes)
    assert not crashes
    found = [patch for patch in offered if patch.name == name]
    return patched({"a.py": text}, found)["a.py"] if found else None


PAIRS = "n = x.size(1); left = x.unsqueeze(1).repeat(1, n, 1, 1); right = torch.unsqueeze(x, 2); right = right.repeat(1, 1, n, 1)"
ROUTED = "x = x.view(-1, 8); gates, chosen = x[:, :6].topk(2); y = torch.zeros_like(x)"
# fmt: off
SAME = [
    ("batch_loops", "stacked_weights(self.heads)", "return torch.cat([head(x) for head in self.heads], dim=-1)"),
    ("batch_loops", "functional_call", "y = torch.zeros(4, 6, 8); for i in range(6):;     y[:, i, :] = self.heads[i](x[:, i, :]); return y"),
    ("batch_loops", ".sum(0)", "total = 0; for row in x:;     scores = row @ row.T;     total += scores.logsumexp(1).mean(); return total"),
    ("batch_loops", "movedim(0, 1)", "return torch.stack([x[:, t].norm(dim=-1) * t for t in range(x.size(1))], dim=1)"),
    ("batch_loops", "b.extend(", "a, b = [], []; for row, other in zip(x, x.flip(0)):;     a.append(row * other);     b.append(self.inner(row)); return torch.stack(a) + torch.stack(b)"),
    ("batch_loops", "all_i, all_j", "xs = [head(x) for head in self.heads]; ys = []; for i in range(5):;     for j in range(i + 1, 6):;         ys.append(xs[j][:, i] * xs[i][:, j]); return torch.stack(ys, 1)".replace("[head(x) for head in self.heads]", "list(map(lambda head: head(x), self.heads))")),
    ("batch_loops", "torch.arange(0 + 3 - 0)", "ys = []; for t in range(4):;     ys.append(x[:, t : t + 3].mean(1)); return torch.stack(ys)"),
    ("batch_loops", "y[:len(x), :len(x[0]), :len(centres)]", "centres = x.mean(1); y = torch.zeros(4, 6, 4); for a, rows in enumerate(x):;     for b, row in enumerate(rows):;         for c, centre in enumerate(centres):;             if a == c:;                 centre = mean_without(x[a], b);             y[a][b][c] = F.cosine_similarity(row, centre, dim=0); return y"),
    ("batch_loops", "torch.where(i < 2", "y = 0; for i in range(4):;     if i < 2:;         y = y + x[i].sin();     else:;         y = y + x[i].cos(); return y"),
    ("batch_loops", "randomness='different'", "return sum(self.drop(self.inner(row)) for row in x)"),
    ("batch_loops", "zip(range(6), ", "h = torch.zeros(4, 8); for t in range(6):;     step = x[:, t];     h = torch.tanh(self.inner(step) + self.heads[0](h)); return h"),
    ("batch_loops", "x.unbind(1)", "h = 0; ys = []; for t in range(6):;     h = h * x[:, t].sigmoid() + 1;     ys.append(h); return torch.stack(ys)"),
    ("batch_loops", "n += 1 * x.size(0)", "y, n = 0, 0; for i in range(0, x.size(0)):;     y = x[i].sum() + y;     n += 1; return y / n"),
    ("batch_loops", ".movedim(0, -1)", "y = torch.zeros(4, 6, 8); for i in range(8):;     y[..., i] = x[..., i].softmax(1); return y"),
    ("batch_loops", "if self.width else", "ys = []; for row in x:;     if self.width:;         ys += [row * 2];     else:;         ys += [row]; return torch.stack(ys)"),
    ("batch_loops", "torch.cat(y_parts, dim=0)", "y = torch.Tensor([]); for part in x.chunk(3):;     y = torch.cat([y, self.inner(part)], dim=0); return y"),
    ("batch_loops", "scratch_value", "y = 0; for i in range(6):;     self.scratch.data.copy_(torch.ones(8) * i);     y += torch.cat([x[:, i], self.scratch]).sin(); return y"),
    ("batch_loops", "torch.vmap(for_one_i", "shifts = list(torch.eye(8)); y = 0; for i in range(6):;     a = x[:, i // 2, :] + shifts[i];     for j in range(6):;         y = y + self.inner(a * x[:, j // 3, :] + shifts[j + 1]).relu(); return y"),
    ("batch_loops", "store_once(torch.Tensor.index_add_", f"{ROUTED}; for i, head in enumerate(self.heads):;     if not (chosen == i).any():;         continue;     rows, slot = torch.where(chosen == i);     y[rows] += head(x[rows]) * gates[rows, slot, None]; return y"),
    ("batch_loops", "store_once(torch.Tensor.index_add_", "y, chosen = torch.zeros_like(x), x[..., :6].topk(2).indices; for i, head in enumerate(self.heads):;     mask = (chosen == i).any(-1);     if mask.any():;         y[mask] += head(x[mask]); return y"),
    ("batch_loops", "store_once(torch.Tensor.index_copy_", f"{ROUTED}; first = chosen[:, 0]; for i, head in enumerate(self.heads):;     y[first == i] = head(x[first == i]); return y"),
    ("batch_loops", "x_part[None]", f"{ROUTED}; for i in range(6):;     head = self.heads[i];     rows, slot = torch.where(chosen == i);     y.index_add_(0, rows, head(x[None, rows].reshape(-1, 8))); return y"),
    ("batch_loops", "* scale[mask]", f"{ROUTED}; scale = x.cos(); for i, head in enumerate(self.heads):;     mask = chosen[:, 0] == i;     mask[mask.cumsum(0) > 2] = False;     h = head(x[mask]);     if scale is not None:;         h = h * scale[mask];     y[mask] += h; return y"),
    ("product_first", "self.a.split(", "h = x[0]; pairs = self._pairs(h); return torch.matmul(pairs, self.a).squeeze(2)"),
    ("product_first", "self.pair.bias", f"{PAIRS}; both = torch.cat([left, right], 3); return self.pair(both.view(4 * n * n, 16))"),
    ("product_first", "self.mlp[1:]", "row, column = torch.randint(6, (2, 30)); h = x[0]; return self.mlp(torch.cat([h[row], h[column]], dim=1))"),
    ("broadcast", "left = x.unsqueeze(1)\n", f"{PAIRS}; return (left - right).norm(dim=-1)"),
    ("broadcast", "low = -9.0\n", "low = -9.0 * torch.ones_like(x); return torch.where(x > 0, x, low)"),
    ("cache_constants", "lru_cache", "n = x.size(1); places = torch.arange(n)[:, None]  # constant; table = torch.zeros(n, self.width)  # constant; table[:, ::2] = torch.sin(places * math.pi / x.size(2))  # constant; return x + table"),
    ("cache_constants", "masked_fill(cached_", "n = x.size(1); return (x @ x.mT).masked_fill(torch.triu(torch.ones(n, n, device=x.device), 1).bool(), -9)"),
]
LEFT_ALONE = [
    ("batch_loops", "for head in self.heads:;     x = head(x); return x"),
    ("batch_loops", "ys = []; for row in x:;     ys.append(row[row > 0].sum()); return torch.stack(ys)"),
    ("batch_loops", "ys = []; for row in x:;     last = row * 2;     ys.append(last); return torch.stack(ys) + last"),
    ("batch_loops", "ys = []; for row in x:;     if row.sum() > 2:;         break;     ys.append(row); return x + sum(ys)"),
    ("batch_loops", "y = 0; for row in x:;     n = row.abs().sum();     if n > 0:;         y = y + row / n; return y"),
    ("batch_loops", "y = torch.zeros(4, 6, 8); for a, b in [(0, 1), (2, 3)]:;     y[a] += x[b]; return y"),
    ("batch_loops", "return torch.stack([norm(x[0]) for norm in self.norms])"),
    ("batch_loops", f"{ROUTED}; for i, head in enumerate(self.heads):;     rows = y[:, i] >= 0;     y[rows] += head(x[rows]); return y"),
    ("broadcast", "self.last = torch.zeros_like(x); return x"),
    # Moving the dropout out of the loop would give every step the same mask.
    ("batch_loops", "h = x; for t in range(6):;     h = (h + self.drop(x)).tanh(); return h"),
    ("product_first", f"{PAIRS}; both = torch.cat([left, right], 3); return self.pair(both) + both.sum()"),
    ("product_first", "return self.inner(torch.cat([x.repeat(2, 1, 1), x], 0))"),
    ("broadcast", "return x.repeat(1, 2, 1).cumsum(1)"),
    ("cache_constants", "table = torch.ones(4, 6, 8)  # constant; table *= x; return table"),
]
# fmt: on


@pytest.mark.parametrize(("name", "expected", "body"), SAME)
def test_a_rewrite_computes_the_same(name, expected, body, tmp_path):
    new = rewritten(layer(body), name, tmp_path)
    assert new and expected in new, new
    results = [run(text, tmp_path / "a.py", training=False) for text in (layer(body), new)]
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "body"), LEFT_ALONE)
def test_a_wrong_guess_is_not_offered(name, body, tmp_path):
    assert rewritten(layer(body), name, tmp_path) is None


def test_a_file_keeps_its_tabs_line_ends_and_comments(tmp_path):
    body = "total = 0; for row in x:;     # each sample alone;     total += row.square().sum(); return total"
    text = "\ufeff" + layer(body).replace("    ", "\t").replace("\n", "\r\n")
    new = rewritten(text, "batch_loops", tmp_path)
    assert "\t\t# each sample alone\r\n" in new
    assert ("    " in new, new.count("\n")) == (False, new.count("\r\n"))
    torch.testing.assert_close(*(run(each, tmp_path / "a.py", False) for each in (text, new)))
