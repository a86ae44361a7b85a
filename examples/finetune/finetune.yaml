model_name_or_path: distilbert/distilgpt2
max_length: 64

output_dir: out
num_train_epochs: 1
learning_rate: 5.0e-5
warmup_steps: 10

per_device_train_batch_size: 2
gradient_accumulation_steps: 2  # four paragraphs an update

eval_strategy: steps
eval_steps: 50
save_steps: 100
logging_steps: 10
