"""The usual causes of slowness are found at their lines, and their rewrites compute the same."""
# ruff: noqa: E501

import sys

import pytest
import torch
from conftest import JOBS
from judging import Judging, session_in
from test_rewrites import location_of, rewritten
from torch.utils.data import DataLoader, Subset, TensorDataset

from outpace.diagnose.finding import Finding
from outpace.diagnose.recording import LoaderSite, ModelSite, OptimizerSite, Sites, split
from outpace.job import changed_lines
from outpace.job.changed_code import ChangedCode
from outpace.job.patch import Patch, edits_between, patched
from outpace.job.variant import Variant
from outpace.journal.records import Change, Options
from outpace.patches import rewrites, tested
from outpace.probe.profiling import sites, whole_batches
from outpace.report.remaining import remaining


@pytest.fixture
def nothing_is_too_small(monkeypatch):
    """Shares of time vary on a busy machine, so every cause and saving counts."""
    for module in ("diagnose.causes", "workloads.training.scene"):
        monkeypatch.setattr(f"outpace.{module}.WORTH_SAYING", 0.0)
    monkeypatch.setattr("outpace.diagnose.causes._LARGE_OPERATOR_SECONDS", 1.0)
    monkeypatch.setattr("outpace.patches.rewrites.LEAST_SAVING", 0.0)
    monkeypatch.setattr("outpace.patches.tested.LEAST_SAVING", -1e9)


def profile_and_patch(project, job, names, words=""):
    """Profile the job, and return the profile and the text with these rewrites, judged the same."""
    project.add(job)
    texts = {job: (JOBS / job).read_text()}
    with session_in(project.folder) as session:
        judge = Judging(session, f"{sys.executable} {job} {words}", Options(steps=8))
        profile, scene = judge.training.profile(Variant(judge.job.launch))
        missing = []
        offered = rewrites.find(texts, scene, missing)
        offered += tested.find(texts, scene, judge.training.try_blocks, missing)
        patches = [patch for patch in offered if patch.name in names]
        assert ({patch.name for patch in patches}, missing) == (names, [])
        text = patched(texts, patches)[job]
        verdict, _ = judge(files={job: text.encode()})
        assert verdict.result == "same", verdict.reason
    return profile, text


@pytest.mark.slow
def test_each_cause_is_found_at_its_line_and_its_rewrite_passes_the_judge(
    project, nothing_is_too_small
):
    names = {"batch_loops", "product_first", "cache_constants", "labelled_logits"}
    profile, _ = profile_and_patch(project, "wasteful.py", names)
    lines = (JOBS / "wasteful.py").read_text().splitlines()
    for kind in ("loop", "copies", "constant", "padding", "logits"):
        finding = next(finding for finding in profile.findings if finding.kind == kind)
        assert lines[split(finding.location)[1] - 1].endswith(f"# {kind}"), finding


@pytest.mark.slow
def test_routed_experts_dropout_and_evaluation_pass_the_judge(project, nothing_is_too_small):
    names = {"batch_loops", "cheap_dropout", "larger_evaluation_batches"}
    assert "select_once(x, " in profile_and_patch(project, "routed.py", names)[1]


@pytest.mark.slow
def test_a_callers_loss_and_an_optimizer_by_name_pass_the_judge(project, nothing_is_too_small):
    names = {"callers_logits_labelled", "pointwise_as_linear", "no_argument_checks"}
    text = profile_and_patch(project, "tagger.py", {*names, "fused_optimizer"})[1]
    assert "hidden = hidden_states(model, model.head, ids)" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"trim_batches", "callers_logits_labelled"}, ""),
        ({"pack_rows", "labelled_logits"}, "transformers"),
    ],
)
def test_batches_with_less_padding_pass_the_judge(project, nothing_is_too_small, names, words):
    profile, _ = profile_and_patch(project, "padded.py", names, words)
    assert "padding" in {finding.kind for finding in profile.findings}


FINE_TUNE = """import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=50, attn_implementation="eager", **sizes))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
ids = torch.randint(1, 50, (2, 12)) * (torch.arange(12) < torch.tensor([[5], [8]]))
labels = ids.masked_fill((ids == 0) | (torch.arange(12) < 3), -100)
batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
trained = model(**batch)
trained.loss.backward()
evaluated = model.eval()(**batch)
"""


def ran(text):
    exec(text, names := {})
    return names


def test_a_fine_tune_skips_its_padding_and_its_unlabelled_logits_only_in_training():
    before = ran(FINE_TUNE)
    facts = sites._options_of(before["model"])
    site = ModelSite(
        location=location_of(FINE_TUNE, "optimizer ="), name="model", blocks="", **facts
    )
    shares = {"trimmable_share": 0.3, "padded_share": 0.4, "ignored_logits_share": 0.3}
    for name, shape in (
        ("trim_padding", (2, 8, 50)),
        ("pack_rows", (1, 13, 50)),
        ("labelled_logits", (1, 7, 50)),
        ("library_attention", (2, 12, 50)),
    ):
        after = ran(rewritten(FINE_TUNE, name, sites=Sites(models=[site]), **shares))
        assert after["trained"].logits.shape == shape
        assert after["evaluated"].logits.shape == (2, 12, 50)
        gradients = [[p.grad for p in side["model"].parameters()] for side in (before, after)]
        torch.testing.assert_close(*gradients)
    assert after["model"].config._attn_implementation == "sdpa"


TRAINING = """import copy

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.Flatten(), torch.nn.Linear(12, 1))
target, tau, decay = copy.deepcopy(model), 0.1, 0.8
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = TensorDataset(torch.randn(10, 2, 3, 3), torch.randn(10, 1))
losses = []
for x, y in DataLoader(data, batch_size=4, shuffle=True):
    output = model(x)
    loss = (output - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    for new, old in zip(model.parameters(), target.parameters()):
        AVERAGE
score = model(x)
mean_loss = sum(losses) / len(losses)
"""
SOFT = "old.data.copy_(tau * new.data + (1 - tau) * old.data)"


def training_rewritten(name, average=SOFT, **facts):
    text = TRAINING.replace("AVERAGE", average)
    model = ModelSite(
        location=location_of(text, "optimizer ="),
        name="model",
        blocks="",
        has_plain_convolutions=True,
    )
    loader = LoaderSite(
        location=location_of(text, "for x, y"),
        workers=0,
        pinned=False,
        iterable=False,
        takes_a_list=True,
    )
    known = {
        "sites": Sites(models=[model], loaders=[loader]),
        "product_share": 0.8,
        "convolution_share": 0.4,
    }
    known |= {
        "evaluates_with_gradients": [location_of(text, "score =")],
        "phase_shares": {"data": 0.3, "evaluation": 0.3},
    }
    return text, rewritten(text, name, **known | facts)


@pytest.mark.parametrize(
    ("name", "average", "expected"),
    [
        ("foreach_average", SOFT, "list(target.parameters()), list(model.parameters()), tau)"),
        ("foreach_average", "old.data.mul_(decay).add_(new.data, alpha=1 - decay)", ", 1 - decay)"),
        (
            "foreach_average",
            "old.data = old.data * decay + new.data * (1.0 - decay)",
            ", 1.0 - decay)",
        ),
        ("whole_batches", SOFT, "DataLoader(WholeBatches(data), "),
        ("channels_last", SOFT, "model.to(memory_format=torch.channels_last)"),
        ("evaluate_without_gradients", SOFT, "with torch.no_grad():\n    score = model(x)"),
        ("fewer_syncs", SOFT, "losses.append(loss.detach())"),
    ],
)
def test_a_training_script_computes_the_same_after_a_rewrite(name, average, expected):
    old, new = training_rewritten(name, average, device="cuda")
    assert expected in new
    results = [
        [*names["target"].parameters(), names["score"], names["mean_loss"]]
        for names in map(ran, (old, new))
    ]
    torch.testing.assert_close(*results)
    assert type(results[1][-1]) is float


@pytest.mark.parametrize(
    "average", ["old.data.add_(tau * new.data)", "old.data.copy_(new.data.sin())"]
)
def test_another_formula_is_no_moving_average(average):
    assert training_rewritten("foreach_average", average)[1] is None


def test_autocast_covers_the_forward_pass_and_the_loss_of_a_float32_job():
    _, new = training_rewritten("autocast")
    assert ".mean()\n    optimizer.zero_grad()" in new
    assert ran(new)["output"].dtype == torch.bfloat16
    assert training_rewritten("autocast", dtype="bfloat16")[1] is None
    assert training_rewritten("tf32")[1] is None
    assert '("high")\noptimizer =' in training_rewritten("tf32", device="cuda")[1]


def test_one_index_is_offered_only_where_it_gives_the_very_batch():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] + torch.rand(())

    class Centred(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] - self.tensors[0][index].mean()

    rows = torch.randn(4000, 3)
    plain = DataLoader(Subset(TensorDataset(rows, rows), range(9, 4000)), 2000)
    assert whole_batches.is_equal(plain)
    assert not any(whole_batches.is_equal(DataLoader(kind(rows), 8)) for kind in (Noisy, Centred))


def test_only_findings_that_no_change_dealt_with_remain():
    kinds = ["allocator", "padding", "loop", "loop", "logits"]
    found = [
        Finding(kind=kind, title="", advice="", share=0.1, location=f"a.py:{n} f")
        for n, kind in enumerate(kinds)
    ]
    changes = [Change(name="keep_freed_memory"), Change(kind="patch", name="trim_padding")]
    assert remaining(found, changes, {"a.py:2 f"}) == found[3:]


UPDATE = """import math

import torch

torch.manual_seed(0)
model = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(3))
lr, decay, states = 0.1, 0.01, {p: {"step": n} for n, p in enumerate(model.parameters())}
for _ in range(3):
    model[1](model[0](torch.randn(2, 3))).square().sum().backward()
    for p in model.parameters():
        if p.grad is None:
            continue
        BODY
"""
MOMENTS = (
    "grad = p.grad.data; state = states[p]; state['step'] += 1; "
    "m = state.setdefault('m', torch.zeros(p.shape)); v = state.setdefault('v', torch.zeros(p.shape)); "
)


def update(body):
    return UPDATE.replace("BODY", body.replace("; ", "\n        "))


@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize(
    "body",
    [
        "p.data -= lr * p.grad; p.grad.zero_()",
        "p.data.add_(-lr, p.grad.data)",
        "grad = p.grad.data.float(); p.data.addcmul_(grad, grad, value=-0.01)",
        MOMENTS + "p.data.mul_(1 - lr * decay); mixed = m * 0.9 + grad * 0.1; p.data.add_(torch.sign(mixed), alpha=-lr); m.lerp_(grad, 0.01)",
        MOMENTS + "m.mul_(0.9).add_(grad, alpha=0.1); v.mul_(0.99).addcmul_(grad, grad, value=0.01); root = v.sqrt().add_(1e-8); size = lr / math.sqrt(1 - 0.9 ** state['step']); p.data.addcdiv_(m, root, value=-size); if decay > 0:;     p.data.add_(p.data, alpha=-size * decay)",
    ],
)  # fmt: skip
def test_a_hand_written_update_is_the_same_with_foreach(body):
    new = rewritten(update(body), "foreach_update", device="cuda")
    assert "torch._foreach_" in new
    weights = [list(ran(text)["model"].parameters()) for text in (update(body), new)]
    torch.testing.assert_close(*weights)
    assert rewritten(update(body), "foreach_update") is None


@pytest.mark.parametrize(
    "body",
    [
        "p.data -= lr * p.grad / p.grad.norm()",
        "p.data -= lr * p.grad; lr = lr / 2",
        "p.grad.mul_(0.5); if lr > 1:;     continue; p.data -= lr * p.grad",
        "p.data -= lr * p.grad; seen.add(p)",
        "p.data -= lr * p.grad; total.add_(p.grad)",
        "size = lr * len(states); p.data -= size * p.grad; size = 0; p.data *= 1 - size",
        "p.data -= lr * p.grad; if p.dim() > 1:;     p.data *= 0.9",
    ],
)
def test_an_update_that_is_not_elementwise_is_left_alone(body):
    assert rewritten(update(body), "foreach_update", device="cuda") is None


EVALUATION = """import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout(0.25))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
trained = torch.nn.Dropout(0.25, inplace=True)(torch.ones(100_000)), model(torch.ones(50_000, 3))
calls, means = [], []
model.eval().register_forward_hook(lambda _, args, output: calls.append(len(output)))
for x, y in zip(torch.arange(51.0).view(17, 3).split(3), torch.arange(17).split(3)):
    x = x / 2
    output = model(x)
    means.append((output.sum(1) - y).mean())
"""


def evaluation_rewritten(name, text=EVALUATION):
    site = ModelSite(location=location_of(text, "optimizer ="), name="model", blocks="")
    facts = {"evaluates_in_a_loop": [location_of(text, "output = ")], "dropout_share": 0.2}
    return rewritten(
        text, name, sites=Sites(models=[site]), phase_shares={"evaluation": 0.5}, **facts
    )


def test_evaluation_calls_the_model_less_often_and_keeps_each_batchs_mean():
    before, after = ran(EVALUATION), ran(evaluation_rewritten("larger_evaluation_batches"))
    assert after["calls"] == [12, 3, 2]
    torch.testing.assert_close(after["means"], before["means"])
    for old, new in (
        ("x / 2", "x / (1 + len(means))"),
        ("x = x / 2", "if y[0] > 5: break"),
        ("= model(x)", "= sum(model(x) for _ in range(3))"),
        ("    means.append", "    model.reset()\n    means.append"),
    ):
        text = EVALUATION.replace(old, new)
        assert evaluation_rewritten("larger_evaluation_batches", text) is None


def test_cheap_dropout_keeps_the_rate_the_scale_and_evaluation(monkeypatch, tmp_path):
    before = ran(EVALUATION)
    monkeypatch.setattr(torch.nn.functional, "dropout", torch.nn.functional.dropout)
    (path := tmp_path / "a.py").write_text(evaluation_rewritten("cheap_dropout"))
    exec(compile(path.read_text(), str(path), "exec"), after := {"__name__": "a"})
    assert torch.jit.script(after["cheap_dropout"])(torch.ones(3), 1.0).tolist() == [0, 0, 0]
    assert torch.nn.functional.dropout is after["cheap_dropout"]
    for ours, theirs in zip(after["trained"], before["trained"], strict=True):
        assert (ours == 0).float().mean() == pytest.approx(0.25, abs=0.01)
        torch.testing.assert_close(ours.unique(), theirs.unique())
    torch.testing.assert_close(after["means"], before["means"])


def test_cuda_graphs_and_liger_are_offered_only_where_they_can_work():
    site = ModelSite(
        location=location_of(FINE_TUNE, "optimizer ="),
        name="model",
        blocks="",
        is_transformers=True,
    )
    facts = {"sites": Sites(models=[site], has_liger=True), "device": "cuda", "idle_share": 0.5}
    assert 'compile(mode="reduce-overhead")\nopt' in rewritten(FINE_TUNE, "cuda_graphs", **facts)
    assert "_to_instance(model=model)\noptimizer" in rewritten(FINE_TUNE, "liger", **facts)
    for name, other in (
        ("cuda_graphs", {"micro_batches": 2}),
        ("cuda_graphs", {"idle_share": 0.1}),
        ("liger", {"device": "cpu"}),
        ("liger", {"sites": Sites(models=[site])}),
    ):
        assert rewritten(FINE_TUNE, name, **facts | other) is None


RETURNS_LOGITS = """import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 9)

    def forward(self, x, targets=None):
        BODY
        return logits, loss


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(2, 8, 4), torch.randint(-1, 2, (2, 8))
logits, loss = model(x, y)
loss.backward()
sampled, _ = model(x)
"""


@pytest.mark.parametrize("name", ["unread_logits_labelled", "unread_logits_chunked"])
@pytest.mark.parametrize(
    "body",
    [
        "logits = self.head(x); if targets is None:;     loss = None; else:;     B, T, C = logits.shape;     logits = logits.view(B * T, C);     targets = targets.view(B * T);     loss = F.cross_entropy(logits, targets, ignore_index=-1)",
        "if targets is not None:;     logits = self.head(x);     loss = F.cross_entropy(logits.view(-1, 9), targets.view(-1), ignore_index=-1); else:;     logits, loss = self.head(x[:, -1]), None",
    ],
)  # fmt: skip
def test_logits_that_are_returned_are_skipped_only_if_no_caller_reads_them(name, body):
    text = RETURNS_LOGITS.replace("BODY", body.replace("; ", "\n        "))
    site = ModelSite(location=location_of(text, "optimizer ="), name="model", blocks="")
    facts = {"sites": Sites(models=[site]), "ignored_logits_share": 0.3}
    before, after = ran(text), ran(rewritten(text, name, **facts))
    assert after["logits"] is None
    results = [(s["loss"], s["sampled"], s["model"].head.weight.grad) for s in (before, after)]
    torch.testing.assert_close(*results)
    in_a_loop = text.replace(
        "logits, loss = model(", "for _ in range(2):\n    logits, loss = model("
    )
    for reading in (in_a_loop, f"{text}logits, _ = raw_model(*batch)\n"):
        assert rewritten(f"{reading}print(logits.argmax())\n", name, **facts) is None
    assert rewritten(text.replace("targets.view(", "targets.roll(1).view("), name, **facts) is None


def test_a_rewrites_helper_need_not_run_in_full_but_a_models_must():
    old = "import torch\n\nrows = load()\n"
    helper = "def first(rows):\n    if not len(rows):\n        return None\n    return rows[0]\n"
    new = old.replace("rows =", helper + "rows =")
    for author, expected in (("rewrite", []), ("model", ["a.py:5", "a.py:6"])):
        patch = Patch(
            name="p", title="", author=author, edits=edits_between({"a.py": old}, {"a.py": new})
        )
        changed = ChangedCode("a.py", new, old, False, changed_lines.helpers([patch]))
        assert changed.not_run(()) == expected


POLICY = """import torch
from torch.distributions import Normal

torch.manual_seed(0)
model, options = torch.nn.Linear(3, 2), {"lr": 0.1}
optimizer = MAKE
for _ in range(3):
    Normal(model(torch.randn(4, 3)), 1.0).log_prob(torch.ones(2)).mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "make",
    [
        "torch.optim.Adagrad(model.parameters())",
        "torch.optim.AdamW(model.parameters(), **options)",
        *(f"getattr(torch.optim, {name!r})(model.parameters())" for name in ("Adam", "SGD", "Adagrad", "RMSprop")),
    ],
)  # fmt: skip
def test_an_optimizer_is_fused_however_it_is_made(make):
    text = POLICY.replace("MAKE", make)
    rule = type(ran(text)["optimizer"]).__name__.replace("RMSprop", "Adam")  # under other flags
    site = OptimizerSite(location=location_of(text, "optimizer ="), rule=rule, fused=False)
    new = rewritten(text, "fused_optimizer", sites=Sites(optimizers=[site]))
    with torch.profiler.profile() as profiler:
        after = ran(new)
    assert any("_fused_" in event.name for event in profiler.events()) == ("RMSprop" not in make)
    torch.testing.assert_close(after["model"].weight, ran(text)["model"].weight)


def test_distributions_stop_checking_their_arguments(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    text = POLICY.replace("MAKE", "torch.optim.SGD(model.parameters())")
    before = ran(text)
    facts = {"active": [location_of(text, "Normal(model")], "update_seconds": 0.002}
    assert rewritten(text, "no_argument_checks", **facts) is None
    after = ran(rewritten(text, "no_argument_checks", argument_checks=3, **facts))
    assert torch.equal(before["model"].weight, after["model"].weight)
    assert after["Normal"](0.0, -1.0).scale == -1


POINTWISE = """import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Conv1d(3, 5, 1)
        self.down = nn.Conv1d(in_channels=5, out_channels=3, kernel_size=1, bias=False)
        self.wide, self.strided = nn.Conv1d(3, 3, 2), nn.Conv1d(3, 3, 1, stride=2)

    def forward(self, x):
        return self.strided(self.wide(self.down(self.up(x.transpose(1, 2)).relu())))


torch.manual_seed(0)
output = Block()(torch.randn(2, 7, 3))
"""


def test_only_plain_convolutions_of_width_1_become_linear():
    new = rewritten(POINTWISE, "pointwise_as_linear", convolution_share=0.5)
    assert "self.strided(self.wide(as_linear(self.down, as_linear(self.up, x." in new
    torch.testing.assert_close(ran(new)["output"], ran(POINTWISE)["output"])
