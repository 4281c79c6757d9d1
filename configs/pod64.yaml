# Sixteen replicas over 64 IPUs, at global batch 4 x 252 x 16 = 16,128. Launch lines: docs/instances.md.
extends: pod16.yaml

ipu_options:
  num_replicas: 16
  gradient_accumulation: 252
