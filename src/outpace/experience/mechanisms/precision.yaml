# `Mechanism` in catalogue.py explains the keys. Every `time` and `memory` is a model-written estimate.

half_precision:
  summary: Compute in 16 bits.
  names: (use_)?(bf16|amp|autocast|mixed_precision)
  amounts: {float32: 0, fp32: 0, bfloat16: 1, bf16: 1, float16: 0.95, fp16: 0.95, fp8: 1.3, 32-true: 0, bf16-mixed: 1}
  time: 0.5
  time_on_cpu: 0.9
  memory: 0.75
  try: true
  offers:
    - {names: dtype|precision, replaces: [float32], values: [bfloat16]}
    - {names: dtype|precision, replaces: [fp32], values: [bf16]}
    - {names: precision, replaces: [32-true], values: [bf16-mixed]}
    - {names: mixed_precision, replaces: ["no"], values: [bf16]}
  level: precision
  spellings:
    transformers: bf16
    accelerate: --mixed_precision
    deepspeed: bf16
    lightning: precision
    axolotl: bf16
    torchtitan: training.mixed_precision_param
    megatron: --bf16
tf32:
  summary: Multiply float32 matrices with a 10-bit mantissa.
  names: (use_|allow_)?(tf32|tensorcores)
  time: 0.7
  try: true
  level: precision
  devices: accelerator
  spellings: {transformers: tf32, axolotl: tf32}
fp8:
  summary: Matrix products in 8-bit floats.
  time: 0.75
  memory: 0.9
  level: precision
  devices: accelerator
  needs: a device with FP8
  spellings: {accelerate: --fp8_format, llamafactory: fp8, axolotl: fp8}
pure_half_precision:
  summary: Weights and optimizer state in 16 bits too, with no float32 copy.
  time: 0.95
  memory: 0.6
  level: precision
  spellings: {deepspeed: bf16.bf16_master_weights_and_grads, llamafactory: pure_bf16, torchtitan: training.dtype}
half_precision_optimizer:
  summary: Adam's moments in fewer bits.
  memory: 0.8
  level: precision
  spellings: {deepspeed: bf16.bf16_optimizer_states, megatron: --use-precision-aware-optimizer}
accumulation_dtype:
  summary: The format in which gradients are summed over micro-batches.
  memory: 0.9
  level: precision
  spellings: {deepspeed: data_types.grad_accum_dtype, megatron: --accumulate-allreduce-grads-in-fp32}
quantized_base_weights:
  summary: Frozen weights in 4 bits.
  time: 1.3
  memory: 0.45
  level: quality
  devices: accelerator
  needs: adapters, and bitsandbytes
  spellings: {trl: load_in_4bit, axolotl: load_in_4bit, llamafactory: quantization_bit}
