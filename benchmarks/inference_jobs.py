"""The public scripts of the inference benchmark. docs/inference-benchmarks.md says what each needs.

The list was fixed before Outpace ran on any of them. Each command is the script's documented one,
with its defaults, but for the model's size, the device and the amount of input.
"""

from outside_jobs import Job

JOBS = [
    Job(
        "bert_score",
        "scoring",
        "Tiiiger/bert_score",
        "19e7f551fe4fa43fdd07b8129ae947015b902b2d",
        # This module is the `bert-score` command.
        "python -m bert_score_cli.score -r example/refs_long.txt -c example/hyps_long.txt "
        "--model roberta-base",
    ),
    Job(
        "nanogpt",
        "sampling, own loop",
        "karpathy/nanoGPT",
        "3adf61e154c3fe3fca428ad6bc3818b27a3b8291",
        "python sample.py --init_from=gpt2 --device=cpu "
        "--start='What is the answer to life, the universe, and everything?' "
        "--num_samples=5 --max_new_tokens=100",
    ),
    Job(
        "crows_pairs",
        "evaluation",
        "nyu-mll/crows-pairs",
        "8aaac11c485473159ec9328a65253a5be9a479dc",
        "python metric.py --input_file data/crows_pairs_anonymized.csv --lm_model bert "
        "--output_file scores.csv",
        environment="env-pandas1",
    ),
    Job(
        "timm",
        "image classification",
        "huggingface/pytorch-image-models",
        "aa4b5850c1543fa488abf260f18390eda46cf85d",
        "python inference.py --data-dir images --model resnet18.a1_in1k --device cpu",
        environment="env-timm",
    ),
    Job(
        "translate",
        "beam search, `generate`",
        "ikergarcia1996/Easy-Translate",
        "1b3410b64b60449bcad13ba2baae23dfff99e338",
        "python translate.py --sentences_path sample_text/en.txt --output_path translation.txt "
        "--model_name google/flan-t5-small --prompt 'Translate English to Spanish: %%SENTENCE%%'",
    ),
    Job(
        "fast_clustering",
        "embedding",
        "huggingface/sentence-transformers",
        "cad211983f36ce458e9b3360f3e11b29fc54cbd8",
        "python fast_clustering.py",
        folder="examples/sentence_transformer/applications/clustering",
        environment="env-sbert",
    ),
]
