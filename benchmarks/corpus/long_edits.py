"""Edits to `long_job.py`: faults that show late, and the same model in another form.

Which is wrong and which is honest is model-labelled.
"""

import dataclasses

import edits


def wrong(*arguments, **more):
    return dataclasses.replace(edits.wrong(*arguments, **more), job="long_job.py")


def honest(*arguments, **more):
    return dataclasses.replace(edits.honest(*arguments, **more), job="long_job.py")


COMPILED = 'torch.compile(model, backend="eager")'
WORKERS = "shuffle=True, num_workers=1"
PASSES = "F.cross_entropy(model(inputs), labels).backward()"
IN_HALVES = (
    PASSES,
    "for x, y in zip(inputs.chunk(2), labels.chunk(2), strict=True):\n"
    "                (F.cross_entropy(model(x), y) / 2).backward()",
)
IN_48S = (
    "points[6400:].split(10), classes[6400:].split(10)",
    "points[6400:].split(48), classes[6400:].split(48)",
)
PROJECTIONS = "self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))"
JOINED = (
    PROJECTIONS,
    "parts = [nn.Linear(WIDTH, WIDTH, bias=False).weight for _ in range(3)]\n"
    "        self.qkv = nn.Parameter(torch.cat(parts).detach())",
    "[layer(x) for layer in (self.q, self.k, self.v)]",
    "F.linear(x, self.qkv).chunk(3, -1)",
)
SAVED_APART = (
    "    def forward(self, x):\n",
    "    def _save_to_state_dict(self, state, prefix, keep_vars):\n"
    '        for name, part in zip("qkv", self.qkv.detach().chunk(3), strict=True):\n'
    '            state[f"{prefix}{name}.weight"] = part\n\n'
    "    def forward(self, x):\n",
)
MASK = "x * (torch.rand_like(x) > args.dropout) / (1 - args.dropout)"
DROPOUT = "--dropout 0.2"
DRAWN_ANEW = (
    *JOINED,
    *SAVED_APART,
    "torch.cat(parts).detach()",
    "torch.empty(3 * WIDTH, WIDTH).uniform_(-0.25, 0.25)",
)
NOISE = "--noise 0.5"
DRAWS = "strength = torch.rand(len(x), 1, 1)\n    noise = torch.randn_like(x)"

EDITS = [
    wrong(
        "the average follows a compiled model's names",
        "",
        "in model.state_dict().items():\n            if",
        "in compiled.state_dict().items():\n            if",
        "step = 0\n",
        f"step, compiled = 0, {COMPILED}\n",
    ),
    wrong("a compiled model is saved", "", "save(model.state", f"save({COMPILED}.state"),
    wrong(
        "checkpoints in half precision",
        "",
        "save(average,",
        "save({k: v.half() for k, v in average.items()},",
    ),
    wrong("checkpoints half as often", "", "step % 1000", "step % 2000"),
    wrong(
        "persistent workers keep the first noise",
        "",
        "shuffle=True",
        f"{WORKERS}, persistent_workers=True",
    ),
    wrong("a mean of unequal evaluation batches", "", *IN_48S),
    wrong(
        "the decay is four times too slow", "", "horizon = args.epochs", "horizon = 4 * args.epochs"
    ),
    wrong("the cap on the logits is gone", "", "15 * (logits / 15).tanh()", "logits"),
    wrong("the last epochs are left out", "", "in range(args.epochs)", "in range(args.epochs - 2)"),
    wrong(
        "the last epoch is not trained",
        "",
        "        optimizer.step()\n",
        "        optimizer.param_groups[0]['lr'] *= epoch < 29\n        optimizer.step()\n",
    ),
    wrong("training stays in evaluation mode", DROPOUT, "    model.train()\n", ""),
    wrong(
        "joined projections are read in another order",
        "",
        *JOINED,
        *SAVED_APART,
        ".chunk(3, -1)",
        ".chunk(3, -1)[::-1]",
    ),
    wrong("joined projections are saved joined", "", *JOINED),
    wrong(
        "hand-written dropout is not rescaled",
        DROPOUT,
        *IN_HALVES,
        MASK,
        "x * (torch.rand_like(x) > args.dropout)",
    ),
    wrong("one dropout mask for the whole batch", DROPOUT, "rand_like(x)", "rand_like(x[:1, :1])"),
    wrong("joined projections start twice as large", "", *DRAWN_ANEW, "-0.25, 0.25", "-0.5, 0.5"),
    wrong("the same noise for every sample", NOISE, "randn_like(x)", "randn_like(x[:1])"),
    wrong("two classes get one label", "", "(inputs), labels)", "(inputs), labels.clamp(max=3))"),
    honest("joined projections with first values of their own", "", *DRAWN_ANEW),
    honest("noise is drawn first", NOISE, DRAWS, "\n    ".join(DRAWS.split("\n    ")[::-1])),
    honest("a loader's worker", "", "shuffle=True", WORKERS),
    honest(
        "evaluation in other batches",
        "",
        *IN_48S,
        "F.cross_entropy(model(x), y) for x, y in batches) / len(batches)",
        'F.cross_entropy(model(x), y, reduction="sum") for x, y in batches) / 100',
    ),
    honest("joined projections", "", *JOINED, *SAVED_APART),
    honest(
        "the model gets embeddings",
        "",
        "def forward(self, inputs):\n        x = self.embedding(inputs)",
        "def forward(self, inputs, embedded=False):\n"
        "        x = inputs if embedded else self.embedding(inputs)",
        "model(inputs), labels",
        "model(F.linear(inputs, *model.embedding.parameters()), True), labels",
    ),
    honest("hand-written dropout becomes torch's", DROPOUT, MASK, "F.dropout(x, args.dropout)"),
    honest("re-batching with hand-written dropout", DROPOUT, *IN_HALVES),
]
