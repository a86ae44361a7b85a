"""Seeded property tests of the settings editors, the failure reader and the probe's wire format."""

import argparse
import contextlib
import json
import math
import shlex
import socket
import struct
import subprocess
import tempfile
import tomllib
from pathlib import Path

import tomlkit
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from outpace.job import config_files, flags, shell
from outpace.job.spec import Setting
from outpace.probe import channel
from outpace.run.failures import triage
from outpace.run.listener import Listener
from outpace.verify.evidence import unpack

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=8)
tricky = st.sampled_from(
    ["no", "on", "1e3", "0x1", "~", "a: b", "#", "", " x", "a\nb", "NO", "*a", "1_000", "auto"]
)
scalars = (
    st.booleans()
    | st.integers(-9, 10**6)
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts
    | tricky
)
names = st.from_regex(r"[a-z][a-z_]{0,4}", fullmatch=True)
trees = st.dictionaries(
    names,
    st.recursive(
        scalars | st.lists(scalars, max_size=2),
        lambda inner: st.dictionaries(names, inner),
        max_leaves=6,
    ),
    max_size=4,
)
# Written and read by the libraries that jobs use, which are not the editor's.
FORMATS = [
    ("a.json", json.dumps, json.loads),
    ("a.json", lambda data: json.dumps(data, indent="\t", ensure_ascii=False), json.loads),
    (
        "a.yaml",
        lambda data: "# kept\n" + yaml.safe_dump(data, default_style=None, sort_keys=False),
        yaml.safe_load,
    ),
    (
        "a.yaml",
        lambda data: "# kept\n" + yaml.safe_dump(data, default_flow_style=True),
        yaml.safe_load,
    ),
    (
        "a.toml",
        lambda data: "# kept\n" + tomlkit.dumps(data).replace("\\e", "\\u001b"),
        tomllib.loads,
    ),
]


@seeded
@given(trees, st.sampled_from(FORMATS), scalars, st.booleans(), st.data())
def test_an_edit_changes_one_key_of_a_config_and_no_other(tree, kind, value, crlf, data):
    name, write, read = kind
    text = write(tree).replace("\n", "\r\n" if crlf else "\n")
    key = data.draw(st.sampled_from([*dict(config_files.leaves(tree)), "new1", "new1.inner"]))
    wanted = place = read(text)
    *parents, last = key.split(".")
    for parent in parents:
        place = place.setdefault(parent, {})
    place[last] = value

    edited = config_files.with_value(name, text, key, value)
    assert json.dumps(read(edited), sort_keys=True) == json.dumps(wanted, sort_keys=True)
    assert edited.startswith("# kept") == text.startswith("# kept")


values = texts.filter(lambda text: not text.startswith(("-", "$@", "${@"))) | st.sampled_from(
    ["a.py", "a=b", "$(id)"]
)
options = st.lists(
    st.tuples(st.sampled_from(["--a", "--ab", "--c-d"]), values, st.booleans()), max_size=4
)


def spelled(given):
    return [
        word
        for flag, value, joined in given
        for word in ([f"{flag}={value}"] if joined else [flag, value])
    ]


def parsed(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--a", "--ab", "--c-d"):
        parser.add_argument(flag)
    return vars(parser.parse_args(words))


@seeded
@given(options, values, st.sampled_from(["space", "equals"]))
def test_a_flag_gets_its_value_on_a_command(given, value, style):
    launch = ["torchrun", "--nproc-per-node", "2", "train.py"]
    words = flags.applied(
        [*launch, *spelled(given)], Setting(flag="--a", style=style, values=[1]), value
    )
    assert words[:4] == launch
    assert parsed(words[4:]) == parsed(spelled(given)) | {"a": value}


@seeded
@given(
    options,
    values,
    st.sampled_from([" ", " \\\n  ", "\t"]),
    st.sampled_from(["", " 2>&1 | cat", " # --a 9"]),
)
def test_a_flag_gets_its_value_in_a_script_as_bash_reads_it(given, value, space, end):
    line = space.join(["python", "train.py", *map(shlex.quote, spelled(given))]) + end
    statement = shell.launch_statement(f"# python old.py --a 1\n{line}\n", ["train.py"])
    edit = flags.edit(statement.words, Setting(flag="--a", values=[1]), value)
    script = "python() { printf '%s\\0' \"$@\"; }\n" + statement.rewritten(
        edit.replaced, edit.added, edit.after
    )
    words = subprocess.check_output(["bash", "-c", script]).decode().split("\0")[1:-1]
    assert parsed(words) == parsed(spelled(given)) | {"a": value}


FAILURES = {
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.": "device_oom",
    (
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: "
        "you tried to allocate 2147483648 bytes."
    ): "host_oom",
    (
        "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, remote process exited"
    ): "communication",
    "train.py: error: unrecognized arguments: --fast": "bad_setting",
}
chatter = st.lists(
    st.from_regex(
        r"(step [0-9]{1,4}: loss [0-9]\.[0-9]{2}|INFO saving|[ 0-9%|#]{0,30})", fullmatch=True
    )
)


@seeded
@given(
    st.sampled_from(sorted(FAILURES)),
    chatter,
    chatter,
    st.sampled_from(["", "[rank3]: ", " 12: ", "\x1b[31m"]),
)
def test_a_failure_is_read_the_same_among_any_chatter(line, before, after, prefix):
    reading = triage.read("\n".join([*before, prefix + line, *after]))
    assert reading.cause == FAILURES[line]
    assert reading.requested_bytes == (2 << 30 if reading.cause.endswith("oom") else None)


@seeded
@given(
    st.lists(st.text() | st.sampled_from(" ".join(FAILURES).split()) | st.just("9" * 400)),
    st.sampled_from(" \n\r"),
)
def test_any_log_gets_a_reading(parts, glue):
    reading = triage.read(glue.join(parts))
    assert triage.Reading.model_validate_json(reading.model_dump_json()) == reading


@seeded
@given(st.lists(st.floats()))
def test_numbers_cross_the_wire_bit_for_bit(numbers):
    assert unpack(channel.pack(numbers)).astype("<f8").tobytes() == struct.pack(
        f"<{len(numbers)}d", *numbers
    )


@seeded
@given(
    st.lists(st.dictionaries(names, st.text() | st.floats(allow_nan=False)), max_size=4),
    st.integers(1, 300),
)
def test_events_arrive_whole_however_the_stream_is_cut(events, size):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Listener(Path(folder))) as listener,
    ):
        with socket.create_server(f"{folder}/tap", family=socket.AF_UNIX) as tap:
            with contextlib.closing(
                channel.Channel({"address": f"{folder}/tap", "token": listener.token})
            ) as link:
                for event in events:
                    link.send("update", fields=event, worst=math.inf)
            with tap.accept()[0] as accepted, accepted.makefile("rb") as stream:
                wire = stream.read()
        heard = []
        with socket.socket(socket.AF_UNIX) as sender:
            sender.connect(listener.address)
            for start in range(0, len(wire), size):
                sender.sendall(wire[start : start + size])
                heard += [event for _, event in listener.poll(0)]
            sender.sendall(b'{"event": "cut sh')  # by a kill
        while {"event": "closed"} not in heard:
            heard += [event for _, event in listener.poll(5)]
    assert heard[:-1] == [
        {"event": "update", "fields": event, "worst": math.inf} for event in events
    ]
