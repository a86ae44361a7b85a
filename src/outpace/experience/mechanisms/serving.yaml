# `Mechanism` in catalogue.py explains the keys. Every `time` and `memory` is a model-written estimate.

continuous_batching:
  summary: Requests join and leave the running batch at each token.
  time: 0.35
  memory: 1.3
  spellings: {transformers_serve: --continuous-batching, llamacpp: --cont-batching}
concurrent_sequences:
  summary: The most requests in one batch.
  kind: count
  time: 0.9
  memory: 1.1
  spellings: {vllm: --max-num-seqs, sglang: --max-running-requests, llamacpp: --parallel}
batched_tokens:
  summary: The most tokens in one forward pass. A longer prompt is read in pieces, between other requests' tokens.
  kind: count
  time: 0.97
  memory: 1.05
  spellings:
    vllm: --max-num-batched-tokens
    sglang: --chunked-prefill-size
    llamacpp: --ubatch-size
    transformers_serve: --cb-max-batch-tokens
prompt_tokens_between_steps:
  summary: The most prompt tokens that are read between two tokens of a running answer.
  kind: count
  names: prompt_tokens_between_steps
  time: 0.99
  spellings: {llamacpp: --batch-size}
prefix_cache:
  summary: Keep the keys and values of prompts' beginnings for later requests.
  time: 0.92
  spellings: {vllm: --enable-prefix-caching, sglang: --disable-radix-cache, llamacpp: --cache-prompt}
cache_precision:
  summary: Keys and values in 8 bits.
  amounts: {auto: 0, f16: 0, fp8: 1, fp8_e4m3: 1, q8_0: 1}
  time: 0.92
  memory: 0.8
  level: precision
  spellings: {vllm: --kv-cache-dtype, sglang: --kv-cache-dtype, llamacpp: --cache-type-k}
cache_share:
  summary: How much of the device's memory the cache of keys and values may take.
  kind: count
  time: 0.9
  spellings:
    vllm: --gpu-memory-utilization
    sglang: --mem-fraction-static
    transformers_serve: --cb-max-memory-percent
speculative_decoding:
  summary: Guess several tokens cheaply, and check them in one pass.
  amounts: {ngram-simple: 1, ngram-mod: 0.9}
  time: 0.85
  time_on_cpu: 1.0
  spellings: {vllm: --speculative-config, sglang: --speculative-algorithm, llamacpp: --spec-type}
split_prefill_and_decode:
  summary: Some devices read prompts, and others write answers.
  time: 0.85
  ranks: 2
  devices: accelerator
  needs: a script that starts both kinds of server, and a router
  spellings: {vllm: --kv-transfer-config, sglang: --disaggregation-mode}
