"""Judges and optimises real scripts that only run models."""

import contextlib
import sys

import pytest
from conftest import new_project
from judging import session_in

from outpace.job.command import Command
from outpace.job.spec import Job
from outpace.job.variant import Intent, Variant
from outpace.journal.records import Options
from outpace.workloads.inference import runs
from outpace.workloads.inference.inference import InferenceWork

pytestmark = pytest.mark.slow


def with_texts(project, count=40):
    lines = [f"text {number} " + "word " * (number % 7) for number in range(count)]
    project.write("texts.txt", "\n".join(lines) + "\n")
    return project


@contextlib.contextmanager
def judging(project, name, more="", isolation="auto", **keys):
    """Yield a function that judges the job with more words, or with replacements in its source."""
    job = Job(command=f"{sys.executable} {name} {more}", work={"inference": {}}, **keys)
    with session_in(project.folder, isolation) as session:
        context = session.begin("compare", job, Options())
        work = InferenceWork(context, job, Variant(job.launch), Options())

        def judge(*replacements, words=""):
            text = (project.folder / name).read_text()
            for old, new in zip(replacements[::2], replacements[1::2], strict=True):
                assert old in text
                text = text.replace(old, new)
            files = {name: text.encode()} if replacements else {}
            command = Command.from_text(f"{job.command} {words}")
            verdict = work.verify(Variant(command, files, intent=Intent(is_by_rules=not files)))
            return verdict, {check.name: check for check in verdict.checks}

        judge.work = work
        yield judge


@pytest.fixture(scope="module")
def embedding(tmp_path_factory):
    project = with_texts(new_project(tmp_path_factory.mktemp("embedding")))
    project.add("embed.py")
    with judging(project, "embed.py") as judge:
        yield judge


BATCHED = "--batch-size 16"


@pytest.mark.xdist_group("embedding")
def test_batches_padding_and_the_outputs_name_may_change(embedding):
    verdict, checks = embedding(words=f"{BATCHED} --out other.npy")
    assert (verdict.result, verdict.level) == ("same", "rounding")
    assert checks["samples"].detail.startswith("40 samples agree")
    assert checks["files"].status == checks["printed"].status == "pass"


@pytest.mark.xdist_group("embedding")
@pytest.mark.parametrize(
    ("edit", "check", "said"),
    [
        (("Encoder().eval()", "Encoder()"), "samples", "dropout is on in the candidate"),
        (("model(tokens, attention_mask=mask)", "model(tokens)"), "samples", "differs for"),
        (("text.encode())", "text.encode()[:30])"), "samples", "skipped, cut or changed"),
        (("(hidden * mask[..., None])", "hidden"), "files", "vectors.npy differs"),
        (
            ("texts = file.read().splitlines()", "texts = sorted(file.read().splitlines())"),
            "files",
            "vectors.npy",
        ),
        (("np.save(args.out, result)", ""), "files", "is not written"),
        (("result.mean()", "result.max()"), "printed", "mean"),
        (("model = Encoder().eval()", "model = Encoder().eval().double()"), "precision", "float64"),
    ],
)
def test_a_wrong_edit_fails_the_check_that_names_it(embedding, edit, check, said):
    verdict, checks = embedding(*edit, words=BATCHED)
    assert verdict.result == "different"
    assert checks[check].status == "fail"
    assert said in checks[check].detail


def test_sampled_text_is_compared_by_its_distributions(project):
    project.add("sample.py", "# SEED", "torch.seed()")
    with judging(project, "sample.py") as judge:
        verdict, checks = judge("[generate(model, 1)[0] for _ in range(3)]", "generate(model, 3)")
        assert verdict.result == "same"
        assert "3 texts agree" in checks["generations"].detail
        assert "distribution at each position" in checks["generations"].detail
        assert judge.work.examine()[1].result == "same"
        assert "distribution differs" in judge("0.8", "0.81")[0].reason
        assert "ends after 17 tokens" in judge("range(18)", "range(17)")[0].reason


def test_an_output_layer_may_run_apart_from_its_model(project):
    project.add("sample.py")
    parts = "model.head(model.body(tokens[:, -16:])[:, -1])"
    body = "Decoder().eval()\n    model.body = copy.deepcopy(model)\n    model.body.head = nn.Identity()"  # noqa: E501
    edits = ("model(tokens[:, -16:])[:, -1]", parts, "Decoder().eval()", body)
    with judging(project, "sample.py") as judge:
        verdict, checks = judge(*edits, "import torch\n", "import copy, torch\n")
    assert verdict.result == "same"
    assert "3 texts agree" in checks["generations"].detail


RECOMMENDER = """
import sys, torch
torch.manual_seed(0)
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.vectors = torch.nn.Embedding(64, 8)
    def forward(self, users, items):
        return (self.vectors(users) * self.vectors(items)).sum(1)
model = Model()
users = torch.arange(48)
size = 4
print(sum((model(some, some + 1) > 99).sum() for some in users.split(size)))
"""


def test_rows_of_ids_are_compared_in_any_batches_and_under_the_compiler(project):
    project.write("rank.py", RECOMMENDER)
    compiled = ("Model()", "torch.compile(Model(), backend='eager', fullgraph=True)")
    with judging(project, "rank.py") as judge:
        verdict, checks = judge("size = 4", "size = 16", *compiled)
        assert verdict.result == "same"
        assert "48 samples agree" in checks["samples"].detail
        assert judge("arange(48)", "arange(44)")[0].result == "different"


def test_noise_that_no_seed_fixes_is_named(project):
    with_texts(project).add(
        "embed.py", "model = Encoder().eval()", "model = Encoder()\ntorch.seed()"
    )
    done = project.outpace("optimize", "--kind", "inference", "--", "python", "embed.py")
    assert done.code == 3
    assert "give it a fixed seed" in done.stderr


def test_a_script_without_a_model_is_told_so(project):
    script = "import torch; print(torch.ones(2).sum())"
    done = project.outpace("optimize", "--kind", "inference", "--", "python", "-c", script)
    assert done.code == 3
    assert "never called a model" in done.stderr
    assert "--kind function" in done.stderr


@pytest.mark.parametrize(
    ("kind", "job", "said"),
    [("training", "embed.py", "--kind inference"), ("inference", "tiny.py", "--kind training")],
)
def test_a_named_kind_is_kept(project, kind, job, said):
    with_texts(project).add(job)
    done = project.compare(f"python {job}", f"python -u {job}", "--kind", kind)
    assert done.code == 3
    assert said in done.stderr


def test_a_file_outside_the_project_is_compared_and_not_written(project, isolation):
    outside = project.folder.parent / "elsewhere"
    outside.mkdir()
    saving = f"torch.save({{'vectors': torch.tensor(result)}}, {str(outside / 'v.pt')!r})"
    with_texts(project).add("embed.py", "np.save(args.out, result)", saving)
    with judging(project, "embed.py", isolation=isolation) as judge:
        assert (
            "v.pt ['vectors'] differs"
            in judge("tensor(result)", "tensor(result).flip(0)")[0].reason
        )
    assert not list(outside.iterdir())


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr(runs, "_MOST_SECONDS", 1.0)


SLOWLY = "--seconds-a-call 0.05"
READING = 'with open("texts.txt") as file:\n    texts = file.read().splitlines()'
IN_THE_SOURCE = "texts = [f'text {n} ' + 'word ' * (n % 7) for n in range(5000)]"
LOOP = "for start in range(0, len(texts), args.batch_size):\n    vectors.append(embed(texts[start : start + args.batch_size]))"  # noqa: E501
LOADER = "for start, batch in enumerate(torch.utils.data.DataLoader(texts, args.batch_size)):\n    vectors.append(embed(batch))"  # noqa: E501


@pytest.mark.parametrize(
    ("edits", "said"),
    [
        ((), "records of texts.txt"),
        ((READING, IN_THE_SOURCE, LOOP, LOADER), "of its DataLoader"),
        ((READING, IN_THE_SOURCE), "of the 5,000 items"),
    ],
)
def test_a_long_job_runs_to_its_end_on_less_input(project, short_slices, edits, said):
    with_texts(project, 5000).add("embed.py", *edits)
    with judging(project, "embed.py", SLOWLY) as judge:
        verdict, checks = judge(words=BATCHED)
        assert verdict.result == "same"
        assert said in checks["whole_input"].detail
        assert checks["files"].status == "pass"


def test_a_cut_that_only_the_longest_record_shows_is_found(project, short_slices):
    lines = [f"text {number}" for number in range(5000)]
    lines[4998] = "word " * 20 + "end"
    project.write("texts.txt", "\n".join(lines))
    project.add("embed.py")
    with judging(project, "embed.py", SLOWLY) as judge:
        verdict, _ = judge("text.encode())", "text.encode()[:60])")
    assert verdict.result == "different", verdict.reason
    assert "skipped, cut or changed" in verdict.reason


def test_a_job_that_sorts_by_length_gets_a_slice_as_little_padded(project, short_slices):
    project.write("texts.txt", "\n".join(f"{n:04}" + "x" * (n * 37 % 101) for n in range(20000)))
    project.add("embed.py", "file.read().splitlines()", "sorted(file.read().split(), key=len)")
    with judging(project, "embed.py", f"--seconds-a-call 0.3 {BATCHED}") as judge:
        assert judge.work.model_calls().padding < 0.02
        assert "median length" in dict(judge.work.examine()[0].facts)["Slice"]


def test_a_first_call_that_takes_too_long_is_not_waited_for(project, short_slices):
    by_the_sample = "for _ in input_ids: time.sleep(0.1); self.embedding(input_ids[0])"
    with_texts(project, 5000).add("embed.py", "time.sleep(args.seconds_a_call)", by_the_sample)
    settings = {"batch_size": {"flag": "--batch-size", "current": 4000, "values": [64]}}
    with judging(project, "embed.py", "--batch-size 4000", settings=settings) as judge:
        assert judge.work.examine()[0].unmeasurable_settings == ["batch_size"]
        verdict, checks = judge(words="--batch-size 2")
    assert (verdict.result, checks["files"].status) == ("unproven", "pass")
    assert "batch sizes cannot be compared" in verdict.reason
    assert "less than one of its batches of 4,000" in verdict.reason


def test_a_job_that_must_be_stopped_clears_settings_but_not_written_code(project, short_slices):
    stream = "for start in range(0, 5000, args.batch_size):\n    vectors.append(embed([f'text {start + n}' for n in range(args.batch_size)]))"  # noqa: E501
    project.add("embed.py", READING, "texts = []", LOOP, stream)
    with judging(project, "embed.py", SLOWLY) as judge:
        verdict, checks = judge(words=BATCHED)
        assert verdict.result == "same"
        assert (checks["samples"].status, checks["files"].status) == ("pass", "unchecked")
        assert judge("np.save(args.out, result)", "")[0].result == "unproven"


def test_an_inference_script_is_detected_and_its_loop_batched(project):
    fixed = (
        'parser.add_argument("--batch-size", type=int, default=1)',
        "parser.set_defaults(batch_size=1)",
    )
    with_texts(project, 120).add("embed.py", *fixed)
    command = ["python", "embed.py", *SLOWLY.split()]
    before = project.contents()
    done = project.outpace("optimize", "--json", "--trials", "1", "--", *command)
    assert (done.json["kind"], done.json["result"]) == ("inference", "same")
    assert [trial["status"] for trial in done.json["trials"]] == ["kept"]
    assert "batch_loop" in [change["name"] for change in done.json["changes"]]
    assert done.check("reproduces")["status"] == "pass"
    assert project.contents() == before
    assert project.outpace("report", "--recheck").code == 0
    assert project.outpace("apply").code == 0
    assert project.run(*command).code == 0


def test_init_writes_the_kind_and_a_free_batch_size(project):
    with_texts(project).add("embed.py")
    done = project.outpace("init", "--json", "--", "python", "embed.py")
    assert done.json["job"]["work"] == {"inference": {}}
    assert done.json["job"]["settings"]["batch_size"]["values"] == [16, 64]
    assert "inference: {}" in (project.folder / "outpace.yaml").read_text()
