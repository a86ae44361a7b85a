import os
import pty
import sys

import pytest
import torch

from outpace.errors import OutpaceError
from outpace.run import workspace

pytestmark = pytest.mark.slow

OVERWRITES = """
import ctypes, pathlib, shutil
state = torch.load("out/last.pt")
model.load_state_dict(state["model"])
optimizer.load_state_dict(state["optimizer"])
for folder in ("out", {inside!r}, {outside!r}, "linked"):
    torch.save("overwritten", f"{{folder}}/last.pt.tmp")
    os.replace(f"{{folder}}/last.pt.tmp", f"{{folder}}/last.pt")
    assert torch.load(f"{{folder}}/last.pt") == "overwritten"
    torch.save("again", f"{{folder}}/last.pt")
    os.makedirs(f"{{folder}}/step/1", exist_ok=True)
    pathlib.Path(folder, "step/1/log").write_text("new")
    assert "step" in os.listdir(folder)
    shutil.rmtree(f"{{folder}}/step")
    with open(f"{{folder}}/log", "a") as log:
        log.write("more")
    # Native code, which only the sandbox can stop.
    ctypes.CDLL(None).creat(f"{{folder}}/last.pt".encode(), 0o644)
    ctypes.CDLL(None).unlink(f"{{folder}}/log".encode())
"""


def test_a_job_that_resumes_and_overwrites_its_checkpoints_leaves_them_intact(
    project, isolation, tmp_path
):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(7):
        model(torch.ones(8)).backward()
        optimizer.step()
    inside, outside, linked = project.folder / "out", tmp_path / "elsewhere", tmp_path / "target"
    for folder in (inside, outside, linked):
        folder.mkdir()
        (folder / "log").write_text("old")
        state = {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "large": torch.ones(200_000),
        }
        torch.save(state, folder / "last.pt")
    (project.folder / "linked").symlink_to(linked)
    project.add("tiny.py", "# SETUP", OVERWRITES.format(inside=str(inside), outside=str(outside)))

    def snapshot():
        paths = [path for path in tmp_path.rglob("*") if ".outpace" not in path.parts]
        return {path: path.is_file() and path.read_bytes() for path in paths}

    before = snapshot()
    done = project.compare("python tiny.py", "python tiny.py --delay 0", "--isolation", isolation)
    assert snapshot() == before
    assert (done.json["result"], done.json["isolation"]) == ("same", isolation), done.stderr
    assert "starting from step 7" in done.check("updates")["detail"]


def test_a_change_to_an_editable_install_is_the_code_that_runs(project, isolation, tmp_path):
    project.write("pyproject.toml", '[project]\nname = "mylib"\nversion = "1"\n')
    project.write("src/mylib/__init__.py", "from mylib.scale import SCALE\n")
    project.write("src/mylib/scale.py", "SCALE = 1.0\n")
    project.add("tiny.py", "# SETUP", "import mylib; inputs *= mylib.SCALE")
    project.commit()
    # An environment of its own, which sees this one's torch.
    python = tmp_path / "env/bin/python"
    assert (
        project.run(sys.executable, "-m", "venv", "--without-pip", str(tmp_path / "env")).code == 0
    )
    packages = next((tmp_path / "env/lib").glob("python*/site-packages"))
    (packages / "borrowed.pth").write_text(os.path.dirname(os.path.dirname(torch.__file__)))
    installed = project.run(
        python, "-m", "pip", "install", "--no-build-isolation", "--no-index", "-e", "."
    )
    assert installed.code == 0, installed.stderr
    project.write("src/mylib/scale.py", "SCALE = 1.5\n")

    words = [
        "--baseline-rev",
        "HEAD",
        "--steps",
        "6",
        "--checks-only",
        "--json",
        "--isolation",
        isolation,
    ]
    done = project.outpace("compare", *words, "--", str(python), "tiny.py")
    assert (done.code, done.json["result"]) == (1, "different"), done.stderr
    assert done.check("data")["status"] == "fail"
    assert done.json["changes"][0]["file"] == "src/mylib/scale.py"


def test_a_shell_redirect_to_a_named_output_folder_leaves_it_empty(project, isolation, tmp_path):
    (tmp_path / "results").mkdir()
    project.add("tiny.py")
    project.write("run.sh", f"set -e\nOUT_DIR={tmp_path}/results\npython tiny.py > $OUT_DIR/log\n")
    done = project.outpace("init", "--json", "--isolation", isolation, "--", "bash", "run.sh")
    assert list((tmp_path / "results").iterdir()) == []
    assert done.json["observed"], done.stderr


@pytest.fixture
def unprotected(monkeypatch):
    for name in ("bubblewrap", "landlock"):
        monkeypatch.setitem(workspace.ISOLATIONS, name, workspace.Isolation(lambda _: False, None))


def test_without_isolation_nothing_runs_unless_the_user_consents(unprotected, tmp_path):
    asked = []
    with workspace.open_workspace(tmp_path) as place:
        with pytest.raises(OutpaceError, match="cannot guarantee"):
            place.choose_isolation("auto", lambda warning: asked.append(warning) or False)
        place.choose_isolation("auto", lambda _: True)
        assert (place.isolation, len(asked)) == ("copy", 1)


@pytest.mark.parametrize(("answer", "runs"), [("n", False), ("y", True)])
def test_the_question_is_put_on_the_terminal_before_anything_runs(project, answer, runs):
    program = (
        "from outpace.run import workspace as w; from outpace.cli.main import main\n"
        "for name in ('bubblewrap', 'landlock'): "
        "w.ISOLATIONS[name] = w.Isolation(lambda _: False, None)\nmain()"
    )
    keyboard, terminal = pty.openpty()
    words = [sys.executable, "-c", program, "optimize", "--", "sh", "-c", "exit 7"]
    harness = project.start(*words, stdin=terminal, stderr=terminal)
    shown = b""
    while b"[y/N]" not in shown:
        shown += os.read(keyboard, 4096)
    assert b"cannot guarantee" in shown
    os.write(keyboard, f"{answer}\n".encode())
    harness.communicate(timeout=60)
    assert harness.returncode == (1 if runs else 2)  # the job's own failure, or the refusal


def test_trackers_uploads_and_the_harnesss_keys_are_off_and_an_own_sitecustomize_still_runs(
    project,
):
    project.write("hooks/sitecustomize.py", "import os; os.environ['CHAINED'] = 'yes'")
    project.environment |= {
        "PYTHONPATH": str(project.folder / "hooks"),
        "ANTHROPIC_API_KEY": "not-for-the-job",
    }
    project.environment["HF_ENDPOINT"] = "http://127.0.0.1:9"
    setup = (
        "import huggingface_hub as hub\n"
        "assert os.environ['WANDB_MODE'] == 'disabled' and 'ANTHROPIC_API_KEY' not in os.environ\n"
        "assert os.environ['CHAINED'] == 'yes'\n"
        "assert hub.create_repo('me/model').repo_id == 'me/model'\n"
        "hub.HfApi().upload_folder(repo_id='me/model', folder_path='.', "
        "run_as_future=True).result()"
    )
    project.add("tiny.py", "# SETUP", setup)
    done = project.outpace("init", "--json", "--", "python", "tiny.py")
    assert done.json["observed"], done.stderr


def test_a_remote_output_is_refused_before_anything_runs(project):
    done = project.outpace(
        "optimize", "--", "python", "missing.py", "--output_dir", "s3://bucket/run"
    )
    assert done.code == 2
    assert "s3://bucket/run" in done.stderr
