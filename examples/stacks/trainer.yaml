output_dir: out
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
num_train_epochs: 1
bf16: false
use_cpu: true
save_strategy: "no"
report_to: none
