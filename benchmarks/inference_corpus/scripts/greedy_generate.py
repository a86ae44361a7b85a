"""Completes prompts one at a time with `generate`, and prints the text and the time taken."""

import time

from texts import PROMPTS
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(MODEL)
options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}


def complete(prompts):
    outputs = []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        outputs.append(model.generate(**inputs, **options)[0])
    return [tokenizer.decode(output, skip_special_tokens=True) for output in outputs]


started = time.time()
for text in complete(PROMPTS):
    print(text)
    print("---")
print(f"took {time.time() - started:.3f}s")
