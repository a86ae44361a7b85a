"""A real, very small model behind `transformers serve`. Its answers are poor, and must cost nothing but time."""

import socket
import subprocess

import pytest
from conftest import BIN, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def url(tmp_path):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns=["*/*"])
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [BIN / "transformers", "serve", MODEL, "--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"]
    with (tmp_path / "server.log").open("w") as log, subprocess.Popen(words, stdout=log, stderr=log) as server:

        def is_up():
            assert server.poll() is None, (tmp_path / "server.log").read_text()
            with socket.socket() as link:
                return link.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_for(is_up)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


@pytest.mark.slow
def test_poor_answers_lose_nothing(project, url):
    project.add("tiny.py")
    setting = "settings: {delay: {flag: --delay, current: 0.1, values: [0.01]}}"
    project.write("outpace.yaml", f"command: python tiny.py --steps 9 --delay 0.1\neditable: [tiny.py]\n{setting}\n")
    flags = ["--model", MODEL, "--model-url", url, "--reply-tokens", "32", "--patches", "1", "--no-rewrites"]
    done = project.outpace("optimize", *flags, "--json")
    assert (done.code, done.json["speed"], done.json["changes"][0]["name"]) == (0, "faster", "delay")
    assert done.json["model_usage"]["requests"] >= 3
