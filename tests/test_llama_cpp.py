"""`--kind serving` on a real llama-server, with a tiny model of random weights."""

import json
import os
import shutil

import numpy as np
import pytest
from conftest import BIN

from outpace.job import variant, yaml_file

SERVER = shutil.which(
    "llama-server", path=f"{BIN.parent}/launchers/llama/bin{os.pathsep}{os.environ['PATH']}"
)
WIDTH = 64

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SERVER, reason="llama-server is absent: `make launchers` installs it"),
]


def write_model(path, dtype):
    """Write a Llama of one layer whose tokens are bytes, and which only ever writes letters."""
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(1024)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3, *[6] * 256])
    generator = np.random.default_rng(0)

    def matrix(rows, scale):
        return generator.normal(0, scale, (rows, WIDTH)).astype(np.float16).astype(dtype)

    output = np.zeros((len(tokens), WIDTH), dtype)
    output[3 + ord("a") : 3 + ord("z") + 1] = matrix(26, 0.5)
    writer.add_tensor("token_embd.weight", matrix(len(tokens), 1))
    writer.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", matrix(WIDTH, 0.15))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_real_server_takes_the_settings_and_is_judged(project):
    write_model(project.folder / "a.gguf", np.float32)
    write_model(project.folder / "b.gguf", np.float16)
    lines = [json.dumps({"prompt": f"Story {number}:", "max_tokens": 6}) for number in range(12)]
    project.write("r.jsonl", "\n".join(lines))
    baseline = f"{SERVER} -m a.gguf -t 1 -c 1024 --port {{port}}"

    def compare(candidate, *more):
        sides = ["--baseline", baseline, "--candidate", candidate]
        return project.outpace("compare", *sides, "--requests", "r.jsonl", "--json", *more)

    load = ["--requests", "r.jsonl", "--rate", "100", "--limit", "ttft_p50=1m"]
    done = project.outpace("init", *load, "--draft-model", "b.gguf", "--", baseline)
    assert done.code == 0, done.stderr
    job = yaml_file.of_project(project.folder)
    assert job.settings.keys() >= {
        "parallel",
        "batch_size",
        "ubatch_size",
        "flash_attn",
        "cache_type_k",
        "spec_type",
        "spec_draft_model",
    }
    choice = {
        name: job.settings[name].values[0]
        for name in ("parallel", "batch_size", "ubatch_size", "flash_attn", "spec_draft_model")
    }
    tuned = variant.build(project.folder, job, choice).command.text()
    done = compare(tuned, "--checks-only")
    assert done.json["result"] == "same", done.json.get("summary", done.stderr)
    assert [done.check(name)["status"] for name in ("answers", "logprobs", "context")] == [
        "pass"
    ] * 3

    done = compare(baseline.replace("a.gguf", "b.gguf") + " -np 4", "--checks-only")
    assert done.json["result"] == "different"
    assert "bits a weight" in done.check("precision")["detail"]
    assert "256 tokens, against the baseline's 1,024" in done.check("context")["detail"]

    done = project.outpace("optimize", "--trials", "1", "--json")
    (trial,) = done.json["trials"]
    assert trial["fate"] == "ran" and trial["figures"]["ttft_p50"] > 0, trial
    assert project.outpace("report", "--recheck").code == 0 and not project.processes()
