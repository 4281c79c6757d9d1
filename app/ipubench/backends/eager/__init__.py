"""CPUs and CUDA GPUs, through eager PyTorch."""
