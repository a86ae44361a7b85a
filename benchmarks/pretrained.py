"""Optimises Trainer fine-tunes of pretrained SmolLM2-135M under bf16: at 4 layers and at all 30, with and without LoRA.

python benchmarks/pretrained.py [NAME...]
"""

import sys
from pathlib import Path

from optimised import optimise, row

COMMAND = (
    "python finetune.py --model_name_or_path HuggingFaceTB/SmolLM2-135M --max_length 48 --bf16 --use_cpu"
    " --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --output_dir out"
)
JOBS = {
    "4-layers": ("--layers 4", 420),
    "4-layers-lora": ("--layers 4 --lora_rank 8", 420),
    "30-layers": ("", 600),
    "30-layers-lora": ("--lora_rank 8", 600),
}

for name in sys.argv[1:] or JOBS:
    flags, seconds = JOBS[name]
    result = optimise(Path(__file__).parents[1] / "examples/finetune", f"{COMMAND} {flags}", seconds)
    print(row(name, result), result["result"], "|", result["level"], "|", flush=True)
