seed_everything: 0
trainer:
  max_epochs: 1
  accumulate_grad_batches: 8  # of one sample each
  gradient_clip_val: 1.0
  enable_progress_bar: false
model:
  recompute: true
data:
  batch_size: 1
