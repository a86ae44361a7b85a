"""Commands, config files and `outpace.yaml`, without running a job."""

import pytest

from outpace import units
from outpace.errors import OutpaceError
from outpace.job import config_files, discovery, variant, yaml_file
from outpace.job.command import Command
from outpace.job.facts import Description, Facts
from outpace.job.layout import Layout
from outpace.job.spec import Job, Setting
from outpace.redaction import redact
from outpace.workloads.training import touches


def changed(folder, command, value, **setting):
    job = Job(command=command, settings={"x": Setting(values=[value], **setting)})
    return variant.build(folder, job, {"x": value})


@pytest.mark.parametrize(
    ("command", "setting", "value", "expected"),
    [
        ("python t.py --bs 2 -v", {"flag": "--bs"}, 8, "python t.py --bs 8 -v"),
        ("python t.py --bs=2", {"flag": "--bs"}, 8, "python t.py --bs=8"),
        ("python t.py --a-b 2", {"flag": "--a_b"}, 8, "python t.py --a-b 8"),
        ("python t.py", {"flag": "--c", "style": "equals"}, True, "python t.py --c=True"),
        ("python t.py --ckpt --x 1", {"flag": "--ckpt"}, False, "python t.py --ckpt=False --x 1"),
        (
            "python t.py --ckpt --x 1",
            {"flag": "--ckpt", "style": "switch"},
            False,
            "python t.py --x 1",
        ),
        (
            "python t.py --no-c",
            {"flag": "--c", "style": "switch", "opposite": "--no-c"},
            True,
            "python t.py --c",
        ),
        ("python t.py a.b=2", {"flag": "a.b", "style": "equals"}, 4, "python t.py a.b=4"),
        ("torchrun --n 2 t.py --n 3", {"flag": "--n"}, 9, "torchrun --n 2 t.py --n 9"),
        ("A=1 python 'my t.py'", {"env": "B"}, "x y", "A=1 B='x y' python 'my t.py'"),
        (
            "python t.py --bs 2 | tee log",
            {"flag": "--bs"},
            8,
            "bash -c 'python t.py --bs 8 | tee log'",
        ),
    ],
)
def test_a_setting_changes_only_its_own_words(tmp_path, command, setting, value, expected):
    assert changed(tmp_path, command, value, **setting).command.text() == expected


def test_a_flag_inside_a_shell_script_is_edited_in_place(tmp_path):
    script = (
        "# python old.py --bs 1\npython prepare.py\n"
        'torchrun t.py \\\n  --bs "$BS" \\\n  --lr 1 2>&1 | tee log\n'
    )
    (tmp_path / "run.sh").write_text(script)
    replaced = changed(tmp_path, "bash run.sh", 8, flag="--bs", file="run.sh")
    added = changed(tmp_path, "bash run.sh", True, flag="--compile", style="switch", file="run.sh")
    assert replaced.files["run.sh"].decode() == script.replace('"$BS"', "8")
    assert added.files["run.sh"].decode() == script.replace("--lr 1", "--lr 1 --compile")


@pytest.mark.parametrize(
    ("name", "text", "key", "value", "expected"),
    [
        ("a.yaml", "t:\n    bs:   2  # é\nl:\n- 1\n", "t.bs", 8, "t:\n    bs:   8  # é\nl:\n- 1\n"),
        ("a.yaml", "\ufeffa: 1\r\nb: 'x'\r\n", "c", "on", "\ufeffc: \"on\"\r\na: 1\r\nb: 'x'\r\n"),
        ("a.yaml", "a: &n 1\nb: *n\n", "a", 2, "a: &n 2\nb: *n\n"),
        ("a.yaml", "a: 1\n", "a", 1e-05, "a: 1.0e-05\n"),
        ("a.yaml", "a:\nb: 'no'\n", "a", "on", "a: \"on\"\nb: 'no'\n"),
        ("a.yaml", "a: 1\n", "b.c", 2, "b:\n  c: 2\na: 1\n"),
        ("a.json", '{"a": {"b": 1e-4, "c": 2}}', "a.c", 4, '{"a": {"b": 1e-4, "c": 4}}'),
        ("a.json", '{\n\t"a": 1\n}', "b", True, '{\n\t"b": true,\n\t"a": 1\n}'),
        ("a.toml", "[t]\nbs = 2 # keep\r\n", "t.bs", 8, "[t]\r\nbs = 8 # keep\r\n"),
    ],
)
def test_a_config_file_keeps_its_comments_and_layout(name, text, key, value, expected):
    assert config_files.with_value(name, text, key, value) == expected


def test_changing_an_alias_leaves_its_anchor_alone():
    text = config_files.with_value("a.yaml", "a: &n 1\nb: *n\n", "b", 2)
    assert dict(config_files.parse("a.yaml", text)) == {"a": 1, "b": 2}


def discover(folder, command, **seen):
    return discovery.discover(
        Facts(Layout.of(folder, Command.from_text(command)), Description(**seen))
    )


def test_a_job_that_cannot_run_here_is_read_from_its_command_and_config(tmp_path):
    (tmp_path / "launch.yaml").write_text("gradient_accumulation_steps: 99\n")
    (tmp_path / "job.toml").write_text(
        "[train]\nbatch_size = 2\ngrad_accum = 4\nlr = 0.1\n[eval]\nbatch_size = 1\n"
    )
    job = discover(
        tmp_path,
        (
            "accelerate launch --config_file launch.yaml "
            "t.py --config job.toml --gradient_checkpointing"
        ),
    )
    assert (job.settings["batch_size"].key, job.settings["batch_size"].values) == (
        "train.batch_size",
        [8, 4],
    )
    assert job.completed({"batch_size": 4}) == {"batch_size": 4, "grad_accum": 2}
    assert job.completed({"batch_size": 3}) is None
    assert job.settings["gradient_checkpointing"].values == [False]
    assert job.locked.optimizer == ["train.lr"]


def test_a_global_batch_is_never_offered_as_a_setting(tmp_path):
    assert not discover(
        tmp_path, "python t.py --batch-size 32", samples=32, micro_batches=1
    ).settings
    split = discover(
        tmp_path, "python t.py --batch-size 32 --grad-accum 4", samples=32, micro_batches=4
    )
    assert {name: setting.values for name, setting in split.settings.items()} == {
        "grad_accum": [1, 2]
    }
    sized = discover(
        tmp_path, "python t.py --batch-size 32 --micro-batch-size 8", samples=32, micro_batches=4
    )
    assert {name: setting.values for name, setting in sized.settings.items()} == {
        "micro_batch_size": [32, 16]
    }


def test_globals_and_environment_variables_are_found(tmp_path):
    (tmp_path / "t.py").write_text(
        "compile = False\nglobals()[key] = 1\nF = os.environ.get('USE_FLASH', '0')\n"
    )
    job = discover(tmp_path, "python t.py", constants={"compile": False, "fused": False})
    assert {setting.spelling: setting.values for setting in job.settings.values()} == {
        "--compile": [True],
        "USE_FLASH": [1],
    }


def test_what_init_writes_reads_back_the_same(tmp_path):
    job = discover(
        tmp_path,
        "python 'a: b #é.py' --batch_size=2 --grad_accum=4 --lr 1 --out-dir /data/x",
        device="cpu",
    )
    (tmp_path / "outpace.yaml").write_text(yaml_file.text(job), encoding="utf-8")
    assert job.outputs == ["/data/x"]
    assert yaml_file.read(tmp_path / "outpace.yaml") == job


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("comand: x", "did you mean `command`"),
        ("settings: {a: {flag: --a, value: [1]}}", "did you mean `values`"),
        (
            "settings: {a: {flag: --a, values: 3}}",
            "`settings.a.values` must be a valid list, not 3",
        ),
        ("settings: {a: {flag: --a, values: [[1]]}}", "must be a number"),
        ("settings: {a: {values: [1]}}", "exactly one of"),
        ("settings: {a: {file: ../x.yaml, key: a, values: [1]}}", "inside the job's folder"),
        ("settings: {a: {flag: --a, balances: b}}", "not a setting"),
        (
            "settings: {a: {flag: --lr, values: [1]}}\nlocked: {optimizer: [--lr]}",
            "listed under `locked`",
        ),
        ("settings: [1]", "`settings` must be"),
        ("timeout: never", "must be a duration"),
        ("command: a\n\tb: [", "line 2"),
        ("command: a\ncommand: b", "duplicate key"),
        ("- 1", "must hold keys"),
        ("format: 2", "reads up to 1"),
    ],
)
def test_a_wrong_outpace_yaml_names_the_problem(tmp_path, text, said):
    (tmp_path / "outpace.yaml").write_text(text)
    with pytest.raises(OutpaceError) as error:
        yaml_file.read(tmp_path / "outpace.yaml")
    assert said in error.value.cause


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_outpace_yaml_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "outpace.yaml").write_bytes(
        "# größe\r\ncommand: python '训练 a.py'\r\nsettings:\r\n".encode(encoding)
    )
    assert yaml_file.read(tmp_path / "outpace.yaml").launch.words == ("python", "训练 a.py")


def test_secrets_in_a_command_are_kept_out_of_its_text(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    words = [
        "WANDB_API_KEY=0123456789",
        "python",
        "t.py",
        "--hub_token",
        "abcdefghij",
        "--pad_token",
        "<|endoftext|>",
    ]
    command = Command.from_words(words)
    assert "0123456789" not in command.text()
    assert "abcdefghij" not in command.text()
    assert "<|endoftext|>" in command.text()
    assert Command.from_text(command.text()).with_secrets().words == tuple(words[1:])
    assert (
        redact("\x1b[31mapi_key: 'abcdefghij' https://me:pw@host")
        == "api_key: '[redacted]' https://[redacted]@host"
    )


def test_a_secret_in_slurms_export_list_is_hidden(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    words = ["sbatch", "--export=ALL,WANDB_API_KEY=0123456789abcdef,B=1", "job.sh"]
    command = Command.from_words(words)
    assert "0123456789" not in command.text() and list(command.with_secrets().words) == words


def test_units():
    assert units.durations(0.00122, 0.00116) == ("1.22 ms", "1.16 ms")
    assert units.durations(0.2, 0.1) == ("200 ms", "100 ms")
    assert [units.parse_seconds(text) for text in ("90", "30m", "1h 30m", "1.5H")] == [
        90,
        1800,
        5400,
        5400,
    ]
    assert [units.parse_bytes(text) for text in ("2GiB", "60 GB", "512M")] == [
        2 << 30,
        60 * 10**9,
        512 << 20,
    ]


def test_a_secret_inside_an_inline_script_is_hidden_too(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    script = "cd x && WANDB_API_KEY=0123456789 python t.py | tee log"
    text = Command.from_text(script).text()
    assert "0123456789" not in text
    assert Command.from_text(text).with_secrets().words == ("bash", "-c", script)


@pytest.mark.parametrize(
    ("name", "old", "new", "touched"),
    [
        ("run.sh", "python t.py --bs 2 --eval-every 9", "python t.py --bs 4 --eval-every 9", False),
        ("run.sh", "python t.py --val-batches 100", "python t.py --val-batches 5", True),
        ("a.yaml", "eval:\n  every: 1\n", "eval:\n  every: 9\n", True),
        ("t.py", "def train(val_loader):\n    a()\n", "def train(val_loader):\n    b()\n", False),
        (
            "t.py",
            "def evaluate(x):\n    for y in x:\n        a()\n",
            "def evaluate(x):\n    for y in x:\n        b()\n",
            True,
        ),
    ],
)
def test_whether_a_change_touches_evaluation(tmp_path, name, old, new, touched):
    sides = [variant.Variant(Command(words=("job",)), {name: text.encode()}) for text in (old, new)]
    assert bool(touches.EVALUATION.search(touches.changed_text(tmp_path, *sides))) == touched


@pytest.mark.parametrize("folder", [".", "./"])
def test_locking_the_jobs_own_folder_locks_every_file(folder):
    assert Job(locked={"files": [folder]}).locked.holds("src/train.py")
