# `Mechanism` in catalogue.py explains the keys. Every `time` and `memory` is a model-written estimate.

keep_freed_memory:
  summary: Stop glibc from handing freed blocks back to the kernel, from where every update faults them in again.
  names: keep_freed_memory
  variable: {GLIBC_TUNABLES: "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"}
  time: 0.92
  memory: 1.1
  devices: cpu
  libc: glibc
loader_workers:
  summary: Processes that prepare batches.
  kind: count
  names: (dataloader_|n_)?(num_)?workers
  time: 0.7
  phase: data
  offers:
    - {replaces: [0, 1], values: [2, 4], devices: accelerator}
    - {replaces: [0], values: [1], devices: cpu}
    - {replaces: [2], or_more: true, values: [0], devices: cpu}
  spellings: {transformers: dataloader_num_workers, axolotl: dataloader_num_workers, megatron: --num-workers}
pin_memory:
  summary: Batches wait in page-locked memory, from where copies overlap computation.
  names: (dataloader_)?pin_mem(ory)?
  time: 0.8
  phase: data
  try: true
  devices: accelerator
  spellings: {transformers: dataloader_pin_memory, axolotl: dataloader_pin_memory}
fewer_syncs:
  summary: Read logged values from the device only when they are logged.
  names: fewer_syncs
  time: 0.97
  devices: accelerator
threads:
  summary: Threads that one operator runs on.
  kind: count
  names: (omp_)?(num_)?threads
  time_on_cpu: 0.7
loader_prefetch:
  summary: Batches that each worker keeps ready.
  kind: count
  time: 0.9
  phase: data
  needs: loader workers
  spellings: {transformers: dataloader_prefetch_factor, axolotl: dataloader_prefetch_factor}
persistent_workers:
  summary: Loader workers live on between epochs.
  time: 0.9
  phase: data
  needs: loader workers
  spellings: {transformers: dataloader_persistent_workers}
padding_free:
  summary: A batch's samples in one row, with attention kept inside each.
  time: 0.8
  memory: 0.85
  devices: accelerator
  needs: attention over variable lengths
  spellings: {trl: padding_free}
pad_to_multiple:
  summary: Pad lengths to a multiple of this, for tensor cores and fewer shapes.
  kind: count
  time: 0.99
  devices: accelerator
  spellings: {trl: pad_to_multiple_of, axolotl: pad_to_multiple_of}
pad_to_maximum:
  summary: Pad every batch to the longest allowed length.
  try: false
  time: 1.3
  memory: 1.1
  spellings: {axolotl: pad_to_sequence_len}
packing:
  summary: Fill each row with several samples, so that updates get other data.
  time: 0.6
  level: quality
  spellings: {trl: packing, llamafactory: packing, axolotl: sample_packing}
group_by_length:
  summary: Batch samples of like length, in another order.
  time: 0.75
  level: quality
  spellings: {transformers: train_sampling_strategy, axolotl: group_by_length}
scheduled_collection:
  summary: Run Python's garbage collector on all ranks at once, at set updates.
  time: 0.98
  spellings: {axolotl: gc_collect_steps, torchtitan: training.gc_freq, megatron: --manual-gc}
async_checkpoint:
  summary: Write checkpoints in the background.
  time: 0.99
  spellings: {megatron: --async-save}
anomaly_detection:
  summary: Autograd records a stack for each operator, and tests for NaN.
  try: false
  time: 1.8
  spellings: {lightning: detect_anomaly, torchtitan: debug.detect_anomaly}
