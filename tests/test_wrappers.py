"""A setting is changed where a wrapper sets it.

The wrappers really run, in front of a job that prints what it got.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from outpace.errors import OutpaceError
from outpace.job import discovery, flags, variant, yaml_file
from outpace.job.command import Command
from outpace.job.facts import Description, Facts
from outpace.job.layout import Layout
from outpace.job.spec import Job, Locked, Setting

JOB = (
    "import json, os, sys\nprint(json.dumps([sys.argv[1:], os.environ.get('N')]))\n"
    "# loss.backward()\n"
)
ACC = {"flag": "--acc", "current": 4}
ADDED = {"flag": "--fast", "style": "switch", "current": False}
REMOVED = {"flag": "--ckpt", "style": "switch", "current": True}
N = {"env": "N", "current": 4}
RUN = "import os, shlex, subprocess, sys\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        (folder / name).chmod(0o755)


def arrived(folder, command):
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MAKEFLAGS": "-s",
    }
    output = subprocess.check_output(
        ["bash", "-c", command], cwd=folder, env=environment, text=True
    )
    return next(json.loads(line) for line in output.splitlines() if line.startswith("["))


def built(folder, command, files, setting, value, **more):
    write(folder, {"t.py": JOB, **files})
    job = Job(command=command, settings={"x": Setting(values=[value], **setting)}, **more)
    return variant.build(folder, job, {"x": value})


def marked(texts, side):
    """`<<old|new>>` in a text stands for the one edit that is expected."""
    return {
        name: re.sub(r"<<(.*?)\|(.*?)>>", rf"\{side}", text, flags=re.S)
        for name, text in texts.items()
    }


SH = "bash run.sh"
PY = "python go.py"
VALUES = [
    {"": SH, "run.sh": "bash in.sh\n", "in.sh": "ACC=${ACC:-<<4|8>>}\npython t.py --acc $ACC\n"},
    {
        "": SH,
        "run.sh": "export ACC=<<4|8>>\n./in.sh\n",
        "in.sh": '#!/bin/sh\npython t.py --acc "${ACC:-2}"\n',
    },
    {
        "": SH,
        "run.sh": 'ACC=<<4|8>> bash "$(dirname "$0")/s/in.sh"\n',
        "s/in.sh": ": ${ACC:=2}\npython t.py --acc=$ACC",
    },
    {"": "ACC=<<4|8>> bash run.sh", "run.sh": "ACC=${ACC:-2}\npython t.py --acc $ACC\n"},
    {"": "bash run.sh <<4|8>>", "run.sh": 'A=${1:-2}\nshift\npython t.py --acc $A "$@"\n'},
    {
        "": "bash run.sh --acc <<4|8>>",
        "run.sh": 'bash in.sh "$@"',
        "in.sh": 'exec python t.py --acc 2 "$@"\n',
    },
    {"": "bash run.sh --acc 2", "run.sh": 'python t.py "$@" --acc <<4|8>>\n'},
    {
        "": SH,
        "run.sh": 'ARGS=(\n  --acc <<4|8>>  # why\n)\nARGS+=(--lr 4)\npython t.py "${ARGS[@]}"\n',
    },
    {"": SH, "run.sh": 'A=<<4|8>>\nCMD="t.py \\\n --acc $A --lr 4"\nbash -c "python $CMD" | cat\n'},
    {"": SH, "run.sh": "A=4\npython t.py --acc <<$A|8>> --eval-acc $A\n"},
    {"": SH, "run.sh": "A=<<4|8>>\npython t.py --acc $A --out runs/a$A\n"},
    {"": SH, "run.sh": "if true; then A=<<4|8>>; else A=64; fi\npython t.py --acc $A\n"},
    {"": SH, "run.sh": "A=<<$(echo 4)|8>>\npython t.py --acc $A\n"},
    {
        "": SH,
        "run.sh": ". ./vars.sh\ngo() { python t.py --acc $1; }\ngo $A\n",
        "vars.sh": "A='<<4|8>>' # é\n",
    },
    {
        "": SH,
        "run.sh": "A=(--acc 4)\n[ -e no ] && A+=(--acc 64)\npython t.py ${A[@]}<<| --acc 8>>\n",
    },
    {"": SH, "run.sh": "set -ea\nA=<<4|8>>\nbash in.sh\n", "in.sh": "python t.py --acc $A\n"},
    {"": SH, "run.sh": "cd sub\nbash in.sh\n", "sub/in.sh": "python ../t.py --acc <<4|8>>\n"},
    {
        "": "bash run.sh --steps <<4|8>>",
        "run.sh": (
            "A=2\nwhile [ $# -gt 0 ]; do case $1 in --steps) A=$2; shift 2;; esac; done\n"
            'python t.py --acc "$A"'
        ),
    },
    {"": SH, "run.sh": 'OUT=$(python t.py --acc <<4|8>>)\necho "$OUT"\n'},
    {"": SH, "run.sh": "cd . && python t.py 2>/dev/null --acc <<4|8>>\n"},
    {"": SH, "run.sh": "python t.py \\\n  `# why` \\\n  --acc <<4|8>>\n"},
    {
        "": "make go-a",
        "Makefile": "define go\n\t@python t.py --acc <<4|8>>\nendef\ngo-%:\n\t$(go)\n",
    },
    {
        "": PY,
        "go.py": RUN + 'if os.system("python t.py --acc %d" % <<4|8>>) != 0:\n    sys.exit(1)\n',
    },
    {
        "": PY,
        "go.py": (
            'import subprocess as s\ns.Popen(args=["python", "t.py", "--acc=<<4|8>>"]).wait()\n'
        ),
    },
    {"": "env -u X nice -n 4 bash run.sh", "run.sh": "timeout 400 python t.py --acc <<4|8>>\n"},
    {
        "": "make train",
        "Makefile": "A ?= <<4|8>> # why\n\ntrain: data\n\t@python t.py --acc $(A)\ndata:\n\ttrue\n",
    },
    {"": "make train A=<<4|8>>", "Makefile": "A := 2\ntrain:\n\tpython t.py \\\n\t  --acc ${A}\n"},
    {
        "": "make",
        "Makefile": "all:\n\t$(MAKE) go\ngo: A = <<4|8>>\ngo:\n\tA=$(A) sh in.sh\n",
        "in.sh": "python t.py --acc $A",
    },
    {
        "": "make -f m.mk b",
        "m.mk": "a:\n\tpython t.py --acc 4 --lr 1\nb:\n\tpython t.py --acc <<4|8>>\n",
    },
    {
        "": PY,
        "go.py": RUN
        + 'é = 1; subprocess.run([sys.executable, "t.py", "--acc", "<<4|8>>"], check=True)\n',
    },
    {"": PY, "go.py": RUN + 'A = <<4|8>>\nos.system(f"python t.py --acc {A} --lr 4")\n'},
    {"": PY, "go.py": RUN + 'A = 4\nos.system(f"python t.py --acc <<{A}|8>> --lr {A}")\n'},
    {
        "": PY,
        "go.py": RUN
        + 'A = os.getenv("A", "<<4|8>>")\nos.execvp("python", ["python", "t.py", f"--acc={A}"])\n',
    },
    {"": PY, "go.py": RUN + 'os.execlp("python", "python", "t.py", "--acc", str(<<4|8>>))\n'},
    {
        "": "python go.py --acc <<4|8>>",
        "go.py": RUN + 'subprocess.call(["python", "t.py"] + sys.argv[1:])\n',
    },
    {
        "": PY,
        "go.py": RUN
        + 'O = {"acc": <<4|8>>, "lr": 4}\ndef go(c):\n    sys.exit(subprocess.call(c))\n'
        "def main():\n"
        '    c = ["python", "t.py"]\n    for k, v in O.items():\n        c += [f"--{k}", str(v)]\n'
        "    go(c)\nmain()\n",
    },
    {
        "": PY,
        "go.py": RUN
        + 'import argparse\np = argparse.ArgumentParser()\np.add_argument("--n", default=<<4|8>>)\n'
        'a = p.parse_args()\nsubprocess.run(shlex.split("bash in.sh {}".format(a.n)))\n',
        "in.sh": "python t.py --acc $1\n",
    },
    {
        "": "python -m pkg.go",
        "pkg/go.py": RUN + 'subprocess.run("python -m t --acc <<4|8>>", shell=True)\n',
    },
    {
        "": PY,
        "go.py": "\ufeff"
        + RUN.replace("\n", "\r\n")
        + 'A = <<4|8>>\r\nos.system(f"python t.py --acc {A}")\r\n',
    },
]
ADDITIONS = [
    {"": SH, "run.sh": "bash in.sh\n", "in.sh": "python t.py --acc 4<<| --fast>> 2>&1\n"},
    {
        "": "bash run.sh<<| --fast>>",
        "run.sh": 'bash in.sh "$@"\n',
        "in.sh": 'python t.py "$@" --acc 4\n',
    },
    {"": SH, "run.sh": "bash in.sh<<| --fast>>\n", "in.sh": 'python t.py "$@"\n'},
    {"": SH, "run.sh": 'A=${1:-4}\npython t.py --acc $A "${@:2}"<<| --fast>>\n'},
    {"": SH, "run.sh": "[ -e no ] && F=--fast\npython t.py $F<<| --fast>>\n"},
    {"": "make train", "Makefile": "A = 4\ntrain:\n\tpython t.py --acc $(A)<<| --fast>>\n"},
    {"": PY, "go.py": RUN + 'subprocess.run(["python", "t.py", "--acc", "4"<<|, "--fast">>])\n'},
    {"": PY, "go.py": RUN + 'A = 4\nos.system(f"python t.py --acc {A}<<| --fast>>")\n'},
    {
        "": "python go.py<<| --fast>>",
        "go.py": RUN + 'subprocess.run(["python", "t.py", *sys.argv[1:]])\n',
    },
    {"": PY, "go.py": RUN + 'os.system("python t.py<<| --fast>> --acc " + str(4))\n'},
]
REMOVALS = [
    {
        "": SH,
        "run.sh": "bash in.sh\n",
        "in.sh": "python t.py --acc 4<< \\\n  --ckpt|>>\necho --ckpt\n",
    },
    {"": "bash run.sh<< --ckpt|>> --acc 4", "run.sh": 'python t.py "$@"\n'},
    {"": "make", "Makefile": "F = --acc 4<< --ckpt|>>\ntrain:\n\tpython t.py $(F)\n"},
    {"": PY, "go.py": RUN + 'subprocess.run(["python", "t.py"<<, "--ckpt"|>>, "--acc", "4"])\n'},
    {
        "": PY,
        "go.py": RUN
        + 'c = ["python", "t.py"]\nif c:\n    <<c.append("--ckpt")|pass>>\nsubprocess.run(c)\n',
    },
]
VARIABLES = [
    {"": "<<|N=8 >>bash run.sh", "run.sh": "python t.py\n"},
    {"": SH, "run.sh": "bash in.sh\n", "in.sh": "export N=<<4|8>>\npython t.py\n"},
    {"": SH, "run.sh": "export N=${N:-<<4|8>>}\npython t.py\n"},
    {"": "N=2 bash run.sh", "run.sh": "env N=<<4|8>> python t.py\n"},
    {"": "nice env N=<<4|8>> python t.py"},
    {"": "make", "Makefile": "export N := <<4|8>>\ntrain:\n\tpython t.py\n"},
    {
        "": PY,
        "go.py": RUN + 'subprocess.run(["python", "t.py"], env={**os.environ, "N": "<<4|8>>"})\n',
    },
    {
        "": PY,
        "go.py": RUN + 'e = os.environ.copy()\ne["N"] = str(<<4|8>>)\n'
        'subprocess.run(["python", "t.py"], env=e)\n',
    },
]
CASES = [
    *((texts, ACC, 8) for texts in VALUES),
    *((texts, ADDED, True) for texts in ADDITIONS),
    *((texts, REMOVED, False) for texts in REMOVALS),
    *((texts, N, 8) for texts in VARIABLES),
]


def check_the_edit(folder, texts, setting, value):
    files, wanted = marked(texts, 1), marked(texts, 2)
    command = files.pop("")
    found = built(folder, command, files, setting, value)
    assert found.command == Command.from_text(wanted.pop(""))
    assert {name: text.decode() for name, text in found.files.items()} == {
        n: t for n, t in wanted.items() if t != files[n]
    }
    return found


@pytest.mark.parametrize(("texts", "setting", "value"), CASES)
def test_a_setting_is_changed_where_it_is_set_and_arrives(project, texts, setting, value):
    found = check_the_edit(project.folder, texts, setting, value)
    write(project.folder, found.files)
    arguments, variable = arrived(project.folder, found.command.text())
    assert (
        variable == "8"
        if "env" in setting
        else flags.is_set(["t.py", *arguments], Setting(values=[value], **setting), value)
    )


@pytest.mark.parametrize(
    ("texts", "setting", "value"),
    [
        (
            {
                "": "pixi run -e gpu train",
                "pixi.toml": '[tasks]\ntrain = "python t.py --acc <<4|8>>"\n',
            },
            ACC,
            8,
        ),
        (
            {"": "pixi run train<<| --fast>>", "pixi.toml": '[tasks]\ntrain = "python t.py"\n'},
            ADDED,
            True,
        ),
        (
            {
                "": "pixi run train",
                "pyproject.toml": '[tool.pixi.tasks]\nother = "python t.py --acc 4"\n'
                'train = { cmd = ["python", "t.py", "--acc", "<<4|8>>"], depends-on = [] }\n',
            },
            ACC,
            8,
        ),
        (
            {
                "": "pixi run train",
                "pixi.toml": '[tasks.train]\nargs = [{ arg = "a", default = "<<4|8>>" }]\n'
                'cmd = "python t.py --acc {{ a }}"\n',
            },
            ACC,
            8,
        ),
        (
            {
                "": "pixi run train",
                "pixi.toml": '[tasks]\ntrain = { cmd = "python t.py", env = { N = "<<4|8>>" } }\n',
            },
            N,
            8,
        ),
        ({"": "pixi run python t.py", "pixi.toml": '[activation.env]\r\nN = "<<4|8>>"\r\n'}, N, 8),
        (
            {
                "": "poetry run poe train",
                "pyproject.toml": "[tool.poe.tasks]\ntrain = 'python t.py --acc <<4|8>>'\n",
            },
            ACC,
            8,
        ),
        (
            {"": "uv run --with a.py -p 3.11 bash run.sh", "run.sh": "python t.py --acc <<4|8>>\n"},
            ACC,
            8,
        ),
        ({"": "conda run -n x train<<| -n 8>>"}, {"flag": "-n"}, 8),
        ({"": "micromamba run -p x python t.py<<| -p 8>>"}, {"flag": "-p"}, 8),
        ({"": "uv run --project a -m t<<| --project 8>>"}, {"flag": "--project"}, 8),
        (
            {"": SH, "run.sh": "uv run accelerate launch<<| --mp 8>> t.py\n"},
            {"flag": "--mp", "launcher": True},
            8,
        ),
        (
            {"": "sbatch --export=ALL,A=<<4|8>> run.sh", "run.sh": "srun python t.py --acc $A\n"},
            ACC,
            8,
        ),
    ],
)
def test_a_launchers_own_words_are_not_the_jobs(tmp_path, texts, setting, value):
    check_the_edit(tmp_path, texts, setting, value)


def test_a_variable_of_the_users_shell_is_given_on_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("ACC", "4")
    check_the_edit(
        tmp_path, {"": "<<|ACC=8 >>bash run.sh", "run.sh": "python t.py --acc ${ACC:-2}\n"}, ACC, 8
    )


def discovered(folder, command, files, arguments="", **seen):
    write(folder, {"t.py": JOB, **files})
    description = Description(arguments=arguments.split(), **seen)
    job = discovery.discover(Facts(Layout.of(folder, Command.from_text(command)), description))
    (folder / "outpace.yaml").write_text(yaml_file.text(job))
    return yaml_file.read(folder / "outpace.yaml")


BATCHES = {
    "arguments": "t.py --batch-size 2 --grad-accum 4",
    "samples": 8,
    "micro_batches": 4,
    "sources": ["t.py"],
}


def test_the_line_that_the_probe_saw_is_changed_and_a_derived_value_is_left(tmp_path):
    inner = (
        "BS=2\nACC=$((8 / BS))\npython t.py --batch-size $BS --grad-accum $ACC\n"
        "python t.py --evaluate --batch-size 64 --grad-accum 1\n"
    )
    job = discovered(tmp_path, SH, {"run.sh": "bash in.sh\n", "in.sh": inner}, **BATCHES)
    assert (job.settings["batch_size"].file, job.launch_line, job.editable) == (
        "in.sh",
        "in.sh:3",
        ["t.py"],
    )
    found = variant.build(tmp_path, job, job.completed({"batch_size": 8}))
    assert found.files == {"in.sh": inner.replace("BS=2", "BS=8").encode()}


@pytest.mark.parametrize(
    ("command", "files", "why"),
    [
        ("make train", {"Makefile": "train:\n\t$(call start,$@)\n"}, "make takes no flag"),
        (SH, {"run.sh": "/opt/start\n"}, "passes no arguments on"),
        (PY, {"go.py": "import cluster\ncluster.submit()\n"}, "passes no arguments on"),
    ],
)
def test_a_setting_with_no_place_is_not_searched(tmp_path, command, files, why):
    job = discovered(tmp_path, command, files, **BATCHES)
    assert not job.settings and why in job.unreachable["batch_size"]


def test_the_script_that_is_run_is_editable_among_many_files(tmp_path):
    files = {f"m{number}.py": "torch.ones(1)\n" for number in range(30)}
    assert "t.py" in discovered(tmp_path, "python t.py", files, sources=[*files, "t.py"]).editable


def test_a_locked_wrapper_is_not_changed(tmp_path):
    with pytest.raises(OutpaceError) as error:
        built(
            tmp_path,
            SH,
            {"run.sh": "python t.py --acc 4\n"},
            ACC,
            8,
            locked=Locked(files=["run.sh"]),
        )
    assert "locked" in error.value.cause


@pytest.mark.parametrize(
    "command", ["uv run --frozen fit", "python -m pkg.cli", "A=1 poetry run fit"]
)
def test_the_source_behind_a_module_or_a_console_script_is_found_without_running(tmp_path, command):
    files = {"pyproject.toml": '[project.scripts]\nfit = "pkg.cli:main"\n', "src/pkg/cli.py": JOB}
    job = discovered(tmp_path, f"{command} --batch-size 2 --grad-accum 4", files)
    assert job.editable == ["src/pkg/cli.py"] and job.settings["batch_size"].values == [8, 4]


SPEC = """command: bash outer.sh
settings:
  delay: {flag: --delay, current: 0.05, values: [0.0]}
  mode: {flag: --mode, current: plain, values: [crash]}
"""


@pytest.mark.slow
def test_optimize_delivers_through_two_scripts_and_reports_what_did_not_arrive(project):
    inner = "DELAY=${DELAY:-0.05}\npython tiny.py --delay $DELAY --config job.json --steps 14\n"
    files = {
        "outer.sh": "bash inner.sh\n",
        "inner.sh": inner,
        "job.json": '{"mode": "plain"}',
        "outpace.yaml": SPEC,
    }
    write(project.folder, files)
    project.add("tiny.py")
    result = project.outpace("optimize", "--json", "--no-rewrites").json
    assert [(change["name"], change["file"]) for change in result["changes"]] == [
        ("delay", "inner.sh")
    ]
    lost = [trial for trial in result["trials"] if "mode" in trial["settings"]]
    assert [(trial["fate"], trial["speedup"]) for trial in lost] == [("no_effect", None)]
    assert not result["findings"]["conflicts"]
    assert any(
        "mode=crash did not reach the job: the job replaces it with plain" in note
        for note in result["notes"]
    )
    assert project.outpace("apply").code == 0
    assert (project.folder / "inner.sh").read_text() == inner.replace("0.05", "0.0")
