defaults:
  - data: counting
  - _self_

model:
  recompute: true
trainer:
  max_steps: 2000
  grad_accum: 8
  lr: 0.001
