# What `init` looks for among a job's options, in the order that the search tries them.
# `names` must match a whole option name, in lower case with underscores.

micro_batch: (per_(device|gpu)_|device_|local_|micro_|mini_)?(train_)?(micro_)?batch(_?size)?(_per_(gpu|device))?|bs|mbs
accumulation: (n_|num_)?(grad(ient)?_)?acc(um(ulat(e|ion))?)?(_grad)?(_(steps?|iters?|batches))?

# Options that are on or off. `no_x` and `disable_x` are read as the opposite of `x`.
switches:
  - {names: "(use_)?((grad(ient)?|activation|act)_(checkpoint(ing)?|ckpt)|checkpoint_activations|recompute|checkpointing)", faster: false}
  - {names: "(use_)?(torch_?)?compile(_model)?", faster: true, slow_start: true}
  - {names: "(use_)?(flash(_att(n|ention))?|sdpa)", faster: true}
  - {names: "(use_)?fused(_(adamw?|optim(izer)?))?", faster: true}
  - {names: "(use_)?foreach", faster: true, devices: accelerator}
  - {names: "(use_)?channels_last", faster: true}
  - {names: "(dataloader_)?pin_mem(ory)?", faster: true, devices: accelerator}
  - {names: "(cudnn_)benchmark", faster: true, devices: accelerator}
  - {names: "(ddp_)?find_unused_parameters", faster: false, ranks: 2}
  - {names: "gradient_as_bucket_view", faster: true, ranks: 2}
  - {names: "(use_)?(bf16|amp|autocast|mixed_precision)", faster: true, level: precision}
  - {names: "(use_|allow_)?(tf32|tensorcores)", faster: true, level: precision, devices: accelerator}

# Options with a few values. One is offered only while the job has a value under `replaces`.
choices:
  - {names: "att(n|ention)(_(impl(ementation)?|backend|type))?", replaces: [eager, manual, naive, math], values: [sdpa]}
  - {names: optim, replaces: [adamw_torch], values: [adamw_torch_fused]}
  - {names: "(dataloader_|n_)?(num_)?workers", replaces: [0, 1], values: [2, 4], devices: accelerator}
  - {names: "(dataloader_|n_)?(num_)?workers", replaces: [0], values: [1], devices: cpu}
  - {names: "(dataloader_|n_)?(num_)?workers", replaces: [2, 3, 4, 6, 8, 12, 16], values: [0], devices: cpu}
  - {names: "(ddp_)?bucket_(cap|size)_mb", replaces: [25, null], values: [100], ranks: 2}
  - {names: "dtype|precision", replaces: [float32], values: [bfloat16], level: precision}
  - {names: "dtype|precision", replaces: [fp32], values: [bf16], level: precision}

# Variables that any job obeys. One is left out when the user already sets it.
environment:
  # glibc hands large blocks back to the kernel when they are freed, so every update faults them in again.
  keep_freed_memory:
    env: GLIBC_TUNABLES
    values: ["glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"]
    devices: cpu
    libc: glibc

# Options that say what is computed, and are listed as locked when the user gives them.
locked:
  model: model(_name(_or_path)?|_type|_path)?|arch|n(um)?_?(layers?|heads?|embd|hid)|(d|dim)_?model|(hidden|emb|em)_?(size|dim)|width|depth|dropout|lora_\w+|use_peft
  data: data(set)?(_(name|dir|path|config))?|train_(file|data)|(block|seq|context|max(_seq)?)_(size|len|length)|seed|packing
  optimizer: lr|learning_rate|min_lr|weight_decay|wd|(adam_)?(beta[12]|betas|eps(ilon)?)|momentum|(grad_)?clip|max_grad_norm|warmup\w*|lr_\w+|optimizer|max_(steps|iters)|steps|(num_train_)?epochs
