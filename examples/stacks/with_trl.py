"""python with_trl.py --config trainer.yaml"""

import toy
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer, TrlParser

(arguments,) = TrlParser(SFTConfig).parse_args_and_config()
words = Tokenizer(
    models.WordLevel({str(number): number for number in range(toy.VOCABULARY)}, unk_token="0")
)
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
model = LlamaForCausalLM(LlamaConfig(**toy.LLAMA))
data = Dataset.from_dict({"input_ids": toy.dataset(4096).tensors[0].tolist()})
SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
