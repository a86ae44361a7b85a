# What `init` offers for each server, if its help lists the flag and the value.
# `command` matches the server's command, and `_Entry` in server_settings.py explains a flag's keys.
# Flags, defaults and choices are those of llama.cpp b9222, vLLM 0.36.0 and SGLang 1.0.1.

transformers:
  command: transformers\s+serve
  flags:
    # Without a cap, its cache takes most of the machine's memory.
    --continuous-batching:
      mechanism: continuous_batching
      default: false
      values: [true]
      opposite: --no-continuous-batching
      with: [--cb-num-blocks, "128"]
      without: [--cb-num-blocks, --cb-max-memory-percent, --cb-block-size, --cb-max-batch-tokens]
    --attn-implementation: {mechanism: fused_attention, default: sdpa, values: [sdpa]}
    --compile: {mechanism: compile, default: false, values: [true], opposite: --no-compile}
    --dtype: {mechanism: half_precision, default: auto, values: [bfloat16], replaces: [float32]}
llamacpp:
  command: llama-server
  flags:
    # Given a number of slots, it divides the context among them unless their cache is unified.
    --parallel:
      mechanism: concurrent_sequences
      aliases: [-np]
      variable: LLAMA_ARG_N_PARALLEL
      default: 4
      values: [$users, 16, 8, 4, 2]
      at_most: $users
      with: [--kv-unified]
      without: [--kv-unified, -kvu, --no-kv-unified, -no-kvu]
      fewer_with: [--no-kv-unified, -no-kvu]
    --threads: {mechanism: threads, aliases: [-t], variable: LLAMA_ARG_THREADS, default: $all_cores, values: [$cores, $half_the_cores]}
    # It follows --threads unless it is given.
    --threads-batch: {aliases: [-tb], values: [$cores], needs: [--threads, -t, --threads-batch, -tb]}
    --no-cont-batching: {mechanism: continuous_batching, aliases: [-nocb], default: false, values: [false]}
    --batch-size: {mechanism: prompt_tokens_between_steps, aliases: [-b], variable: LLAMA_ARG_BATCH, default: 2048, values: [2048, 512, 128]}
    --ubatch-size: {mechanism: batched_tokens, aliases: [-ub], variable: LLAMA_ARG_UBATCH, default: 512, values: [512, 1024, 256]}
    # Its default, `auto`, turns it on wherever the device has it.
    --flash-attn: {aliases: [-fa], variable: LLAMA_ARG_FLASH_ATTN, default: auto, values: [auto, "off"]}
    --cache-type-k: {mechanism: cache_precision, aliases: [-ctk], variable: LLAMA_ARG_CACHE_TYPE_K, default: f16, values: [q8_0], replaces: [f32, f16, bf16]}
    --cache-type-v: {mechanism: cache_precision, aliases: [-ctv], variable: LLAMA_ARG_CACHE_TYPE_V, default: f16, values: [q8_0], replaces: [f32, f16, bf16]}
    --spec-type:
      mechanism: speculative_decoding
      variable: LLAMA_ARG_SPEC_TYPE
      default: none
      values: [ngram-simple, ngram-mod]
      excludes: &draft [--spec-draft-model, --model-draft, -md, --spec-draft-hf, --hf-repo-draft, -hfd, -hfrd]
    --spec-draft-model: {aliases: [--model-draft, -md], values: [$draft], instead_of: spec_type}
    --spec-draft-n-max: {aliases: [--draft-max], variable: LLAMA_ARG_SPEC_DRAFT_N_MAX, default: 16, values: [8, 4, 16], needs: *draft}
vllm:
  command: vllm
  help: --help=all
  flags:
    # The defaults of these two depend on the GPU: 256 or 1,024, and 2,048 to 16,384.
    --max-num-seqs: {mechanism: concurrent_sequences, values: [256, 512, 64]}
    --max-num-batched-tokens: {mechanism: batched_tokens, values: [8192, 16384, 2048]}
    --performance-mode: {default: balanced, values: [throughput, interactivity]}
    --enforce-eager: {mechanism: cuda_graphs, default: false, values: [false]}
    --no-enable-prefix-caching: {mechanism: prefix_cache, default: false, values: [false]}
    --no-enable-chunked-prefill: {default: false, values: [false]}
    --no-async-scheduling: {default: false, values: [false]}
    --kv-cache-dtype: {mechanism: cache_precision, default: auto, values: [fp8], replaces: [auto, float16, bfloat16]}
    --speculative-config:
      mechanism: speculative_decoding
      aliases: [-sc]
      values:
        - '{"method": "ngram", "num_speculative_tokens": 4}'
        - '{"model": "$draft", "num_speculative_tokens": 4}'
      replaces: [null]
sglang:
  command: sglang
  flags:
    --max-running-requests: {mechanism: concurrent_sequences, values: [256, 512, 64]}
    --chunked-prefill-size: {mechanism: batched_tokens, values: [8192, 16384, 2048]}
    --enable-mixed-chunk: {default: false, values: [true]}
    --schedule-policy: {default: fcfs, values: [lpm, fcfs]}
    --disable-overlap-schedule: {default: false, values: [false]}
    # Version 1.0 replaced the first of these by the other two.
    --disable-cuda-graph: {mechanism: cuda_graphs, default: false, values: [false]}
    --disable-decode-cuda-graph: {mechanism: cuda_graphs, default: false, values: [false]}
    --disable-prefill-cuda-graph: {mechanism: cuda_graphs, default: false, values: [false]}
    --disable-radix-cache: {mechanism: prefix_cache, default: false, values: [false]}
    --enable-torch-compile: {mechanism: compile, default: false, values: [true]}
    --kv-cache-dtype: {mechanism: cache_precision, default: auto, values: [fp8_e4m3], replaces: [auto, bf16, bfloat16]}
    --speculative-algorithm: {mechanism: speculative_decoding, values: [NGRAM], replaces: [null], has_no_draft: true}
    --speculative-draft-model-path: {values: [$draft], with: [--speculative-algorithm, STANDALONE], excludes: [--speculative-algorithm]}
