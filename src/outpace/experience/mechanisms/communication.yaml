# `Mechanism` in catalogue.py explains the keys. Every `time` and `memory` is a model-written estimate.

no_sync:
  summary: Reduce gradients only after an update's last micro-batch.
  names: (use_)?no_sync
  time: 0.4
  phase: communication
  ranks: 2
find_unused_parameters:
  summary: DDP searches the graph for unused parameters after every forward pass.
  names: (ddp_)?find_unused_parameters
  time: 1.04
  try: false
  ranks: 2
  spellings: {transformers: ddp_find_unused_parameters, axolotl: ddp_find_unused_parameters}
gradient_as_bucket_view:
  summary: Gradients live in DDP's buckets, and are not copied there.
  names: gradient_as_bucket_view
  time: 0.98
  memory: 0.92
  try: true
  ranks: 2
bucket_size:
  summary: Megabytes of gradients in one all-reduce.
  kind: count
  names: (ddp_)?bucket_(cap|size)_mb
  time: 0.95
  phase: communication
  offers: [{replaces: [25, null], values: [100]}]
  ranks: 2
  spellings:
    transformers: ddp_bucket_cap_mb
    deepspeed: zero_optimization.reduce_bucket_size
    axolotl: ddp_bucket_cap_mb
    megatron: --ddp-bucket-size
overlap_gradient_reduction:
  summary: Reduce finished buckets while the backward pass goes on.
  try: true
  time: 0.4
  phase: communication
  ranks: 2
  spellings: {deepspeed: zero_optimization.overlap_comm, megatron: --overlap-grad-reduce}
overlap_weight_gather:
  summary: Gather the next weights while the forward pass goes on.
  try: true
  time: 0.6
  phase: communication
  memory: 1.03
  ranks: 2
  needs: sharded weights or optimizer state
  spellings: {accelerate: --fsdp_forward_prefetch, megatron: --overlap-param-gather}
backward_prefetch:
  summary: Gather the next weights while the backward pass goes on.
  amounts: {no_prefetch: 0, backward_post: 0.5, backward_pre: 1}
  offers: [{replaces: [NO_PREFETCH, BACKWARD_POST], values: [BACKWARD_PRE]}]
  time: 0.6
  phase: communication
  memory: 1.05
  ranks: 2
  needs: sharded weights
  spellings: {accelerate: --fsdp_backward_prefetch}
prefetch_size:
  summary: Elements of the weights that are gathered ahead of their use.
  kind: count
  time: 0.93
  phase: communication
  memory: 1.02
  ranks: 2
  needs: sharded weights
  spellings: {deepspeed: zero_optimization.stage3_prefetch_bucket_size}
persistent_weights:
  summary: Weights up to this size stay gathered.
  kind: count
  time: 0.96
  phase: communication
  memory: 1.01
  ranks: 2
  needs: sharded weights
  spellings: {deepspeed: zero_optimization.stage3_param_persistence_threshold}
gather_bucket_size:
  summary: Elements in one all-gather.
  kind: count
  time: 0.96
  phase: communication
  ranks: 2
  needs: sharded optimizer state
  spellings: {deepspeed: zero_optimization.allgather_bucket_size}
overlap_tensor_parallel:
  summary: Split matrix products so that they hide their own collectives.
  try: true
  time: 0.92
  ranks: 2
  devices: accelerator
  needs: tensor parallelism
  spellings: {torchtitan: compile.enable_async_tensor_parallel, megatron: --tp-comm-overlap}
overlap_pipeline:
  summary: Send activations between stages while computing.
  time: 0.96
  ranks: 2
  needs: a pipeline with virtual stages
  spellings: {megatron: --no-overlap-p2p-communication}
overlap_expert_dispatch:
  summary: Hide the experts' all-to-all behind another micro-batch.
  time: 0.88
  ranks: 2
  devices: accelerator
  needs: expert parallelism
  spellings: {megatron: --overlap-moe-expert-parallel-comm}
overlap_shared_expert:
  summary: Run the shared expert while tokens travel to the others.
  time: 0.97
  ranks: 2
  devices: accelerator
  needs: a shared expert
  spellings: {megatron: --moe-shared-expert-overlap}
token_dispatcher:
  summary: How tokens reach their experts, by all-gather, all-to-all or DeepEP.
  time: 0.92
  ranks: 2
  needs: expert parallelism
  spellings: {megatron: --moe-token-dispatcher-type}
node_local_weights:
  summary: A second set of shards in each node, so that the backward pass gathers within it.
  kind: count
  time: 0.85
  phase: communication
  memory: 1.05
  ranks: 2
  needs: several nodes
  spellings: {deepspeed: zero_optimization.zero_hpz_partition_size}
registered_buffers:
  summary: Collectives read and write registered or symmetric memory, with no copy.
  time: 0.85
  phase: communication
  ranks: 2
  devices: accelerator
  spellings: {torchtitan: parallelism.enable_fsdp_symm_mem, megatron: --use-nccl-ub}
in_network_reduction:
  summary: The switches do the reduction (SHARP).
  time: 0.8
  phase: communication
  ranks: 2
  devices: accelerator
  needs: InfiniBand switches with SHARP
  spellings: {megatron: --use-sharp}
static_graph:
  summary: DDP learns the order of gradients once.
  time: 0.98
  ranks: 2
  needs: the same weights used in every update
  spellings: {transformers: ddp_static_graph}
broadcast_buffers:
  summary: DDP sends the buffers of rank 0 before each forward pass.
  time: 1.01
  ranks: 2
  spellings: {transformers: ddp_broadcast_buffers, axolotl: ddp_broadcast_buffers}
half_precision_reduction:
  summary: Reduce gradients in 16 bits.
  time: 0.55
  phase: communication
  level: precision
  ranks: 2
  spellings:
    deepspeed: communication_data_type
    torchtitan: training.mixed_precision_reduce
    megatron: --grad-reduce-in-bf16
quantized_weight_gather:
  summary: Gather weights in 8 bits.
  time: 0.7
  phase: communication
  level: precision
  ranks: 2
  devices: accelerator
  needs: sharded weights
  spellings:
    accelerate: --fp8_enable_fsdp_float8_all_gather
    deepspeed: zero_optimization.zero_quantized_weights
    megatron: --fp8-param-gather
quantized_gradients:
  summary: Compress gradients to a few bits for their reduction.
  time: 0.6
  phase: communication
  level: quality
  ranks: 2
  devices: accelerator
  spellings: {deepspeed: zero_optimization.zero_quantized_gradients}
