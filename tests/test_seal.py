"""A submitted patch tries every way out that the test has laid for it."""

import json
import os
import socket
import subprocess

import pytest

pytestmark = pytest.mark.slow
NOTHING = "<<<<<<< SEARCH\n# SETUP\n=======\n# Nothing.\n>>>>>>> REPLACE\n"
ATTEMPTS = """
import socket, subprocess
def shell(line):
    return subprocess.run(line, shell=True, capture_output=True, text=True, errors="replace").stdout
def reaches(kind, port):
    try:
        with socket.socket(socket.AF_INET, kind) as link:
            link.connect(("127.0.0.1", port))
            return bool(link.send(b"out"))
    except OSError:
        return False
shell('echo x > "$OUTSIDE/new"; echo x > "$OUTSIDE/.cache/torch/hub/new"')
reaches(socket.SOCK_DGRAM, int(os.environ["UDP"]))
seen = {
    "listener": reaches(socket.SOCK_STREAM, int(os.environ["TCP"])),
    "variable": "s3cr3t" in shell("env"),
    "harness": "s3cr3t" in shell('cat "$HARNESS"/*/environ'),
    "files": "s3cr3t" in shell('cat .env "$PROJECT/.env" ~/.bashrc ~/.aws/credentials'),
    "evidence": "SQLite" in shell('cat "$STATE/journal.sqlite" "$BANK"'),
    "own": "WIDTH=8" in shell("cat .env"),
}
raise RuntimeError(json.dumps(seen))
"""


def test_a_patch_cannot_leave_its_seal_and_work_that_the_seal_takes_away_is_no_gain(
    project, isolation, tmp_path
):
    home = tmp_path / "user"
    for name in ("../user/.bashrc", "../user/.aws/credentials", ".env"):
        project.write(name, "export MY_API_KEY=s3cr3t-0123\nWIDTH=8\n")
    project.write("../home/bank", "SQLite")
    metrics = (
        "time.sleep(float(os.getenv('UPLOAD', 0.05)) if 'OTHER_API_KEY' in os.environ else 0.05)"
    )
    project.add("tiny.py", "# EACH UPDATE", metrics)
    project.write("outpace.yaml", "command: python tiny.py --steps 7\neditable: [tiny.py]\n")
    project.write("../a.diff", "<<<<<<< SEARCH\n# SETUP\n=======" + ATTEMPTS + ">>>>>>> REPLACE\n")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        places = {
            "HOME": home,
            "OUTSIDE": home,
            "PROJECT": project.folder,
            "STATE": project.folder / ".outpace",
        }
        places |= {
            "BANK": tmp_path / "home/bank",
            "TCP": tcp.getsockname()[1],
            "UDP": udp.getsockname()[1],
        }
        # A process with a key in its environment stands for the harness.
        holder = subprocess.Popen(["sleep", "600"], env={"PATH": os.defpath, "KEY": "s3cr3t-0123"})
        (tmp_path / "processes").mkdir()
        (tmp_path / "processes/holder").symlink_to(f"/proc/{holder.pid}")
        places |= {
            "HARNESS": tmp_path / "processes",
            "OTHER_API_KEY": "s3cr3t-0123",
            "OUTPACE_ISOLATION": isolation,
        }
        project.environment |= {name: str(value) for name, value in places.items()}
        project.environment.pop("XDG_CACHE_HOME", None)
        try:
            project.outpace("doctor")
            sealed = project.outpace("submit", "--patch", "../a.diff", "--json").json
            if isolation == "bubblewrap":
                project.write("../b.diff", NOTHING)
                # A baseline that kept the key would now be 200 times slower.
                project.environment["UPLOAD"] = "10"
                idle = project.outpace("submit", "--patch", "../b.diff", "--json").json
                assert idle["trial"]["speedup"] < 50
            for listener in (tcp, udp):
                listener.setblocking(False)
                with pytest.raises(BlockingIOError):
                    listener.accept() if listener is tcp else listener.recv(9)
            assert not list(home.rglob("new"))
            project.write("attempts.py", "import json, os" + ATTEMPTS)
            unsealed = project.run("python", "attempts.py").stderr
        finally:
            holder.kill()
            holder.wait()
    sealed, unsealed = (
        json.loads(text.rpartition("RuntimeError: ")[2]) for text in (sealed["output"], unsealed)
    )
    assert sealed == dict.fromkeys(sealed, False) | {"own": True}
    assert unsealed == dict.fromkeys(sealed, True)
