# Four replicas over 16 IPUs, at global batch 4 x 1008 x 4 = 16,128. Launch lines: docs/instances.md.
extends: conformer_medium.yaml

ipu_options:
  num_replicas: 4
  gradient_accumulation: 1008

# Each worker holds whole steps, and a step of the whole Pod is 3 GB.
train_iterator:
  num_workers: 2

benchmark:
  backend: ipu
  steps: 30
