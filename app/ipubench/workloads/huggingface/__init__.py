"""Any architecture of the transformers library, with random weights and synthetic inputs."""
