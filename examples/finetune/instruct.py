"""Teaches a pretrained language model to name a paragraph's topic. Only the answer has labels.

python instruct.py --output_dir out --use_cpu --per_device_train_batch_size 2
"""

from dataclasses import dataclass
from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


@dataclass
class ModelArguments:
    model_name_or_path: str = "HuggingFaceTB/SmolLM2-135M"
    max_length: int = 128
    layers: int = 4  # keep only so many of the model's first layers


parser = HfArgumentParser((ModelArguments, TrainingArguments))
model_args, training_args = parser.parse_args_into_dataclasses()
tokenizer = AutoTokenizer.from_pretrained(model_args.model_name_or_path)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(
    model_args.model_name_or_path, num_hidden_layers=model_args.layers
).float()


def encode(paragraph, topic):
    prompt = " ".join(paragraph.split()[:30]) + "\nTopic:"
    text = f"{prompt} {topic}"
    row = tokenizer(text, padding="max_length", truncation=True, max_length=model_args.max_length)
    answer = range(len(tokenizer(prompt).input_ids), sum(row.attention_mask))
    labels = [token if place in answer else -100 for place, token in enumerate(row.input_ids)]
    return {**row, "labels": labels}


examples = [
    encode(paragraph, topic)
    for topic, text in topics.items()
    for paragraph in text.split("\n\n")
    if len(paragraph) > 200
]
trainer = Trainer(model=model, args=training_args, train_dataset=examples)
trainer.train()
trainer.save_model()
