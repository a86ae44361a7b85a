"""Input past the stated limits is refused, and text stays text."""

import io
import os
import pty
import re
import shlex
import sqlite3
import subprocess
import zlib

import pytest
from scripted import Scripted, patch

from outpace.job import config_files
from outpace.job.command import Command
from outpace.patches import replies

BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{{', '.join(f'k{k}: *a{n - 1}' for k in range(20))}}}\n" for n in range(1, 9)
)
HOSTILE = "<b>$(touch pwned)`id`\x1b]0;title\x07\x1b[2J[red]\u202e"


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.yaml", BOMB, "aliases stand for more than 100,000"),
        ("a.yaml", "a: &a {b: *a}", "lies inside"),
        ("a.yaml", "[" * 500_000, "nested more than 64"),
        ("a.yaml", "- " * 100_000, "nested more than 64"),
        ("a.json", "[" * 500_000, "nested more than 64"),
        ("a.json", '{"a":' * 65 + "1" + "}" * 65, "nested more than 64"),
        ("a.toml", "a = " + "[" * 70 + "]" * 70, "nested more than 64"),
        ("a.toml", "a = " + "[" * 100_000, "nested"),
        ("a.json", " " * (1 << 20) + "{}", "larger than 1 MiB"),
    ],
    ids=range(9),
)
def test_a_config_past_the_limits_is_refused(name, text, said):
    with pytest.raises(ValueError, match=said):
        config_files.with_value(name, text, "a", 1)


def test_a_config_at_the_limit_is_edited():
    text = '{"a":' * 64 + "1" + "}" * 64
    assert config_files.with_value("a.json", text, ".".join("a" * 64), 2) == text.replace("1", "2")


@pytest.mark.parametrize(
    ("name", "text", "words", "said"),
    [
        ("outpace.yaml", BOMB, ["doctor"], "aliases stand for"),
        ("outpace.yaml", "settings: " + "[" * 100_000, ["doctor"], "nested more than 64"),
        ("outpace.yaml", "#" * (2 << 20), ["doctor"], "larger than 1 MiB"),
        (
            "t.csv",
            ",".join(["task", "status", "throughput", *(f"knob.k{n}" for n in range(50_000))]),
            [],
            "columns",
        ),
        ("t.csv", "task,status,throughput,knob.a\n" + "x" * 200_000, [], "line 2"),
        ("e.json", '{"format": 1, "studies": ' + "[" * 100_000, [], "nested"),
    ],
    ids=range(6),
)
def test_a_file_past_the_limits_gets_two_lines(project, name, text, words, said):
    project.write(name, text)
    done = project.outpace(*(words or ["experience", "import", name]))
    assert (done.code, len(done.stderr.splitlines())) == (2, 2)
    assert said in done.stderr


def test_an_overlong_patch_is_refused():
    with pytest.raises(replies.Refused, match="longer than 200,000"):
        replies.applied(patch("long", "a", "b" * 200_000), {"tiny.py": "a\n"})


def on_a_terminal(project, *words):
    ours, theirs = pty.openpty()
    process = project.start("outpace", *words, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = io.BytesIO()
    with (
        open(ours, "rb", buffering=0) as terminal,
        pytest.raises(OSError),
    ):  # which is how a terminal ends
        while True:
            shown.write(terminal.read(4096))
    process.wait()
    return shown.getvalue().decode()


def test_names_cannot_steer_the_terminal(project):
    project.write(
        "t.csv", f"task,status,throughput,knob.a\n{HOSTILE},ok,1,{HOSTILE}\n{HOSTILE},ok,2,b\n"
    )
    project.outpace("experience", "import", "t.csv")
    for words in (["replay", "t.csv", "--trials", "2"], ["optimize", "--", HOSTILE, "x"]):
        shown = on_a_terminal(project, *words)
        assert "[red]" in shown
        assert not [code for code in ("\x1b]0", "\x07", "\x1b[2J", "\u202e") if code in shown]


def test_a_shell_reads_a_printed_command_as_its_words(tmp_path):
    words = ["printf", r"%s\0", HOSTILE, "a b", "'", "", "*", "~", "a\nb", "!!"]
    printed = subprocess.check_output(
        ["bash", "-c", Command.from_words(words).text()], cwd=tmp_path
    )
    assert printed.decode().split("\0")[:-1] == words[2:]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_no_token_reaches_a_stored_file_or_a_prompt(project, tmp_path):
    secrets = [f"plain-words-number-{word}" for word in ("one", "two", "three")]
    project.environment |= {"SERVICE_TOKEN": secrets[0], "LOGIN_SECRET": secrets[1]}
    options = 'parser.add_argument("--api-key"); parser.add_argument("--login")\n'
    options += 'parser.add_argument("--account", default=os.environ.get("SERVICE_TOKEN"))\nargs = '
    project.add("tiny.py", "args = ", options, "# SETUP", "print(args, os.environ)")
    crash = patch(
        "crash", "position = 0", "position = int(str([args.login, args.api_key, args.account]))"
    )
    spec = project.folder / "outpace.yaml"
    with Scripted({"Write": [crash]}) as server:
        flags = [
            "--model",
            "small",
            "--model-url",
            server.url,
            "--trust-patches",
            "--trials",
            "2",
            "--patches",
            "1",
        ]
        command = shlex.split(
            f"python tiny.py --steps 6 --login {secrets[1]} --api-key {secrets[2]}"
        )
        said = [project.outpace("init", "--", *command)]
        project.write("outpace.yaml", re.sub(r"(?m)^settings:\n(  .*\n)*", "", spec.read_text()))
        said.append(project.outpace("optimize", "--no-rewrites", *flags, "--", *command))
    assert any("ValueError" in prompt for prompt in server.prompts), said[-1].stderr
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    for path in tmp_path.rglob("*.sqlite"):
        rows = sqlite3.connect(path).execute(
            f"SELECT body FROM {'records' if path.stem == 'journal' else 'studies'}"
        )
        stored += [zlib.decompress(body) for (body,) in rows]
    texts = [
        *server.prompts,
        *(done.stdout + done.stderr for done in said),
        *(str(content) for content in stored),
    ]
    assert not [(secret, text[:80]) for secret in secrets for text in texts if secret in text]
