# What `init` offers for each server, if its `--help` lists the flag.
#
#   command    matches the command of that server
#   flags      each with its `mechanism`, its value by `default`, and the `values` to try. A boolean is a bare switch
#   with       words that a switch brings along, unless the command has them

transformers:
  command: transformers\s+serve
  flags:
    # Without a cap, its cache takes most of the machine's memory.
    --continuous-batching: {mechanism: continuous_batching, default: false, values: [true], opposite: --no-continuous-batching, with: [--cb-num-blocks, "128"]}
    --attn-implementation: {mechanism: fused_attention, default: sdpa, values: [sdpa]}
    --compile: {mechanism: compile, default: false, values: [true], opposite: --no-compile}
    --dtype: {mechanism: half_precision, default: auto, values: [bfloat16], replaces: [float32]}
llamacpp:
  command: llama-server
  flags:
    --parallel: {mechanism: concurrent_sequences, values: [8, 16]}
    --no-cont-batching: {mechanism: continuous_batching, default: false, values: [false]}
    --ubatch-size: {mechanism: batched_tokens, default: 512, values: [1024, 256]}
    --flash-attn: {mechanism: fused_attention, default: auto, values: ["on"], replaces: ["off"]}
    --cache-type-k: {mechanism: cache_precision, default: f16, values: [q8_0]}
    --spec-type: {mechanism: speculative_decoding, default: none, values: [ngram-simple]}
vllm:
  command: vllm
  flags:
    --max-num-seqs: {mechanism: concurrent_sequences, values: [256, 512]}
    --max-num-batched-tokens: {mechanism: batched_tokens, values: [8192, 16384, 2048]}
    --enforce-eager: {mechanism: cuda_graphs, default: false, values: [false]}
    --no-enable-prefix-caching: {mechanism: prefix_cache, default: false, values: [false]}
    --kv-cache-dtype: {mechanism: cache_precision, default: auto, values: [fp8]}
    --speculative-config: {mechanism: speculative_decoding, values: ['{"method": "ngram", "num_speculative_tokens": 4}'], replaces: [null]}
sglang:
  command: sglang
  flags:
    --max-running-requests: {mechanism: concurrent_sequences, values: [256, 512]}
    --chunked-prefill-size: {mechanism: batched_tokens, values: [8192, 16384, 2048]}
    --disable-cuda-graph: {mechanism: cuda_graphs, default: false, values: [false]}
    --disable-radix-cache: {mechanism: prefix_cache, default: false, values: [false]}
    --enable-torch-compile: {mechanism: compile, default: false, values: [true]}
    --kv-cache-dtype: {mechanism: cache_precision, default: auto, values: [fp8_e4m3]}
    --speculative-algorithm: {mechanism: speculative_decoding, values: [NGRAM], replaces: [null]}
