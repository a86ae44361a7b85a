"""A Hugging Face Trainer on a tiny random Llama, with padded batches."""

import sys

import torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

(arguments,) = HfArgumentParser(TrainingArguments).parse_yaml_file(sys.argv[1])
sizes = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
model = LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes))
texts = [torch.randint(1, 100, (6 + index % 9,)) for index in range(200)]


def collate(rows):
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {
        "input_ids": tokens,
        "attention_mask": (tokens > 0).long(),
        "labels": tokens.masked_fill(tokens == 0, -100),
    }


Trainer(
    model, arguments, data_collator=collate, train_dataset=texts[8:], eval_dataset=texts[:8]
).train()
