# GPT-2 small, at 1,024 tokens: 124,439,808 parameters. It needs no network.
# The batch and the cuts are those of one replica of Graphcore's pretraining_small, on four IPUs.
# On a CPU or GPU, lower the batch: --ipu_options.gradient_accumulation 1 --ipu_options.device_iterations 1
workload:
  huggingface: gpt2
  sequence_length: 1024

train_iterator:
  batch_size: 1

ipu_options:
  gradient_accumulation: 2048
  device_iterations: 8
  available_memory_proportion: 0.15
  optimizer_state_offchip: true
  pipeline:
    - [transformer.wpe, 1]
    - [transformer.h__4, 2]
    - [transformer.h__8, 3]
    - [lm_head, 0]   # the head shares the embedding's weights

optimizer:
  name: adamw
  lr: 1.5e-4

scheduler:
  warmup_steps: 10

benchmark:
  warmup_steps: 2
  steps: 10
