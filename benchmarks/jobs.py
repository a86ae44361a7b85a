"""Optimises other people's jobs, beside `torch.compile` alone and Optuna.

python benchmarks/jobs.py [--nanogpt CHECKOUT] [--minutes N] [NAME...]
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from optimised import LOOPBACK_ONLY

HERE = Path(__file__).resolve().parent
# The command in nanoGPT's README for a machine with no GPU.
NANOGPT = (
    "python train.py config/train_shakespeare_char.py --device=cpu --compile=False "
    "--eval_iters=20 --log_interval=1 --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 "
    "--n_embd=128 --max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)
# TRL's own script and defaults, but in float32 on the CPU and with short rows.
SFT = (
    "-m trl.scripts.sft --dataset_name data --output_dir out --use_cpu --bf16 false --max_length 64"
)
SFT += " --model_name_or_path"
SERVER = (
    "transformers serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 "
    "--host 127.0.0.1 --port {port}"
)
JOBS = {
    "gpt": NANOGPT,
    "full": f"python {SFT} dense",
    "lora": f"python {SFT} dense --use_peft",
    "experts": f"python {SFT} experts",
    "ranks": f"torchrun --nproc-per-node 2 {SFT} dense",
    "serving": SERVER,
}
COUNTING_ITS_OWN_TIME = """
import atexit, pathlib, time
atexit.register(lambda: pathlib.Path("../own-seconds").write_text(str(time.process_time())))
from outpace.cli.main import main
main()
"""


def make_models_and_text(folder):
    """Write models that are small enough for 2 cores, and text to train them on.

    Their weights are random. The text is Python's language reference.
    """
    import transformers as hf

    rows = [
        " ".join(part.split())
        for topic in topics.values()
        for part in topic.split("\n\n")
        if len(part) > 120
    ]
    (folder / "data").mkdir(parents=True)
    (folder / "data/train.jsonl").write_text(
        "".join(json.dumps({"text": row}) + "\n" for row in rows)
    )
    tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = tokenizer.train_new_from_iterator(rows, 2048)
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
    }
    shape |= {
        "num_key_value_heads": 4,
        "intermediate_size": 384,
        "eos_token_id": tokenizer.eos_token_id,
    }
    for name, config in (
        ("dense", hf.LlamaConfig(**shape)),
        ("experts", hf.MixtralConfig(**shape)),
    ):
        hf.set_seed(0)
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def measured(name, source, minutes):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(
            source, Path(scratch, "job"), ignore=shutil.ignore_patterns(".outpace", ".git")
        )
        cold = {"OUTPACE_HOME": scratch, "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/compiled"}

        def run(*words):
            python = [*LOOPBACK_ONLY * (name == "ranks"), sys.executable]
            return json.loads(
                subprocess.run(
                    [*python, *words], cwd=folder, env=os.environ | cold, stdout=subprocess.PIPE
                ).stdout
            )

        flags = [
            "--json",
            "--time",
            f"{minutes}m",
            *["--requests", "requests.jsonl"] * (name == "serving"),
        ]
        started = time.monotonic()
        ours = run("-c", COUNTING_ITS_OWN_TIME, "optimize", *flags, "--", JOBS[name])
        seconds, own = time.monotonic() - started, float(Path(scratch, "own-seconds").read_text())
        if "error" in ours:
            sys.exit(f"{name}: {ours['error']['cause']}")
        rivals = run(HERE / "rivals.py", str(seconds))
    return {
        "outpace": ours["speedup"] or {"why": "no gain"},
        **rivals,
        "run": ours,
        "seconds": seconds,
        "own": own,
    }


def kept(found):
    """Nobody would keep a change that is not shown to be faster."""
    return found if found.get("low", 0) > 1 else dict.fromkeys(("estimate", "low", "high"), 1.0)


def is_behind(ours, theirs):
    gap = math.log(theirs["estimate"] / ours["estimate"])
    return gap > math.hypot(
        math.log(ours["high"] / ours["estimate"]), math.log(theirs["estimate"] / theirs["low"])
    )


def row(name, result):
    def cell(found):
        return found.get("why") or "{estimate:.2f}x ({low:.2f} to {high:.2f})".format(**found)

    run, mfu, gain = result["run"], result["mfu"], kept(result["outpace"])["estimate"]
    failed = sum(trial["status"] not in ("kept", "no_gain") for trial in run["trials"])
    cells = [
        name,
        cell(result["outpace"]),
        run["level"] or "",
        f"{mfu:.0%} to {mfu * gain:.0%}" if mfu else "",
    ]
    cells += [
        f"{len(run['trials'])} ({failed})",
        f"{result['seconds']:.0f} s",
        f"{result['own'] / result['seconds']:.1%}",
    ]
    return " | ".join(
        [
            "",
            *cells,
            cell(result["compile"]),
            f"{cell(result['optuna'])}, {result['optuna']['trials']}",
            "",
        ]
    )


parser = argparse.ArgumentParser()
parser.add_argument("names", nargs="*")
parser.add_argument("--nanogpt", type=Path, help="a checkout, with data/shakespeare_char prepared")
parser.add_argument("--minutes", type=float, default=5)
args, results = parser.parse_args(), {}
with tempfile.TemporaryDirectory() as models:
    make_models_and_text(Path(models))
    sources = {"gpt": args.nanogpt, "serving": HERE.parent / "examples/serving"}
    print(
        "| Job | Outpace | Level | MFU | Trials (failed) | Time | Harness | "
        "Compile alone | Optuna, trials |"
    )
    for name in args.names or JOBS:
        if source := sources.get(name, models):
            results[name] = measured(name, source, args.minutes * (2 if name == "serving" else 1))
        print(
            row(name, results[name]).strip()
            if source
            else f"| {name} | left out: it needs --nanogpt |",
            flush=True,
        )
for who in ("outpace", "compile", "optuna"):
    mean = statistics.geometric_mean(kept(result[who])["estimate"] for result in results.values())
    ahead = [
        name
        for name, result in results.items()
        if is_behind(kept(result["outpace"]), kept(result[who]))
    ]
    print(
        f"{who}: {mean:.2f}x in the geometric mean; "
        f"clearly ahead of Outpace on {', '.join(ahead) or 'no job'}"
    )
