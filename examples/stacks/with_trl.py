"""python with_trl.py --config trl.yaml"""

import toy
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer, TrlParser

(arguments,) = TrlParser(SFTConfig).parse_args_and_config()
words = Tokenizer(models.WordLevel({str(number): number for number in range(toy.VOCABULARY)}, unk_token="0"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=toy.VOCABULARY, **sizes))
data = Dataset.from_dict({"input_ids": toy.dataset(4096).tensors[0].tolist()})
SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
