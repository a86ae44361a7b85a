# Options that say what is computed. `init` lists them as locked when the user gives them.
# Each pattern must match a whole option name, in lower case with underscores.

model: model(_name(_or_path)?|_type|_path)?|arch|n(um)?_?(layers?|heads?|embd|hid)|(d|dim)_?model|(hidden|emb|em)_?(size|dim)|width|depth|dropout|lora_\w+|use_peft
data: data(set)?(_(name|dir|path|config))?|train_(file|data)|(block|seq|context|max(_seq)?)_(size|len|length)|seed|packing
optimizer: lr|learning_rate|min_lr|weight_decay|wd|(adam_)?(beta[12]|betas|eps(ilon)?)|momentum|(grad_)?clip|max_grad_norm|warmup\w*|lr_\w+|optimizer|max_(steps|iters)|steps|(num_train_)?epochs
