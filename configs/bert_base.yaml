# BERT-base with a masked-LM head, at 128 tokens: 109,514,298 parameters. It needs no network.
# The batch and the cuts are those of Graphcore's pretrain_base_128_pod4: global batch 65,536 on four IPUs.
# On a CPU or GPU, lower the batch: --train_iterator.batch_size 4 --ipu_options.gradient_accumulation 1
workload:
  huggingface: bert
  sequence_length: 128

train_iterator:
  batch_size: 32

ipu_options:
  gradient_accumulation: 2048
  available_memory_proportion: 0.25
  optimizer_state_offchip: true
  pipeline:
    - [bert.encoder.layer__0, 1]
    - [bert.encoder.layer__4, 2]
    - [bert.encoder.layer__8, 3]
    - [cls, 0]   # the head shares the embedding's weights

optimizer:
  name: adamw
  lr: 1e-4

scheduler:
  warmup_steps: 10

benchmark:
  warmup_steps: 2
  steps: 10
