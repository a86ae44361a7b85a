"""Optimises Trainer fine-tunes of pretrained SmolLM2-135M under bf16.

They run at 4 layers and at all 30, with and without LoRA.

python benchmarks/pretrained.py [--rows N] [--tokens N] [--minutes N] [--trials N] [NAME...]
"""

import argparse
from pathlib import Path

from optimised import optimise, row

COMMAND = (
    "python finetune.py --model_name_or_path HuggingFaceTB/SmolLM2-135M --bf16 --use_cpu"
    " --gradient_accumulation_steps 2 --output_dir out"
)
JOBS = {
    "4-layers": "--layers 4",
    "4-layers-lora": "--layers 4 --lora_rank 8",
    "30-layers": "",
    "30-layers-lora": "--lora_rank 8",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(JOBS)} (default: all)")
    parser.add_argument(
        "--rows", type=int, default=2, help="in each of an update's two micro-batches (default: 2)"
    )
    parser.add_argument("--tokens", type=int, default=48, help="in each row (default: 48)")
    parser.add_argument(
        "--minutes", type=float, default=10, help="Outpace's --time for each job (default: 10)"
    )
    parser.add_argument("--trials", help="Outpace's --trials for each job (default: Outpace's own)")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in JOBS]:
        parser.error(f"no job is named {', '.join(unknown)}")
    size = f"--per_device_train_batch_size {args.rows} --max_length {args.tokens}"
    flags = ["--trials", args.trials] if args.trials else []
    folder = Path(__file__).parents[1] / "examples/finetune"
    for name in args.names or JOBS:
        result = optimise(folder, f"{COMMAND} {size} {JOBS[name]}", 60 * args.minutes, flags=flags)
        print(row(name, result), result["result"], "|", result.get("level"), "|", flush=True)


if __name__ == "__main__":
    main()
