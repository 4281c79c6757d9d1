"""What runs a training step: the protocol, and its CPU, CUDA and IPU forms."""
