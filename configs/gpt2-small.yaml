# GPT-2 small (124M parameters) from scratch. It is meant for GPUs, and steps over half a million tokens at a time:
#   pdtrain run configs/gpt2-small.yaml --train_file 'corpus/*.jsonl'
# With N ranks, divide gradient_accumulation_steps by N.
task: causal_lm
model_config:
  model_type: gpt
  vocab_size: 50304  # the tokenizer's 50,257, rounded up to a multiple of 64
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  hidden_dropout_prob: 0
  attention_probs_dropout_prob: 0
tokenizer_name_or_path: openai-community/gpt2

train_file: corpus/*.jsonl
eval_split: 0.005
max_seq_length: 1024

output_dir: runs/gpt2-small
max_steps: 20000
per_device_train_batch_size: 8
gradient_accumulation_steps: 64
dataloader_num_workers: 2
bf16: true
learning_rate: 6e-4
min_learning_rate: 6e-5
lr_scheduler_type: cosine
warmup_steps: 700
adam_beta2: 0.95
weight_decay: 0.1

logging_steps: 10
eval_steps: 500
max_evaluate_steps: 100
save_interval: 10m
keep_every_steps: 5000
save_total_limit: 3
max_rollbacks: 3
