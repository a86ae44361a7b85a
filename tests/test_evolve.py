"""`outpace evolve` with scripted agents, on a scored job that takes no time to start."""

import json
import sys

import pytest
from conftest import new_project, wait_for
from scripted import Scripted, patch

pytestmark = pytest.mark.slow
together = pytest.mark.xdist_group("evolve")

KEEP = "VERDICT: keep\nREASON: fine"
SPEC = (
    "command: python scored.py {seed}\neditable: [scored.py]\n"
    "metric: {name: loss, evaluator: python %s}\n"
)


def job(project):
    project.add("scored.py")
    evaluator = project.folder.parent / "evaluate.py"
    evaluator.write_text("print('loss', open('result.txt').read())  # THE HIDDEN TEXT")
    project.write("outpace.yaml", SPEC % evaluator)
    return evaluator


def directions(*titles):
    return "\n".join(f"DIRECTION: {title}\nSTART: best\nHYPOTHESIS: more of it" for title in titles)


def raising(name, amount, title=None):
    return patch(title or f"More {name}", f"{name} = 0.0", f"{name} = {amount}", "scored.py")


def by_direction(**answers):
    """Lanes ask at the same time, so each answer goes by the direction that the prompt names."""

    def answer(prompt):
        own = next(
            (found for title, found in answers.items() if f"direction: {title}" in prompt), []
        )
        return own.pop(0) if own else "NONE"

    return answer


@pytest.fixture(scope="module")
def evolved(tmp_path_factory):
    project = new_project(tmp_path_factory.mktemp("evolve"))
    job(project)
    script = {
        "Direct": [
            directions("Deeper", "Wider"),
            directions("Quieter", "Luckier"),
            directions("Shallower"),
        ],
        "Write": by_direction(
            Deeper=[raising("depth", "oops", "Broken"), raising("depth", 0.4)],
            Wider=[raising("width", 0.3)],
            Quieter=[raising("extra", 1.5, "Something else")],
            Luckier=[
                patch(
                    "Lucky", "seed = int(sys.argv[1])", "seed = int(sys.argv[1]) + 1", "scored.py"
                )
            ],
            Shallower=[patch("Less", "level = 3.0", "level = 3.5", "scored.py")],
        ),
        "Review": lambda prompt: (
            "VERDICT: stray\nREASON: it is no quieter" if "extra = 1.5" in prompt else KEEP
        ),
    }
    with Scripted(script) as server:
        project.flags = ["--model", "small", "--model-url", server.url, "--json"]
        project.result, project.server = project.outpace("evolve", *project.flags), server
        project.exported = project.outpace("evolve", "--export", "../trajectory.jsonl")
        project.html = (project.folder / ".outpace/runs/1/report.html").read_text()
        project.rechecked = project.outpace("report", "--recheck")
        project.outpace("evolve", *project.flags)
    project.versions = {
        version["title"]: version for version in project.result.json["evolution"]["versions"]
    }
    return project


@together
def test_two_lanes_find_separate_gains_and_their_merge_beats_both(evolved):
    result, versions = evolved.result.json, evolved.versions
    assert (result["result"], result["level"], result["score"]["standing"]) == (
        "same",
        "quality",
        "better",
    )
    assert {change["name"] for change in result["changes"]} == {"more_depth", "more_width"}
    assert result["score"]["gain"] == pytest.approx(0.7)
    merged = next(version for title, version in versions.items() if title.startswith("Merge"))
    assert (
        merged["speedup"]
        > versions["More depth"]["speedup"]
        > versions["More width"]["speedup"]
        > 1
    )
    assert versions["Broken"]["fate"] == "failed" and any(
        "NameError" in p for p in evolved.server.asked("Write")
    )
    assert evolved.rechecked.code == 0


@together
def test_neither_an_off_direction_gain_nor_another_seed_becomes_best(evolved):
    assert evolved.versions["Something else"]["fate"] == "off_direction"
    assert (evolved.versions["Lucky"]["fate"], evolved.versions["Lucky"]["detail"][:5]) == (
        "different",
        "seeds",
    )


@together
def test_the_report_the_trajectory_and_the_next_run_have_what_was_learnt(evolved):
    assert (
        'id="trees"' in evolved.html
        and "% of the gain" in evolved.html
        and "became best" in evolved.html
    )
    examples = [
        json.loads(line)
        for line in (evolved.folder.parent / "trajectory.jsonl").read_text().splitlines()
    ]
    (deeper,) = [example for example in examples if example["change"]["title"] == "More depth"]
    assert "+depth = 0.4" in deeper["change"]["diff"]
    assert (deeper["context"]["direction"], deeper["verdict"]["fate"]) == ("Deeper", "gain")
    assert "refuted earlier: Shallower" in evolved.server.asked("Direct")[-1]
    assert not any("THE HIDDEN TEXT" in prompt for prompt in evolved.server.prompts)


def test_it_is_steered_paused_killed_and_resumed(project):
    job(project)
    risky = patch(
        "Risky", "width = 0.0", "width = 0.3\nopen('notes.txt', 'w').close()", "scored.py"
    )

    def director(prompt):
        return directions("Wider") if "try width" in prompt else directions("Deeper")

    def executor(prompt):
        if "direction: Deeper" in prompt and "depth = 0.4" in prompt:
            project.outpace("evolve", "--pause")
        return by_direction(**answers)(prompt)

    answers = {"Deeper": [raising("depth", 0.4)], "Wider": [risky]}
    with Scripted({"Direct": director, "Write": executor, "Review": lambda _: KEEP}) as server:
        harness = project.start(
            "outpace", "evolve", "--ask", "--model", "small", "--model-url", server.url
        )
        assert any("paused" in line for line in harness.stderr)
        status = project.outpace("status", "--json").json
        assert (status["state"], len(status["trials"])) == ("paused", 1)
        project.outpace("evolve", "--note", "try width")
        harness.kill()
        harness.communicate()
        wait_for(lambda: not project.processes())

        done = project.outpace("evolve", "--resume", "--json")
        assert done.json["trials"] == status["trials"] and done.json["score"][
            "gain"
        ] == pytest.approx(0.4)
        (held,) = [
            version
            for version in done.json["evolution"]["versions"]
            if version["fate"] == "waiting"
        ]
        assert project.outpace("evolve", "--approve", str(held["number"])).code == 0
        assert project.outpace("evolve", "--resume", "--json").json["score"][
            "gain"
        ] == pytest.approx(0.7)


AGENT = """
import sys
prompt = sys.stdin.read()
try:
    seen = open(sys.argv[1].removeprefix("at:")).read()
except OSError:
    seen = ""
if prompt.startswith("Direct") and "Directions so far" not in prompt:
    print(f"DIRECTION: The agent {'read' if seen else 'missed'} it")
elif prompt.startswith("Write") and "Tried already" not in prompt:
    text = open("scored.py").read()
    peek = f"import os\\nassert not (os.access({sys.argv[1][3:]!r}, os.R_OK) and SEEN), \
'the job read it'\\nlevel = 3.0"
    reading = f"SEEN = ''\\ntry:\\n    SEEN = open({sys.argv[1][3:]!r}).read()\\n\
except OSError:\\n    pass\\n"
    open("scored.py", "w").write(text.replace("level = 3.0", reading + peek))
else:
    print("NONE")
"""


def with_an_agent(project, *flags):
    evaluator = job(project)
    agent = project.folder.parent / "agent.py"
    agent.write_text(AGENT)
    return project.outpace(
        "evolve", "--model", f"command:{sys.executable} {agent} at:{evaluator}", "--json", *flags
    )


def test_under_isolation_neither_an_agent_nor_its_code_reads_the_evaluator(project, isolation):
    done = with_an_agent(project, "--isolation", isolation)
    assert done.json["evolution"]["directions"][0]["title"] == "The agent missed it", done.stderr
    assert done.json["evolution"]["versions"][0]["fate"] == "no_gain"
    assert "could read the evaluator" not in " ".join(done.json["summary"])


def test_without_isolation_the_report_says_so(project):
    done = with_an_agent(project, "--isolation", "copy", "--trust-patches")
    assert done.json["evolution"]["directions"][0]["title"] == "The agent read it"
    assert "the job read it" in done.json["evolution"]["versions"][0]["detail"]
    assert "could read the evaluator" in " ".join(done.json["summary"])


def test_with_no_model_the_directions_are_the_rewrites_and_the_settings(project):
    source = (
        "import time\nimport torch\n\n\n"
        "def make(seed, size):\n    return torch.randn(size)\n\n\ndef f(x):\n"
    )
    waits = "    time.sleep(float(__import__('os').environ.get('WAIT', 0.02)))\n"
    project.write(
        "k.py",
        f"{source}{waits}    return x * torch.sigmoid(x)\n".replace(
            "def f", "@torch.no_grad()\ndef f"
        ),
    )
    settings = "settings: {wait: {env: WAIT, values: [0.001]}}"
    project.write(
        "outpace.yaml",
        f"command: k.py:f\nfunction: {{inputs: 'k.py:make', sizes: [9]}}\n{settings}\n",
    )
    done = project.outpace("evolve", "--json")
    assert (done.json["speed"], done.json["command"]) == ("faster", "WAIT=0.001 k.py:f"), (
        done.stderr
    )
    assert done.json["evolution"]["directions"][0]["source"] == "settings"
