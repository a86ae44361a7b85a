"""Findings and rewrites are true of the job.

The probe's instruments watch real torch, in this process.
"""

import textwrap

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from outpace.diagnose.profile import Scene, profile_of
from outpace.diagnose.recording import (
    Dataflow,
    LineTime,
    LoaderSite,
    Operator,
    Recording,
    Sites,
    Stacks,
)
from outpace.job.patch import patched
from outpace.patches import rewrites
from outpace.patches.names import newly_undefined
from outpace.probe.auditing import flops
from outpace.probe.profiling import sites
from outpace.probe.profiling.profiler import Profiler

HEAD = """import torch
import torch.utils.checkpoint
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x):
        return self.layers[1](self.layers[0](x).tanh())


def train(optimizer, loss):
    for _ in range(4):
        loss(torch.ones(3, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

"""
PHASES = {"forward": 0.3, "backward": 0.3, "optimizer": 0.4}


def run(text, path):
    exec(compile(text, str(path), "exec"), {"__name__": "job"})


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Run a job under the probe's profiler, and return its recording."""
    handles = []

    def register(hook):
        handles.append(register_optimizer_step_post_hook(hook))

    loader = torch.utils.data.DataLoader
    wrapped = [(torch.optim.Optimizer, "__init__"), (loader, "__init__"), (loader, "__iter__")]
    for owner, name in [*wrapped, (torch, "compile"), (torch, "set_num_threads")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))  # to be restored
    monkeypatch.setattr(sites, "register_optimizer_step_post_hook", register)

    def watched(text):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        profiler = Profiler({"copy": str(tmp_path), "project": "", "trace_modules": False})
        orders = iter([["operators"], ["report", "sites", "dataflow"], ["report"], []])
        answers = []

        def gate(*_):
            answers.extend(
                profiler.obey({"order": o, "trace": None}, torch.device("cpu"))
                for o in next(orders)
            )

        register(gate)
        try:
            run(text, tmp_path / "a.py")
        finally:
            for handle in handles:
                handle.remove()
        _, timed, found, _, flow = answers
        assert not found["errors"]
        return Recording(
            update_seconds=1e-9,
            phase_shares=PHASES,
            operators=timed["operators"],
            sites=Sites(**found),
            dataflow=Dataflow(**flow),
            own_files=["a.py"],
        )

    return watched


def offered(text, seen):
    """The job's text under each rewrite that is offered."""
    found = seen.sites.model_copy(update={"models": seen.dataflow.models})
    active = list(filter(seen.is_own, seen.dataflow.active))
    scene = Scene(torch_version=(2, 13), phase_shares=PHASES, active=active, sites=found)
    missing = []
    patches = rewrites.find({"a.py": text}, scene, missing)
    assert not missing
    return {patch.name: patched({"a.py": text}, [patch])["a.py"] for patch in patches}


def findings(seen):
    profile = profile_of(seen)
    assert not profile.missing
    return {finding.kind: finding for finding in (*profile.findings, *profile.hot_spots)}


GLOBAL = """
def main():
    global net
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    train(optimizer, net)

main()
"""
METHOD = """
class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def act(self, x):
        return self.actor(x).exp()

agent = Agent()
train(torch.optim.SGD(agent.parameters(), lr=0.1), agent.act)
"""
PARTS = """
both = nn.ModuleDict({"used": Net(), "unused": Net()})
train(torch.optim.SGD(both.parameters(), lr=0.1), both["used"])
"""
SEQUENTIAL = """
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    model(torch.ones(3, 4)).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (GLOBAL, "    net.compile()\n    optimizer ="),
        (METHOD, "    @torch.compile\n    def act"),
        (PARTS, "})\nboth.used.compile()\ntrain("),
        (SEQUENTIAL, "    compiled_model(torch.ones"),
    ],
    ids=["global", "method", "parts", "sequential"],
)
def test_the_compile_rewrite_compiles_what_the_job_calls(
    watch, tmp_path, monkeypatch, job, expected
):
    real = torch.compile
    texts = offered(HEAD + job, watch(HEAD + job))
    assert expected in texts["compile"]
    assert "compile_blocks" not in texts  # `compile()` does nothing to a `Linear`
    graphs = []
    monkeypatch.setattr(
        torch, "compile", lambda f: real(f, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    run(texts["compile"], tmp_path / "b.py")
    assert graphs


def test_the_blocks_of_every_stage_are_compiled(watch):
    text = HEAD + textwrap.dedent("""
        model = nn.Sequential()
        model.early = nn.Sequential(Net())
        model.late = nn.Sequential(Net(), Net())
        train(torch.optim.SGD(model.parameters(), lr=0.1), model)
    """)
    assert (
        "for block in [*model.early, *model.late]:" in offered(text, watch(text))["compile_blocks"]
    )


def test_a_model_that_is_made_on_the_optimizers_line_is_not_named_before_it(watch):
    text = HEAD + (
        "net = Net(); optimizer = torch.optim.SGD(net.parameters(), lr=0.1)\n"
        "train(optimizer, net)\n"
    )
    assert set(offered(text, watch(text))) == {"fused_optimizer"}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("def f():\n    global m\n    m = 1\nm.compile()\nf()", {"m"}),
        ("def f():\n    global m\n    m = 1\ndef g():\n    return m", set()),
        ("@torch.compile\ndef f(): pass\nimport torch", {"torch"}),
        ("import torch\ndef f():\n    torch.compile(f)\n    import torch.nn", {"torch"}),
        ("class A:\n    n = 1\n    def f(self):\n        return n", {"n"}),
        ("def f(xs):\n    return [\n        x + len(xs)\n        for x in xs\n    ]", set()),
    ],
)
def test_names_that_are_read_before_they_are_defined_are_found(text, names):
    assert newly_undefined("", text) == names


@pytest.mark.parametrize("sparse", [True, False])
def test_a_fused_optimizer_is_advised_only_for_dense_gradients(watch, sparse):
    text = HEAD + textwrap.dedent(f"""
        table = nn.Embedding(5, 4, sparse={sparse})
        never_stepped = torch.optim.Adam(Net().parameters())
        train(torch.optim.SGD(table.parameters(), lr=0.1), lambda x: table(x.long()))
    """)
    seen = watch(text)
    assert [site.rule for site in seen.sites.optimizers] == ["SGD"]
    assert ("optimizer" in findings(seen), "fused_optimizer" in offered(text, seen)) == (
        not sparse,
        not sparse,
    )


@pytest.mark.parametrize(
    ("result", "recomputes"),
    [
        ("net(x)", False),
        ("torch.autograd.grad(net(x).sum(), x, create_graph=True)[0]", False),
        ("torch.utils.checkpoint.checkpoint(net, x, use_reentrant=False)", True),
        ("torch.utils.checkpoint.checkpoint(net, x, use_reentrant=True)", True),
    ],
)
def test_only_checkpointing_counts_as_recomputation(watch, result, recomputes):
    job = f"""
        def loss(x):
            x.requires_grad_()
            with torch.autograd.profiler.record_function("forward"):
                return {result}

        net = Net()
        train(torch.optim.SGD(net.parameters(), lr=0.1), loss)
    """
    seen = watch(HEAD + textwrap.dedent(job))
    assert (seen.dataflow.recompute_share > 0) == recomputes
    assert "forward" not in {operator.name for operator in seen.operators}


def test_an_evaluation_with_gradients_is_no_reduction(watch):
    job = "net = Net(); net.require_backward_grad_sync = True\n"
    job += "train(torch.optim.SGD(net.parameters(), lr=0.1), lambda x: (net(x + 1), net(x))[1])\n"
    assert watch(HEAD + job).dataflow.reductions == 1


@pytest.mark.parametrize(
    ("result", "kinds"),
    [
        ("y[y > -9]", {"x[mask]"}),
        ("y if y.sum() > -99 else -y", {"bool"}),
        ("y * y.sum().item()", {"item"}),
        (
            "torch.distributions.Categorical(logits=y, validate_args=True).entropy()",
            {"validate_args"},
        ),
        ("y * nn.functional.one_hot(y.argmax(-1), 4)", set()),
    ],
)
def test_a_wait_is_named_after_its_cause(watch, result, kinds):
    job = f"def loss(x):\n    y = net(x)\n    return {result}\n"
    job += "net = Net()\ntrain(torch.optim.SGD(net.parameters(), lr=0.1), loss)\n"
    assert {wait.kind for wait in watch(HEAD + job).dataflow.waits} == kinds


def test_torchs_own_attention_is_not_called_written_out(watch):
    job = "net = nn.MultiheadAttention(4, 2)\n"
    job += "train(torch.optim.SGD(net.parameters(), lr=0.1), lambda x: net(x, x, x)[0])\n"
    assert "need_weights=False" in findings(watch(HEAD + job))["attention"].advice


def test_the_upcast_inside_unfused_attention_is_not_laid_to_the_job(watch):
    job = """
        class Attention(Net):
            def forward(self, x):
                h = super().forward(super().forward(x.bfloat16()))[None, None]
                return nn.functional.scaled_dot_product_attention(h, h, h, dropout_p=0.1)

        net = Attention().bfloat16()
        train(torch.optim.SGD(net.parameters(), lr=0.1), net)
    """
    found = findings(watch(HEAD + textwrap.dedent(job)))
    assert ("falls back" in found["unused_fast_path"].title, "precision" in found) == (True, False)


def test_a_function_that_also_trains_is_no_data_loader():
    def title(*callers):
        stays = [
            LineTime(
                location="a.py:9 step",
                phase="forward",
                in_torch=True,
                callers="train_batch",
                seconds=0.5,
            )
        ]
        location = f"a.py:3 {callers[0]}"
        stays.append(
            LineTime(
                location=location,
                phase="between",
                in_torch=False,
                callers=" ".join(callers),
                seconds=0.5,
            )
        )
        operators = [
            Operator(name="mm", location="a.py:9 step", module="model", backward=False, seconds=0.5)
        ]
        (finding,) = profile_of(Recording(stacks=Stacks(stays=stays), operators=operators)).findings
        return finding.title

    assert title("log", "train_batch").startswith("One line takes 50%")
    assert title("get_batch", "train_batch") == "Training waits for `get_batch` between its passes"


@pytest.mark.parametrize(
    ("workers", "advice"), [(0, "in DataLoader"), (2, "in more"), (4, "already fill the cores")]
)
def test_more_workers_are_advised_only_while_cores_are_free(workers, advice):
    stay = LineTime(location="a.py:3 f", phase="data", in_torch=True, callers="f", seconds=0.5)
    loader = LoaderSite(location="a.py:1 f", workers=workers, pinned=False, iterable=False)
    seen = Recording(cores=4, stacks=Stacks(stays=[stay]), sites=Sites(loaders=[loader]))
    assert advice in findings(seen)["loader_stall"].advice


@pytest.mark.parametrize(
    ("own", "location"), [("a.py:5 rows", "a.py:5 rows"), ("a.py:9 main", "numpy/a.py:1 unique")]
)
def test_a_stall_in_a_library_is_located_at_the_jobs_line_unless_that_runs_the_whole_loop(
    own, location
):
    stays = [
        LineTime(
            location="numpy/a.py:1 unique",
            own=own,
            phase="data",
            in_torch=False,
            callers="",
            seconds=0.5,
        ),
        LineTime(
            location="lib/b.py:1 forward",
            own="a.py:9 main",
            phase="forward",
            in_torch=True,
            callers="",
            seconds=0.5,
        ),
    ]
    assert findings(Recording(stacks=Stacks(stays=stays)))["loader_stall"].location == location


def test_operations_of_recurrent_layers_and_sparse_products_are_counted():
    def counted(work):
        with flops.Counter() as counter:
            work()
        return counter.total

    lstm = torch.nn.LSTM(8, 16)
    assert counted(lambda: lstm(torch.ones(5, 3, 8))) == 2 * 5 * 3 * 4 * 16 * (8 + 16)
    identity = torch.eye(10).to_sparse()
    assert counted(lambda: torch.mm(identity, torch.ones(10, 4))) == pytest.approx(
        2 * 10 * 4, abs=1
    )
