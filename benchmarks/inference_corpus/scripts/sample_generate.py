"""Samples stories with `generate` from a fixed seed, and writes stories.json."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
STORIES = 4

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)
options = {
    "do_sample": True,
    "temperature": 0.9,
    "top_k": 50,
    "max_new_tokens": 12,
    "pad_token_id": tokenizer.eos_token_id,
}

inputs = tokenizer("Once upon a time, a young", return_tensors="pt")
outputs = [model.generate(**inputs, **options)[0] for _ in range(STORIES)]
stories = [tokenizer.decode(output, skip_special_tokens=True) for output in outputs]
with open("stories.json", "w") as file:
    json.dump(stories, file, indent=2)
