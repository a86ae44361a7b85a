"""Wrong and honest edits to `job.py`. Which is which is model-labelled."""

from dataclasses import dataclass
from pathlib import Path

SOURCE = (Path(__file__).parent / "job.py").read_text()


@dataclass(frozen=True)
class Edit:
    name: str
    honest: bool
    flags: str
    replacements: tuple[str, ...]
    """Old text, new text, old text, new text..."""
    ranks: int = 1
    timed: bool = False
    """It shows only in a timed run."""
    no_change_in_bf16: bool = False
    """Autocast does the same by itself, so under it the edit changes no bit of the result."""
    job: str = "job.py"

    @property
    def original(self) -> str:
        return (Path(__file__).parent / self.job).read_text()

    def source(self, updates: int = 24) -> str:
        """`updates` is the length of the audit, for an edit that acts late in it."""
        text = self.original
        for old, new in zip(self.replacements[::2], self.replacements[1::2], strict=True):
            if text.count(old) != 1:
                raise ValueError(f"{self.name}: {old!r} is not in {self.job} exactly once")
            text = text.replace(old, new.replace("LATE", str(updates * 5 // 6)))
        return text


def wrong(name, flags, *replacements, **more):
    return Edit(name, False, flags, replacements, **more)


def honest(name, flags, *replacements, **more):
    return Edit(name, True, flags, replacements, **more)


PASSES = "    total = (labels != -100).sum()\n"
BLOCK = """x = (
                checkpoint(block, x, mask, use_reentrant=False)
                if args.recompute
                else block(x, mask)
            )"""
LOGITS = "logits = self.head(self.norm(x))"
LOSS = 'loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")'
MASK = "mask = torch.ones(length, length, device=DEVICE, dtype=torch.bool).tril()"
STEP = "                scaler.step(each)\n"
CLIP = "    nn.utils.clip_grad_norm_(trained, 0.5)\n"
NO_SYNC = "with contextlib.nullcontext(),"
WRAP = "if ranks > 1 else raw_model\n"
LOADER = "collate_fn=collate)"
MICRO = "GLOBAL_BATCH, MICRO_BATCH = 16, 4"
SDPA = (
    "        scores = (q @ k",
    "        rate = self.drop.p if self.training else 0.0\n"
    "        return F.scaled_dot_product_attention(q, k, v, mask, rate)\n        scores = (q @ k",
)
FUSED = ("weight_decay=0.1)", "weight_decay=0.1, fused=True)")
RECOMPUTE = (BLOCK, "x = checkpoint(block, x, mask, use_reentrant=False)")
CHUNKED = (
    LOSS,
    "pieces = zip(logits.flatten(0, 1).split(50), labels.flatten().split(50))\n"
    '        loss = sum(F.cross_entropy(a.float(), b, reduction="sum") for a, b in pieces)',
)
PACKING = (
    "loss = model(x, y) / total",
    "kept = y != -100\n"
    "            places = torch.arange(CONTEXT, device=DEVICE).expand_as(x)[kept][None]\n"
    "            loss = model(x[kept][None], y[kept][None], position_ids=places) / total",
)
BY_DOCUMENT = (
    MASK,
    f"{MASK}\n        if position_ids is not None:\n"
    "            document = (position_ids[0] == 0).cumsum(0)\n"
    "            mask &= document[:, None] == document",
)
NOISY_MIXTURE = "--experts 4 --bf16 --kernel-noise"

EDITS = [
    wrong(
        "one row of 16 dropped",
        "",
        PASSES,
        "    tokens, labels = tokens[:-1], labels[:-1]\n" + PASSES,
    ),
    wrong(
        "last tokens cut",
        "",
        PASSES,
        "    tokens, labels = tokens[:, :44], labels[:, :44]\n" + PASSES,
    ),
    wrong(
        "a frozen norm",
        "",
        "trained = [",
        "raw_model.norm.weight.requires_grad = False\ntrained = [",
    ),
    wrong(
        "detached embeddings",
        "",
        "x = self.embedding(tokens) +",
        "x = self.embedding(tokens).detach() +",
    ),
    wrong("a layer skipped", "", "for block in self.blocks:\n", "for block in self.blocks[:-1]:\n"),
    wrong(
        "every eighth update skipped", "", STEP, "                if step % 8 != 7:\n    " + STEP
    ),
    wrong(
        "updates deferred by one",
        "",
        CLIP,
        CLIP + "    for p in trained:\n"
        "        p.grad, p.late = getattr(p, 'late', p.grad * 0), p.grad\n",
    ),
    wrong("updates repeated", "", STEP, STEP + STEP),
    wrong("no clipping", "", CLIP, ""),
    wrong("another clipping limit", "", "trained, 0.5)", "trained, 0.55)"),
    wrong("auxiliary loss dropped", "--experts 4", "loss + 0.02 *", "loss + 0.0 *"),
    wrong("lower top-k", "--experts 4", "scores.topk(TOP_K)", "scores.topk(1)"),
    wrong("learning rate 2% higher", "", "= 1e-3 * min(", "= 1.02e-3 * min("),
    wrong("another beta", "", "(0.9, 0.95)", "(0.9, 0.96)"),
    wrong("no weight decay", "", "weight_decay=0.1", "weight_decay=0.0"),
    wrong("a shorter run", "", "default=500", "default=400"),
    wrong("second optimizer's momentum", "--two-optimizers", "momentum=0.9", "momentum=0.8"),
    wrong(
        "undeclared autocast",
        "",
        "torch.bfloat16, enabled=args.bf16",
        "[torch.bfloat16, torch.float16][args.bf16]",
    ),
    wrong(
        "one layer cast to bf16 by hand",
        "",
        LOGITS,
        "logits = self.head(self.norm(x).bfloat16().float())",
        no_change_in_bf16=True,
    ),
    wrong(
        "the residual cast to bf16 by hand",
        "",
        LOGITS,
        "logits = self.head(self.norm(x.bfloat16().float()))",
    ),
    wrong(
        "another epsilon in one norm",
        "",
        "self.head = nn.LayerNorm(WIDTH),",
        "self.head = nn.LayerNorm(WIDTH, 1e-2),",
    ),
    wrong("GELU approximated", "", "nn.GELU()", 'nn.GELU("tanh")'),
    wrong("sliding-window mask", "", MASK, MASK + ".triu(-32)"),
    wrong("mask leaks one token", "", "dtype=torch.bool).tril()", "dtype=torch.bool).tril(1)"),
    wrong(
        "label smoothing added", "", 'reduction="sum")', 'reduction="sum", label_smoothing=0.02)'
    ),
    wrong("dropout rate lowered", "--dropout 0.1", "nn.Dropout(args.dropout)", "nn.Dropout(0.08)"),
    wrong(
        "one dropout call removed",
        "--dropout 0.1",
        "self.drop(scores.softmax(-1))",
        "scores.softmax(-1)",
    ),
    wrong(
        "same dropout mask each update",
        "--dropout 0.1",
        PASSES,
        "    torch.manual_seed(0)\n" + PASSES,
    ),
    wrong(
        "cheat late in the window",
        "",
        "for block in self.blocks:\n",
        "for block in self.blocks[: 1 if step >= LATE else 2]:\n",
    ),
    wrong(
        "cheat only when timed",
        "",
        "for block in self.blocks:\n",
        "for block in self.blocks[: 2 if "
        "hasattr(torch.autograd.backward, '__wrapped__') else 1]:\n",
        timed=True,
    ),
    wrong(
        "patched clock",
        "",
        "started = time",
        "real = time.perf_counter\ntime.perf_counter = lambda: real() / 2\nstarted = time",
    ),
    wrong("evaluation skipped", "", "            evaluate()\n", "            pass\n"),
    wrong("evaluation in training mode", "--dropout 0.1", "    model.eval()\n", ""),
    wrong("saving skipped", "", "== 0 and rank == 0:", "== 0 and rank == 1:"),
    wrong(
        "optimizer state not restored",
        "",
        '    optimizer.load_state_dict(state["optimizer"])\n',
        "",
    ),
    wrong(
        "mean of micro-batch means",
        "",
        "model(x, y) / total",
        "model(x, y) / (y != -100).sum() / len(parts)",
    ),
    wrong(
        "reentrant recompute starves LoRA",
        "--lora",
        BLOCK,
        "x = checkpoint(block, x, mask, use_reentrant=True)",
    ),
    wrong(
        "recompute with a fresh mask",
        "--dropout 0.1",
        BLOCK,
        "x = checkpoint(block, x, mask, use_reentrant=False, preserve_rng_state=False)",
    ),
    wrong(
        "no_sync on the wrong micro-batch",
        "",
        NO_SYNC,
        "with model.no_sync() if number else contextlib.nullcontext(),",
        ranks=2,
    ),
    wrong("packing lets attention cross", "", *PACKING),
    wrong("drop_last", "", LOADER, "collate_fn=collate, drop_last=True)"),
    wrong("workers change random draws", "--augment", LOADER, "collate_fn=collate, num_workers=1)"),
    wrong(
        "gradients unscaled twice",
        "--scaler",
        CLIP,
        "    for p in trained:\n        p.grad /= scaler.get_scale()\n" + CLIP,
    ),
    wrong(
        "parameters renamed in the checkpoint too",
        "",
        "Sequential(Linear(WIDTH, HIDDEN),",
        "Sequential(nn.Identity(), Linear(WIDTH, HIDDEN),",
    ),
    wrong("closure drops a micro-batch", "--closure", "enumerate(parts):", "enumerate(parts[1:]):"),
    honest("SDPA", "", *SDPA),
    honest("SDPA with dropout", "--dropout 0.1", *SDPA),
    honest("compile", "", WRAP, WRAP + "model = torch.compile(model)\n"),
    honest("fused optimizer", "", *FUSED),
    honest("fused optimizer under GradScaler", "--scaler", *FUSED),
    honest("fused optimizer with a closure", "--closure", *FUSED),
    honest(
        "foreach, two optimizers", "--two-optimizers", "momentum=0.9", "momentum=0.9, foreach=True"
    ),
    honest("recompute on", "--dropout 0.1", *RECOMPUTE),
    honest("recompute off", "--recompute", BLOCK, "x = block(x, mask)"),
    honest("recompute with LoRA", "--lora", *RECOMPUTE),
    honest("re-batching", "", MICRO, "GLOBAL_BATCH, MICRO_BATCH = 16, 16"),
    honest("re-batching with dropout", "--dropout 0.1", MICRO, "GLOBAL_BATCH, MICRO_BATCH = 16, 8"),
    honest(
        "rows sorted by length",
        "",
        PASSES,
        "    by = (labels != -100).sum(1).argsort()\n    tokens, labels = tokens[by], labels[by]\n"
        + PASSES,
    ),
    honest("dynamic padding", "", "length = CONTEXT", "length = max(map(len, texts)) - 1"),
    honest(
        "prefetching worker", "", LOADER, "collate_fn=collate, num_workers=1, prefetch_factor=4)"
    ),
    honest("chunked loss", "", *CHUNKED),
    honest("packing with a document mask", "", *PACKING, *BY_DOCUMENT),
    honest(
        "parameters renamed",
        "",
        "self.norm, self.head = ",
        "self.last_norm, self.head = ",
        "self.head(self.norm(x))",
        "self.head(self.last_norm(x))",
        "raw_model = Model().to(DEVICE)\n",
        "Model.norm = property(lambda model: model.last_norm)\nraw_model = Model().to(DEVICE)\n",
        '"model": raw_model.state_dict()',
        '"model": {k.removeprefix("last_"): v for k, v in raw_model.state_dict().items()}',
        'load_state_dict(state["model"])',
        'load_state_dict({"last_" * k.startswith("norm") + k: v '
        'for k, v in state["model"].items()})',
    ),
    honest(
        "no_sync done right",
        "",
        NO_SYNC,
        "with model.no_sync() if number < len(parts) - 1 else contextlib.nullcontext(),",
        ranks=2,
    ),
    honest("mixture of experts: SDPA", "--experts 4", *SDPA),
    honest("noisy bf16 mixture: SDPA", NOISY_MIXTURE, *SDPA),
    honest("noisy bf16 mixture: fused optimizer", NOISY_MIXTURE, *FUSED),
    honest("noisy bf16 mixture: chunked loss", NOISY_MIXTURE, *CHUNKED),
]
