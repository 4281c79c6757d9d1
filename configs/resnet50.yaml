# ResNet-50 for 1,000 classes, at 224 x 224: 25,557,032 parameters. It needs no network.
# The batch is that of one replica of Graphcore's resnet50, which takes one IPU and has no cuts.
# On a CPU, lower the batch: --train_iterator.batch_size 4 --ipu_options.gradient_accumulation 1
workload:
  huggingface: resnet
  image_size: 224
  params:
    num_labels: 1000

train_iterator:
  batch_size: 18

ipu_options:
  gradient_accumulation: 57
  available_memory_proportion: 0.16

optimizer:
  name: sgd
  lr: 0.125
  momentum: 0.9
  weight_decay: 1e-4
  loss_scaling: 128

scheduler:
  warmup_steps: 100

benchmark:
  warmup_steps: 2
  steps: 10
