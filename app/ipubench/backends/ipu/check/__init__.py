"""What would stop a model on IPUs, found without the Poplar SDK by tracing one micro-batch."""
