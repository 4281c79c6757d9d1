# The reference tensor shapes with a small Conformer: runs on an IPU, a GPU or two CPU cores.
# Every key and its default is in docs/config-keys.md.
encoder:
  input_size: 80
  max_len: 1220
  output_size: 64
  attention_heads: 2
  linear_units: 256
  num_blocks: 2

decoder:
  vocab_size: 4233
  max_len: 48
  attention_heads: 2
  linear_units: 256
  num_blocks: 1

train_dataset:
  use_generated_data: true
  dtype: FLOAT16
  random_seed: 1234

train_iterator:
  batch_size: 2
  num_workers: 2

ipu_options:
  num_replicas: 1
  gradient_accumulation: 2
  device_iterations: 1

trainer:
  num_epochs: 10

optimizer:
  lr: 0.002
  loss_scaling: 128

scheduler:
  warmup_steps: 10

benchmark:
  warmup_steps: 2
