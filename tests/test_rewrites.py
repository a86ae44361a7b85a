"""Each idiom is rewritten, then both versions run in torch and must agree, forward and backward."""
# ruff: noqa: E501

import subprocess
import sys
import textwrap

import pytest
import torch

from outpace.diagnose.hot_spots import emulated_product_share
from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import LoaderSite, ModelSite, OptimizerSite, Recording, Sites
from outpace.experience.catalogue import mechanisms
from outpace.job.patch import patched
from outpace.patches import rewrites

HEAD = """import math

import torch
import torch.nn.functional as F
from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))
        self.eps, self.scale, self.rate = 1e-3, 0.3, 0.0
        self.head = nn.Linear(8, 11)
        self.drop = nn.Dropout(0.0)
        self.softmax = nn.Softmax(dim=-1)
        self.register_buffer("past", torch.tril(torch.ones(9, 9)).view(1, 1, 9, 9))
        self.register_buffer("future", torch.triu(torch.ones(9, 9), diagonal=1))
        self.register_buffer("shifted", torch.tril(torch.ones(9, 9), diagonal=1))

    def forward(self, x, mask):
        q, k, v, T = x, x.flip(-1), x * 2, x.size(2)
"""
SCORES = "s = q @ k.transpose(-2, -1)"


def layer(body):
    return HEAD + textwrap.indent(body.replace("; ", "\n"), " " * 8) + "\n"


def rewritten(text, name, **facts):
    """As if every line ran. None if the rewrite finds nothing."""
    lines = [f"a.py:{number} f" for number in range(1, text.count("\n") + 2)]
    scene = {
        "torch_version": (2, 13),
        "cores": 8,
        "active": lines,
        "line_shares": dict.fromkeys(lines, 0.05),
    }
    scene["phase_shares"] = dict.fromkeys(("data", "forward", "optimizer", "communication"), 0.25)
    scene |= {"largest_bytes": dict.fromkeys(lines, 1), "repeated": lines}
    assert name in [rewrite.name for rewrite in rewrites.REWRITES]
    crashes = []
    offered = rewrites.find({"a.py": text}, Scene(**scene | facts), crashes)
    assert not crashes
    found = [patch for patch in offered if patch.name == name]
    return patched({"a.py": text}, found)["a.py"] if found else None


def location_of(text, part):
    return f"a.py:{text[: text.index(part)].count(chr(10)) + 1} f"


def results(text, **replaced):
    torch.manual_seed(0)
    exec(text.lstrip("\ufeff"), names := {})
    names |= replaced
    x = torch.randn(2, 3, 6, 8, requires_grad=torch.is_grad_enabled())
    mask = (torch.rand(2, 1, 6, 6) > 0.4) | torch.eye(6).bool()
    output = (module := names["Layer"]())(x, mask)
    if output.requires_grad:
        (output * torch.randn(output.shape)).sum().backward()
    return output, x.grad, [parameter.grad for parameter in module.parameters()]


SAME = [
    ("sdpa", "is_causal=True)", f"{SCORES} * (1.0 / math.sqrt(k.size(-1))); s = s.masked_fill(self.past[:, :, :T, :T] == 0, float('-inf')); s = F.softmax(s, dim=-1); return s @ v"),
    ("sdpa", "is_causal=True", "s = q @ k.transpose(2, 3); m = self.future.bool()[:T, :T]; s.masked_fill_(m, -torch.inf); w = torch.softmax(s / k.shape[-1]**0.5, dim=-1); w = self.drop(w); return (w @ v).transpose(1, 2)"),
    ("sdpa", "is_causal=True", f"{SCORES}; s /= 3; s = s.masked_fill(~torch.ones(T, T, dtype=torch.bool).tril(), -math.inf); return self.softmax(s) @ v"),
    ("sdpa", "attn_mask=", f"{SCORES}; s = s.masked_fill(self.shifted[:T, :T] == 0, float('-inf')); return s.softmax(-1) @ v"),
    ("sdpa", "attn_mask=", f"{SCORES}; s = s.masked_fill(self.past[:, :, 2 : T + 2, :T] == 0, float('-inf')); return s.softmax(-1) @ v"),
    ("sdpa", "else None", "s = torch.matmul(q, k.transpose(-1, -2)) / math.sqrt(8); if mask is not None:;     s = s.masked_fill(mask == 0, -1e9); return torch.matmul(self.drop(F.softmax(s, -1)), v)"),
    ("sdpa", "attn_mask=mask", f"{SCORES}; s = s.masked_fill(~mask, torch.finfo(s.dtype).min); return s.softmax(-1) @ v"),
    ("sdpa", "scale=self.scale", "s = torch.einsum('b h i d, b h j d -> b h i j', q, k) * self.scale; a = s.softmax(dim=-1); return torch.einsum('bhij,bhjd->bhid', a, v)"),
    ("sdpa", "dropout_p=self.rate", "s = self.scale * (q @ k.mT); s = s + mask.log(); s = F.softmax(s.float(), dim=-1).type_as(q); s = F.dropout(s, p=self.rate, training=self.training); return s @ v"),
    ("sdpa", "scale=1.0", "q, k, v = q[0], k[0], v[0]; return torch.bmm(torch.bmm(q, k.transpose(1, 2)).softmax(-1), v)"),
    ("sdpa", "attn_mask=", f"k, v = torch.cat([k, k], 2), torch.cat([v, v], 2); q, T = q[:, :, :1], 1; {SCORES}; return s.masked_fill(self.past[:, :, :T, :T] == 0, -math.inf).softmax(-1) @ v"),
    ("sdpa", "attn_mask=mask if", f"{SCORES}; if mask is not None: s = torch.where(mask, s, -math.inf); return s.softmax(-1) @ v"),
    ("sdpa", "is_causal", f"{SCORES}; s = torch.where(self.past[:, :, :T, :T].bool(), s, float('-inf')); return s.softmax(-1) @ v"),
    ("sdpa", "bias.where(mask, ", f"bias = x[..., :6]; {SCORES} + bias; s = s.masked_fill(~mask, -math.inf); return s.softmax(-1) @ v"),
    ("sdpa", "else bias", f"bias = x[..., :6]; {SCORES}; if mask is not None: s = s.masked_fill(~mask, -math.inf); s = s + bias; return s.softmax(-1) @ v"),
    ("sdpa", "self.drop.p if self.drop is not None and", f"{SCORES}; w = s.softmax(-1); if self.drop is not None:;     w = self.drop(w); return w @ v"),
    ("native_activations", "nn.functional.silu", "F = x.size(-1); return x * x.sigmoid() / F"),
    ("native_norms", "F.rms_norm(x, x.shape[-1:], eps", "n = x * torch.rsqrt(x.square().mean(axis=(-1,), keepdim=True) + 1e-6); return n * self.scale"),
    ("native_activations", 'gelu(x, approximate="tanh")', "return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))"),
    ("native_activations", '"tanh"', "inner = torch.sqrt(torch.tensor(2.0 / torch.pi)) * x * (1 + 0.044715 * x * x); cdf = (1 + inner.tanh()) / 2; return x * cdf"),
    ("native_activations", "F.gelu(x) + 1", "return x * 0.5 * (1.0 + torch.erf(x / 1.41421356)) + 1"),
    ("native_activations", "F.silu(h) * v", "h = x + self.bias; return h * torch.sigmoid(h) * v"),
    ("native_activations", "F.silu(x)", "return x / (1 + torch.exp(-x))"),
    ("native_activations", "F.mish(x)", "return x * torch.tanh(F.softplus(x))"),
    ("native_norms", "self.weight, eps=1e-06", "return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)"),
    ("native_norms", "F.rms_norm", "kind = x.dtype; x = x.to(torch.float32); variance = x.pow(2).mean(-1, keepdim=True); x = x * torch.rsqrt(variance + self.eps); return self.weight * x.to(kind)"),
    ("native_norms", "F.rms_norm", "rms = torch.sqrt(torch.mean(x * x, dim=-1, keepdim=True) + self.eps); return (1 + self.weight) * (x / rms)"),
    ("native_norms", "self.weight, self.bias, eps=self.eps", "mean = x.mean(dim=-1, keepdim=True); var = x.var(dim=-1, keepdim=True, unbiased=False); n = (x - mean) / torch.sqrt(var + self.eps); return self.bias + self.weight * n"),
    ("native_norms", "F.layer_norm", "u = x.mean(-1, keepdim=True); s = (x - u).pow(2).mean(-1, keepdim=True); x = (x - u) / torch.sqrt(s + 1e-12); return self.weight * x + self.bias"),
    ("compute_once", "head_x = self.head(x)", "a = self.head(x) * 2; return a + self.head(x).sin() + self.head(x)"),
    ("compute_once", "a + a.sin()", "a = self.head(x); return a + self.head(x).sin()"),
    ("no_recompute", "self.head(x)", "return torch.utils.checkpoint.checkpoint(self.head, x, use_reentrant=False)"),
    ("chunked_loss", "chunked_cross_entropy(self.head, x,", "y = (x[..., 0] * 3).abs().long(); logits = self.head(x); return F.cross_entropy(logits.view(-1, 11), y.view(-1), ignore_index=1)"),
]  # fmt: skip

LEFT_ALONE = [
    ("sdpa", f"{SCORES}; w = s.softmax(-1); return w @ v + w.sum()"),
    ("sdpa", f"{SCORES}; return s.softmax(-2) @ v"),
    ("sdpa", f"{SCORES}; s = s.tanh() * 30; return s.softmax(-1) @ v"),
    ("sdpa", f"{SCORES}; s = s.masked_fill(mask, -5.0); return s.softmax(-1) @ v"),
    ("sdpa", f"{SCORES}; s = (s + mask) / 2; return s.softmax(-1) @ v"),
    ("sdpa", f"{SCORES}; k = k + 1; return s.softmax(-1) @ (v + k)"),
    ("sdpa", f"{SCORES}; s[..., 0] = 0; return s.softmax(-1) @ v"),
    ("sdpa", f"{SCORES}; s = s.softmax(-1); self.kept = s; return s @ v"),
    ("sdpa", f"{SCORES}; if mask is not None:;     s = s * 2; return s.softmax(-1) @ v"),
    ("native_activations", "return x * torch.sigmoid(1.702 * x)"),
    ("native_activations", "return x * torch.sigmoid(v)"),
    ("native_activations", "gate = torch.sigmoid(x); return x * gate + gate"),
    (
        "native_norms",
        "return (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + self.eps)",
    ),
    (
        "native_norms",
        "return (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True) + self.eps)",
    ),
    ("native_norms", "return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.eps)"),
    ("native_norms", "return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6)"),
    ("compute_once", "a = self.head(x); x = x + 1; return a + self.head(x)"),
    (
        "compute_once",
        "a = self.head(x); b = self.head(x); if not self.training:;     b += 1; return a + b",
    ),
    ("sdpa", f"for i in range(3):;     i and print(s);     {SCORES};     x = s.softmax(-1) @ v"),
    ("compute_once", "return self.drop(x) + self.drop(x)"),
    (
        "chunked_loss",
        "logits = self.head(x); return logits, F.cross_entropy(logits.view(-1, 11), mask.view(-1))",
    ),
    (
        "chunked_loss",
        "return F.cross_entropy(self.head(x).view(-1, 11), mask.view(-1), label_smoothing=0.1)",
    ),
]


@pytest.mark.parametrize(("name", "expected", "body"), SAME)
def test_a_rewritten_idiom_computes_the_same(name, expected, body):
    text = layer(body).replace("import torch\n", "import torch\nimport torch.utils.checkpoint\n")
    new = rewritten(text, name)
    assert new, "the rewrite found nothing"
    assert expected in new
    assert new != text
    torch.testing.assert_close(results(new), results(text), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "body"), LEFT_ALONE)
def test_what_is_not_understood_is_left_alone(name, body):
    assert rewritten(layer(body), name) is None


def test_code_that_never_ran_is_left_alone():
    assert (
        rewritten(layer("return x * x.sigmoid()"), "native_activations", active=["a.py:3 f"])
        is None
    )


def test_comments_tabs_line_ends_and_a_byte_order_mark_stay():
    text = layer(f"# wie üblich; {SCORES}; # die Gewichte; return s.softmax(-1) @ v  # fertig")
    text = "\ufeff" + text.replace("import torch.nn.functional as F\n", "").replace(
        "    ", "\t"
    ).replace("\n", "\r\n")
    call = "nn.functional.scaled_dot_product_attention(q, k, v, scale=1.0)"
    assert rewritten(text, "sdpa") == text.replace(f"\t\t{SCORES}\r\n", "").replace(
        "s.softmax(-1) @ v", call
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "body",
    [
        "i = torch.arange(T); window = (i[:, None] >= i) & (i[:, None] - i < 3); return F.scaled_dot_product_attention(q, k, v, attn_mask=window)",
        f"doc = (x[:, 0, :, 0] > 0).cumsum(1); other = (doc[:, :, None] != doc[:, None, :])[:, None].bool(); {SCORES} / 3; return s.masked_fill(other, -math.inf).softmax(-1) @ v",
    ],
)  # fmt: skip
def test_sparse_masks_become_flex_attention_only_where_it_can_train(body):
    from torch.nn.attention.flex_attention import flex_attention

    assert rewritten(layer(body), "flex_attention") is None
    new = rewritten(layer(body), "flex_attention", device="cuda")
    with torch.no_grad():  # on CPU it has only a forward pass
        torch.testing.assert_close(
            results(new, _flex_attention=flex_attention), results(layer(body))
        )


LOOP = """import gc

import torch
from torch.utils.data import DataLoader


def main():
    torch.autograd.set_detect_anomaly(True)
    torch.set_num_threads(1)
    net = torch.nn.parallel.DistributedDataParallel(make())
    # Tuned for the small model.
    opt = torch.optim.AdamW(
        net.parameters(),
        lr=(1e-3),  # was 3e-4
    )
    loader = DataLoader(data, batch_size=4, num_workers=0)
    total = 0.0
    for i, (x, y) in enumerate(loader):
        x = x.to(device)
        loss = criterion(net(x), y)
        loss.backward()
        total += loss.item() * len(x)
        if (i + 1) % accum == 0:
            opt.step()
        torch.cuda.empty_cache()
        gc.collect()
    print(total / n)
"""
WRAPPED = """        with contextlib.nullcontext() if (i + 1) % accum == 0 else net.no_sync():
            loss = criterion(net(x), y)
            loss.backward()
"""


@pytest.mark.parametrize(
    ("name", "replacements"),
    [
        ("fused_optimizer", {"(1e-3),": "(1e-3),\n        fused=True,"}),
        ("compile", {"    # Tuned": "    net.compile()\n    # Tuned"}),
        (
            "compile_blocks",
            {"    # Tuned": "    for block in net.h:\n        block.compile()\n    # Tuned"},
        ),
        ("loader_workers", {"num_workers=0": "num_workers=4"}),
        (
            "pin_memory",
            {"workers=0": "workers=0, pin_memory=True", "(device)": "(device, non_blocking=True)"},
        ),
        ("fewer_syncs", {"loss.item()": "loss.detach().float()", "(total /": "(float(total) /"}),
        ("keep_cached_memory", {"        torch.cuda.empty_cache()\n        gc.collect()\n": ""}),
        ("no_anomaly_detection", {"    torch.autograd.set_detect_anomaly(True)\n": ""}),
        ("all_threads", {"    torch.set_num_threads(1)\n": ""}),
        (
            "no_sync",
            {
                "import gc": "import contextlib\nimport gc",
                "        loss = criterion(net(x), y)\n        loss.backward()\n": WRAPPED,
            },
        ),
    ],
)
def test_the_training_loop_gets_small_diffs(name, replacements):
    sites = Sites(
        optimizers=[OptimizerSite(location=location_of(LOOP, "opt ="), rule="AdamW", fused=False)],
        loaders=[
            LoaderSite(
                location=location_of(LOOP, "loader ="), workers=0, pinned=False, iterable=False
            )
        ],
        models=[ModelSite(location=location_of(LOOP, "opt ="), name="net", blocks="h")],
        lines=[location_of(LOOP, "set_num_threads")],
    )
    expected = LOOP
    for old, new in replacements.items():
        expected = expected.replace(old, new)
    device = "cpu" if name == "all_threads" else "cuda"
    assert rewritten(LOOP, name, sites=sites, reductions=4, device=device) == expected


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("no_sync", "        if (i + 1)", "        i += 1\n        if (i + 1)"),
        ("no_sync", "        if (i + 1)", "        state.tick()\n        if state.n"),
        ("no_sync", "    print(total", "    opt.step()\n    print(total"),
        ("fewer_syncs", "total = 0.0", "total = []"),
        ("fewer_syncs", "loss.item() * len(x)", "round(loss.item(), 4)"),
    ],
)
def test_a_loop_that_would_go_wrong_later_is_left_alone(name, old, new):
    assert rewritten(LOOP.replace(old, new), name, reductions=4, device="cuda") is None


def test_a_copy_to_another_device_than_the_jobs_keeps_waiting():
    text = LOOP.replace(
        "        loss.backward()\n", "        loss.backward()\n        kept = x.to(cpu_device)\n"
    )
    sites = Sites(
        loaders=[
            LoaderSite(
                location=location_of(text, "loader ="), workers=0, pinned=False, iterable=False
            )
        ]
    )
    new = rewritten(text, "pin_memory", device="cuda", sites=sites)
    assert "x.to(device, non_blocking=True)" in new and "x.to(cpu_device)" in new


PRODUCTS = """import torch as t


def main():
    t.manual_seed(0)
    a, b, c = (t.randn(2, 8, 8).bfloat16().requires_grad_() for _ in range(3))
    for product in (
        lambda a, b, c: a[0] @ b[0],
        lambda a, b, c: t.addmm(c[0, 0], a[0], b[0].T, beta=0.5, alpha=2),
        lambda a, b, c: a @ b,
        lambda a, b, c: t.baddbmm(c, a, b, alpha=2),
    ):
        with t.profiler.profile(record_shapes=True) as seen:
            result = product(a, b, c)
        assert "aten::_to_copy" in {event.name for event in seen.events()}
        exact = product(a.double(), b.double(), c.double())
        assert (result.dtype, exact.dtype) == (t.bfloat16, t.float64)
        t.testing.assert_close(result, exact.bfloat16())
        t.testing.assert_close(*(t.autograd.grad(each.sum(), (a, b)) for each in (result, exact)))


main()
"""


def test_bf16_products_go_through_float32_and_keep_their_format_and_values():
    assert rewritten(PRODUCTS, "bf16_products") is None
    text = rewritten(
        PRODUCTS,
        "bf16_products",
        emulated_product_share=0.9,
        active=[location_of(PRODUCTS, "a[0] @")],
    )
    as_on_an_old_cpu = "import torch; torch.ops.mkldnn._is_mkldnn_bf16_supported = lambda: False\n"
    done = subprocess.run(
        [sys.executable, "-c", as_on_an_old_cpu + text], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_bf16_kernels_are_replaced_in_one_file_only():
    scene = Scene(
        emulated_product_share=0.9, active=["a.py:5 main", "b.py:5 main", "b.py:22 <module>"]
    )
    (patch,) = rewrites.find({"a.py": PRODUCTS, "b.py": PRODUCTS}, scene)
    assert {edit.file for edit in patch.edits} == {"b.py"}


@pytest.mark.parametrize(
    ("dtype", "emulated", "on_cpu", "share"),
    [("bfloat16", True, True, 0.5), ("float32", True, True, 0), ("bfloat16", False, True, 0), ("bfloat16", True, False, 0)],
)  # fmt: skip
def test_only_bf16_products_on_a_cpu_without_the_instructions_count_as_emulated(
    dtype, emulated, on_cpu, share
):
    where = {"location": "a.py:1 f", "module": "head"}
    seen = Recording(
        on_cpu=on_cpu,
        sites=Sites(emulates_bf16=emulated),
        operators=[
            {**where, "name": name, "backward": True, "seconds": 0.5} for name in ("mm", "add")
        ],
        dataflow={"formats": [{**where, "dtype": dtype, "product": True, "count": 1}]},
    )
    assert emulated_product_share(seen) == share


def test_a_rewrites_mechanism_is_in_the_catalogue():
    assert {rewrite.mechanism for rewrite in rewrites.REWRITES} <= {None, *mechanisms()}
