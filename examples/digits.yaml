workload:
  dataset: examples.digits:Digits
  model: examples.digits:Reader
  params:
    channels: 8

train_iterator:
  batch_size: 16
  num_workers: 0

ipu_options:
  gradient_accumulation: 2

scheduler:
  warmup_steps: 10

benchmark:
  steps: 100
