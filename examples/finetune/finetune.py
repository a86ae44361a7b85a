"""Fine-tunes a pretrained language model on paragraphs of Python's language reference.

python finetune.py finetune.yaml
"""

import sys
from dataclasses import dataclass
from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


@dataclass
class ModelArguments:
    model_name_or_path: str = "distilbert/distilgpt2"
    max_length: int = 64
    layers: int = 0  # keep only so many of the model's first layers
    lora_rank: int = 0  # train adapters of this rank, with peft


def main():
    parser = HfArgumentParser((ModelArguments, TrainingArguments))
    if len(sys.argv) == 2 and sys.argv[1].endswith(".yaml"):
        model_args, training_args = parser.parse_yaml_file(sys.argv[1])
    else:
        model_args, training_args = parser.parse_args_into_dataclasses()

    tokenizer = AutoTokenizer.from_pretrained(model_args.model_name_or_path)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    shortened = {"num_hidden_layers": model_args.layers} if model_args.layers else {}
    model = AutoModelForCausalLM.from_pretrained(model_args.model_name_or_path, **shortened)
    if model_args.lora_rank:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=model_args.lora_rank, task_type="CAUSAL_LM"))

    paragraphs = [
        " ".join(paragraph.split())
        for topic in topics.values()
        for paragraph in topic.split("\n\n")
    ]
    paragraphs = list(dict.fromkeys(paragraph for paragraph in paragraphs if len(paragraph) > 200))
    examples = [
        tokenizer(text, truncation=True, max_length=model_args.max_length) for text in paragraphs
    ]

    trainer = Trainer(
        model=model,
        args=training_args,
        train_dataset=examples[16:],
        eval_dataset=examples[:16],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
