"""The public jobs of the outside benchmark. docs/outside.md says what data and packages each needs.

The list was fixed before Outpace ran on any of them. Each command keeps the job's own defaults,
or the values of its own example script, but for size, the device and where its data lies.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    name: str
    kind: str
    repo: str
    """The repository on GitHub, as owner/name. Its checkout is the folder `name`."""
    commit: str
    command: str
    folder: str = "."
    """Where the command runs, inside the checkout."""
    environment: str = "env"
    """The virtual environment beside the checkouts that the command runs in."""
    data_files: tuple[str, ...] = ()
    """Tracked data files that a stand-in may replace."""
    checkout: str = ""
    """The checkout's folder, if it is not named after the repository."""


EXAMPLES = ("pytorch/examples", "77f55b912142e11fcfdf5b530231fb9c52f181e8")
TRANSFORMERS = ("huggingface/transformers", "78e4f885286fc8c811685c5a59178e579b9e5879")
TRL = ("huggingface/trl", "f2cd57710ae345ea6428ae95363267fcf38a3dc8")

JOBS = [
    Job(
        "bigram",
        "language model",
        "karpathy/ng-video-lecture",
        "52201428ed7b46804849dea0b3ccf0de9df1a5c3",
        "python bigram.py",
    ),
    Job(
        "makemore",
        "language model",
        "karpathy/makemore",
        "988aa59e4d8fefa526d06f3b453ad116258398d4",
        "python makemore.py",
    ),
    Job(
        "word_lm",
        "language model, LSTM",
        *EXAMPLES,
        "python main.py --data data/small",
        folder="word_language_model",
    ),
    Job(
        "run_clm",
        "full fine-tune, fp32",
        *TRANSFORMERS,
        "python run_clm.py --model_name_or_path distilbert/distilgpt2 --train_file data/train.txt "
        "--do_train --output_dir out --per_device_train_batch_size 2 --block_size 32",
        folder="examples/pytorch/language-modeling",
    ),
    Job(
        "run_glue",
        "full fine-tune, bf16",
        *TRANSFORMERS,
        "python run_glue.py --model_name_or_path distilbert/distilbert-base-uncased "
        "--train_file data/train.csv --validation_file data/validation.csv --do_train --do_eval "
        "--output_dir out --use_cpu --bf16 --per_device_train_batch_size 2 --max_seq_length 16",
        folder="examples/pytorch/text-classification",
    ),
    Job(
        "sft",
        "LoRA fine-tune, bf16",
        *TRL,
        "python -m trl.scripts.sft --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct "
        "--dataset_name data/text --output_dir out --use_cpu --use_peft "
        "--per_device_train_batch_size 1 --max_length 8",
    ),
    Job(
        "dpo",
        "LoRA fine-tune, fp32",
        *TRL,
        "python -m trl.scripts.dpo --model_name_or_path distilbert/distilgpt2 "
        "--dataset_name data/preferences --output_dir out --use_cpu --use_peft --bf16 false "
        "--per_device_train_batch_size 2 --max_length 32",
    ),
    Job(
        "timm",
        "vision, full fine-tune",
        "huggingface/pytorch-image-models",
        "aa4b5850c1543fa488abf260f18390eda46cf85d",
        "python train.py --data-dir data --model resnet18.a1_in1k --pretrained --num-classes 10 "
        "--device cpu --batch-size 16 --img-size 64",
        environment="env-vision",
    ),
    Job(
        "mnist",
        "vision",
        *EXAMPLES,
        "python main.py",
        folder="mnist",
        environment="env-vision",
    ),
    Job(
        "dlrm",
        "recommender",
        "facebookresearch/dlrm",
        "090956ee2319ddd349a42232958aefccfe3f7b0a",
        "python dlrm_s_pytorch.py --mini-batch-size=128 --num-batches=1000 "
        "--arch-mlp-bot=512-512-64 --arch-mlp-top=1024-1024-1024-1 --arch-sparse-feature-size=64 "
        "--arch-embedding-size=" + "-".join(["10000"] * 8),
    ),
    Job(
        "sasrec",
        "recommender",
        "pmixer/SASRec.pytorch",
        "fde8a9c08febc2c898dc269b1d98ab762c50d2be",
        "python main.py --dataset=Video --train_dir=default --device=cpu --maxlen=50",
        folder="python",
    ),
    Job(
        "tcn",
        "sequences",
        "locuslab/TCN",
        "2f8c2b817050206397458dfd1f5a25ce8a32fe65",
        "python add_test.py --cuda --seq_len 100",  # this script's --cuda turns CUDA off
        folder="TCN/adding_problem",
    ),
    Job(
        "patchtst",
        "time series",
        "thuml/Time-Series-Library",
        "4e938a1767106324dd753b2a44832bf870a0252e",
        "python -u run.py --task_name long_term_forecast --is_training 1 "
        "--root_path ./dataset/ETT-small/ --data_path ETTh1.csv --model_id ETTh1_96_96 "
        "--model PatchTST --data ETTh1 --features M --seq_len 96 --label_len 48 --pred_len 96 "
        "--e_layers 1 --d_layers 1 --factor 3 --enc_in 7 --dec_in 7 --c_out 7 --des Exp "
        "--n_heads 2 --itr 1 --no_use_gpu --d_model 128 --d_ff 256",
    ),
    Job(
        "gat",
        "graphs",
        "Diego999/pyGAT",
        "3664f2dc90cbf971564c0bf186dc794f12446d0c",
        "python train.py --nb_heads 1",
        data_files=("data/cora/cora.content",),
    ),
    Job(
        "ddpm",
        "diffusion",
        "tanelp/tiny-diffusion",
        "726b6bbbf2c9e3d23dff9eaea2fda10d0af6a78c",
        "python ddpm.py",
    ),
    Job(
        "ppo",
        "reinforcement learning",
        "vwxyzjn/cleanrl",
        "fe8d8a03c41a7ef5b523e2e354bd01c363e786bb",
        "python cleanrl/ppo.py",
    ),
]
