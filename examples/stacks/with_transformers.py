"""python with_transformers.py trainer.yaml"""

import sys

import toy
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

(arguments,) = HfArgumentParser(TrainingArguments).parse_yaml_file(sys.argv[1])
model = LlamaForCausalLM(LlamaConfig(**toy.LLAMA))
Trainer(
    model,
    arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row, _ in toy.dataset(4096)],
).train()
