format: 1
command: torchrun --nproc-per-node 8 train.py --config sft.yaml --micro 2 --accum 8
settings:
  micro: {flag: --micro, current: 2, values: [16, 8, 4]}
  accum: {flag: --accum, current: 8, balances: micro}
  compile: {flag: --compile, style: switch, values: [true], slow_start: true}
  workers: {file: sft.yaml, key: data.workers, values: [2, 4]}
  algorithm: {env: NCCL_ALGO, values: [Tree]}
editable: [train.py, model.py]
locked:
  optimizer: [--lr]
  files: [data, "eval_*.py"]
outputs: [/scratch/me/run1]
resume: --resume latest
tests: pytest -q tests/test_model.py
timeout: 15m
