# ViT-B/16 for 1,000 classes, at 224 x 224: 86,567,656 parameters. It needs no network.
# The batch and the cuts are those of one replica of Graphcore's b16_imagenet1k, on four IPUs.
# On a CPU, lower the batch: --train_iterator.batch_size 2 --ipu_options.gradient_accumulation 1
# --ipu_options.device_iterations 1
workload:
  huggingface: vit
  image_size: 224
  params:
    num_labels: 1000

train_iterator:
  batch_size: 17

ipu_options:
  gradient_accumulation: 30
  device_iterations: 8
  available_memory_proportion: 0.3
  pipeline:   # transformers 4 and 5 name the layers differently
    - [vit.encoder.layer__3|vit.layers__3, 1]
    - [vit.encoder.layer__6|vit.layers__6, 2]
    - [vit.encoder.layer__9|vit.layers__9, 3]

optimizer:
  name: sgd
  lr: 0.08
  momentum: 0.9
  weight_decay: 1e-5
  loss_scaling: 0.25

scheduler:
  warmup_steps: 100

benchmark:
  warmup_steps: 2
  steps: 10
