# Ways to make a job faster or smaller, under names that all stacks share. `Mechanism` in catalogue.py explains the keys.
# Every `time` and `memory` is a model-written estimate, which the search distrusts and corrects.

micro_batch:
  area: memory
  summary: Samples in one forward pass on one rank.
  kind: count
  names: (per_(device|gpu)_|device_|local_|micro_|mini_)?(train_)?(micro_)?batch(_?size)?(_per_(gpu|device))?|bs|mbs
  time: 0.92
  memory: 1.3
accumulation:
  area: memory
  summary: The micro-batches that an update is split into.
  kind: count
  names: (n_|num_)?(grad(ient)?_)?acc(um(ulat(e|ion))?)?(_grad)?(_(steps?|iters?|batches))?|gas|num_micro_?batches
  time: 1.08
  memory: 0.8
recompute:
  area: memory
  summary: Drop activations in the forward pass, and compute them again in the backward pass.
  names: (use_)?((grad(ient)?|activations?|act)_(checkpoint(ing)?|ckpt|recompute)|checkpoint_activations|recompute(_(activations|granularity))?|checkpointing)
  amounts: {selective: 0.4, full: 1, every_layer: 1}
  time: 1.3
  memory: 0.6
  try: false
chunked_loss:
  area: memory
  summary: Compute the logits and the loss a piece at a time.
  names: (use_)?chunk(ed)?_(loss|ce|cross_entropy|logits)
  time: 1.02
  memory: 0.75
  try: true
offload:
  area: memory
  summary: Keep optimizer state, weights or activations in host memory.
  names: (use_)?(cpu_|activation_|optimizer_)?offload(ing)?(_(optimizer|params?|activations))?
  amounts: {cpu: 1, nvme: 1.5}
  time: 1.5
  memory: 0.6
keep_freed_memory:
  area: host
  summary: Stop glibc from handing freed blocks back to the kernel, from where every update faults them in again.
  names: keep_freed_memory
  variable: {GLIBC_TUNABLES: "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"}
  time: 0.92
  memory: 1.1
  devices: cpu
  libc: glibc
expandable_segments:
  area: memory
  summary: CUDA's allocator grows its segments, and does not fragment over many fixed ones.
  names: expandable_segments
  variable: {PYTORCH_CUDA_ALLOC_CONF: "expandable_segments:True"}
  time: 0.99
  devices: accelerator

data_parallel:
  area: parallelism
  summary: Copies of the model, each with its share of the batch.
  kind: count
  names: dp(_(size|degree))?|data_parallel(ism)?(_(size|degree))?
tensor_parallel:
  area: parallelism
  summary: Ranks that split each layer's matrices.
  kind: count
  names: tp(_(size|degree))?|(tensor(_model)?|model)_parallel(ism)?(_(size|degree))?
  time: 1.2
  memory: 0.6
pipeline_parallel:
  area: parallelism
  summary: Ranks that each hold some of the layers.
  kind: count
  names: pp(_(size|degree))?|pipe(line)?(_model)?_parallel(ism)?(_(size|degree))?
  time: 1.15
  memory: 0.7
context_parallel:
  area: parallelism
  summary: Ranks that split each sequence.
  kind: count
  names: cp(_(size|degree))?|context_parallel(ism)?(_(size|degree))?
  time: 1.15
  memory: 0.7
zero_stage:
  area: parallelism
  summary: Shard the optimizer state (1), the gradients too (2), or the weights too (3) over the copies.
  names: zero(_?(stage|level|optimization))?|sharding(_(strategy|stage))?
  amounts: {no_shard: 0, ddp: 0, zero1: 1, zero2: 2, shard_grad_op: 2, zero3: 3, full_shard: 3, fsdp: 3}
  time: 1.04
  memory: 0.75
sequence_parallel:
  area: parallelism
  summary: With tensor parallelism, split the activations between the matrix products too.
  names: (use_)?seq(uence)?_parallel(ism)?
  memory: 0.9

no_sync:
  area: communication
  summary: Reduce gradients only after an update's last micro-batch.
  names: (use_)?no_sync
  time: 0.4
  phase: communication
  ranks: 2
find_unused_parameters:
  area: communication
  summary: DDP searches the graph for unused parameters after every forward pass.
  names: (ddp_)?find_unused_parameters
  time: 1.04
  try: false
  ranks: 2
gradient_as_bucket_view:
  area: communication
  summary: Gradients live in DDP's buckets, and are not copied there.
  names: gradient_as_bucket_view
  time: 0.98
  memory: 0.92
  try: true
  ranks: 2
bucket_size:
  area: communication
  summary: Megabytes of gradients in one all-reduce.
  kind: count
  names: (ddp_)?bucket_(cap|size)_mb
  time: 0.95
  phase: communication
  offers: [{replaces: [25, null], values: [100]}]
  ranks: 2

half_precision:
  area: precision
  summary: Compute in 16 bits.
  names: (use_)?(bf16|amp|autocast|mixed_precision)
  amounts: {float32: 0, fp32: 0, bfloat16: 1, bf16: 1, float16: 0.95, fp16: 0.95, fp8: 1.3}
  time: 0.5
  time_on_cpu: 0.9
  memory: 0.75
  try: true
  offers:
    - {names: dtype|precision, replaces: [float32], values: [bfloat16]}
    - {names: dtype|precision, replaces: [fp32], values: [bf16]}
  level: precision
tf32:
  area: precision
  summary: Multiply float32 matrices with a 10-bit mantissa.
  names: (use_|allow_)?(tf32|tensorcores)
  time: 0.7
  try: true
  level: precision
  devices: accelerator

compile:
  area: kernels
  summary: Fuse operators with torch.compile.
  names: (use_)?(torch_?)?compile(_model)?
  time: 0.8
  time_on_cpu: 0.88
  memory: 0.95
  try: true
  slow_start: true
regional_compile:
  area: kernels
  summary: Compile each repeated block, which takes less time than the whole model.
  names: (use_)?(regional_compil(e|ation)|compile_(blocks|layers))
  time: 0.83
  time_on_cpu: 0.9
  memory: 0.95
  slow_start: true
native_norms:
  area: kernels
  summary: LayerNorm and RMSNorm in one kernel each.
  names: (use_)?(fused|native)_(rms|layer)?_?norms?
  time: 0.96
  memory: 0.95
native_activations:
  area: kernels
  summary: GELU and its like in one kernel each.
  names: (use_)?(fused|native)_(gelu|activations?)
  time: 0.95
  memory: 0.9
flex_attention:
  area: kernels
  summary: Attention that skips the blocks which a sparse mask rules out.
  names: (use_)?flex(_att(n|ention))?
  time: 0.85
  memory: 0.85
  slow_start: true
  devices: accelerator
fused_attention:
  area: kernels
  summary: Attention in one kernel, which never stores the scores.
  names: (use_)?(flash(_att(n|ention))?|sdpa)
  amounts: {eager: 0, manual: 0, naive: 0, math: 0, torch: 0, sdpa: 1, flash: 1.05, flash_attention_2: 1.1}
  time: 0.85
  memory: 0.8
  try: true
  offers:
    - {names: "att(n|ention)(_(impl(ementation)?|backend|type|kernel))?", replaces: [eager, manual, naive, math], values: [sdpa]}
fused_optimizer:
  area: kernels
  summary: The optimizer's step in one kernel.
  names: (use_)?fused(_(adamw?|optim(izer)?))?
  amounts: {adamw_torch: 0, adamw_torch_fused: 1}
  time: 0.4
  phase: optimizer
  try: true
  offers: [{names: optim, replaces: [adamw_torch], values: [adamw_torch_fused]}]
foreach_optimizer:
  area: kernels
  summary: The optimizer's step on many tensors at once.
  names: (use_)?foreach
  time: 0.6
  phase: optimizer
  memory: 1.05
  try: true
  devices: accelerator
channels_last:
  area: kernels
  summary: Store images in the order that convolution kernels read them.
  names: (use_)?channels_last
  time: 0.87
  try: true
cudnn_benchmark:
  area: kernels
  summary: Let cuDNN time its convolution algorithms, and keep the fastest.
  names: cudnn_benchmark
  time: 0.95
  try: true
  devices: accelerator

loader_workers:
  area: host
  summary: Processes that prepare batches.
  kind: count
  names: (dataloader_|n_)?(num_)?workers
  time: 0.7
  phase: data
  offers:
    - {replaces: [0, 1], values: [2, 4], devices: accelerator}
    - {replaces: [0], values: [1], devices: cpu}
    - {replaces: [2, 3, 4, 6, 8, 12, 16], values: [0], devices: cpu}
pin_memory:
  area: host
  summary: Batches wait in page-locked memory, from where copies overlap computation.
  names: (dataloader_)?pin_mem(ory)?
  time: 0.8
  phase: data
  try: true
  devices: accelerator
fewer_syncs:
  area: host
  summary: Read logged values from the device only when they are logged.
  names: fewer_syncs
  time: 0.97
  devices: accelerator
threads:
  area: host
  summary: Threads that one operator runs on.
  kind: count
  names: (omp_)?(num_)?threads
  time_on_cpu: 0.7
