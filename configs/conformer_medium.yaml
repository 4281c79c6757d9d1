# The reference workload: 44,605,970 parameters, global batch 288, one replica over four IPUs.
encoder:
  input_size: 80
  max_len: 1220
  output_size: 256
  attention_heads: 4
  linear_units: 2048
  num_blocks: 12

decoder:
  vocab_size: 4233
  max_len: 48
  attention_heads: 4
  linear_units: 2048
  num_blocks: 6

train_dataset:
  use_generated_data: true
  dtype: FLOAT16

train_iterator:
  batch_size: 4
  num_workers: 16

ipu_options:
  num_replicas: 1
  gradient_accumulation: 72
  device_iterations: 1
  available_memory_proportion: 0.3
  pipeline:
    - [encoder.encoders__2, 1]
    - [encoder.encoders__6, 2]
    - [encoder.encoders__11, 3]

benchmark:
  warmup_steps: 2
  steps: 62
