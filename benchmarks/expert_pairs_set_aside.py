"""The expert pairs that are set aside. Do not read on if you write rewrites or findings.

The comment above each pair says how to prepare it, on both sides. The lines that each commit sped
up are model-labelled, from its diff.
"""

from expert_pairs import Pair

SET_ASIDE = [
    # The commit runs all 20 time steps through the embedding network as one batch.
    # Create the folder `output`. Into the folder `dlrm`, copy the Python files and the folders
    # `optim` and `tricks` of facebookresearch/dlrm at 64309e7158021f83c6d94374e2b4a899d1393ff1.
    # In tbsm_pytorch.py, drop the profiler's second argument. The job generates its own data. The
    # layers and the batch size are those of its benchmark script, with smaller tables.
    Pair(
        "tbsm",
        "facebookresearch/tbsm",
        "43e824ff47463d139a1ea4d1a34a380807054b27",
        "76620b02664ca2447786ea5ff936c9be1f5f4e8c",
        "python tbsm_pytorch.py --dlrm-path=dlrm --no-select-seed --num-train-pts=50000 "
        "--num-val-pts=1000 --mini-batch-size=256 --nepochs=10 --print-freq=100 "
        "--arch-embedding-size=10000-40000-9439 --arch-sparse-feature-size=16 "
        "--arch-mlp-bot=1-16 --arch-mlp-top=15-15 --tsl-mlp=15-15 --arch-mlp=60-1",
        lines=("tbsm_pytorch.py:265-270",),
        updates=60,
        adapted=("tbsm_pytorch.py",),
        flags_after="--run-fast",
    ),
    # The commit replaces written-out attention with torch's fused kernel.
    # Into data/shakespeare_char, write train.bin and val.bin, with 1,000,000 and 100,000 random
    # uint16 tokens below 65, and meta.pkl, a dictionary whose `vocab_size` is 65.
    Pair(
        "nanogpt",
        "karpathy/nanoGPT",
        "0e90ee9d48613b37d26264ee6b3e8fa0f6e75525",
        "ae06d0b15a9111cbe2ce66b0f1be9ae29c1ecbbe",
        "python train.py --dataset=shakespeare_char --device=cpu --compile=False --n_layer=2 "
        "--n_head=4 --n_embd=128 --batch_size=2 --gradient_accumulation_steps=1 --eval_iters=2",
        lines=("model.py:64-68",),
        updates=8,
    ),
    # The commit embeds a sentence once and not at every node, merges three gates into one layer,
    # and batches a node's children. The merged layer draws its first weights in another order, so
    # the two sides' losses are close but not equal.
    # In trainer.py, read the loss with `item()` and make the test's `arange` a float tensor. In
    # main.py, load the three cached datasets with `weights_only=False`. Create `checkpoints`.
    # In data/sick, write sick.vocab with 2,400 words, sick_embed.pth with a random 2,404 x 300
    # tensor, and the folders train, dev and test with 1,000, 50 and 50 pairs of sentences: a.toks
    # and b.toks (5 to 14 random words), a.parents and b.parents (each word under a random earlier
    # one), and sim.txt (random scores from 1 to 5).
    Pair(
        "treelstm",
        "dasguptar/treelstm.pytorch",
        "bd551cadbecf8f0b5def8f6de123947a9a15281e",
        "1e146e76351ee1f75f8913bcbc6a278e643bcecd",
        "python main.py",
        lines=("model.py:35-40", "model.py:53", "model.py:69-74"),
        updates=5,
        warmup=2,
        adapted=("main.py", "trainer.py"),
    ),
    # The commit gives a GRU whole stretches between episode ends, in place of a cell for each step.
    # main.py needs OpenAI's baselines, which no longer installs. In utils.py, set VecNormalize to
    # None in place of its import. Add train.py: main.py's loop for a recurrent policy with PPO, on
    # one thread, with 8 synchronous Pendulum-v1 environments of gymnasium, rewards divided by 100,
    # rollouts of 128 steps, GAE, 4 epochs of 4 minibatches, and main.py's defaults for the rest.
    # A rollout comes every 16 updates, so the timed updates are a multiple of 16.
    Pair(
        "a2c",
        "ikostrikov/pytorch-a2c-ppo-acktr-gail",
        "12c39346f789d714c4a5cd793cc6266757616d80",
        "6abc02b856623613c45f6b07ec29b1a56d28210e",
        "python train.py",
        lines=("model.py:119-126",),
        updates=48,
        adapted=("train.py", "utils.py"),
    ),
]
