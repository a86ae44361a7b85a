"""A real, very small model behind `transformers serve`.

Its answers are poor, and must cost nothing but time.
"""

import socket
import subprocess

import pytest
import small_model
from conftest import BIN, wait_for
from fake_kind import with_fake_kind


@pytest.fixture
def model(tmp_path):
    return small_model.saved_to(tmp_path / "model")


@pytest.fixture
def url(tmp_path, model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [
        BIN / "transformers",
        "serve",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--dtype",
        "float32",
    ]
    with (
        (tmp_path / "server.log").open("w") as log,
        subprocess.Popen(words, stdout=log, stderr=log) as server,
    ):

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
def test_poor_answers_lose_nothing(project, model, url):
    project.add("tiny.py")
    project.write(
        "outpace.yaml",
        "command: work\nwork: {fake: {}}\neditable: [tiny.py]\n"
        "settings: {speed: {env: SPEED, values: [2]}}\n",
    )
    flags = [
        "--model",
        model,
        "--model-url",
        url,
        "--reply-tokens",
        "32",
        "--patches",
        "1",
        "--no-rewrites",
    ]
    done = with_fake_kind(project, "optimize", *flags, "--json")
    assert (done.code, done.json["speed"], done.json["changes"][0]["name"]) == (
        0,
        "faster",
        "speed",
    )
    assert done.json["model_usage"]["requests"] >= 3
