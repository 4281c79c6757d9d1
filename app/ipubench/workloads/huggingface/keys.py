"""The config keys of the Hugging Face workload."""

from __future__ import annotations

from typing import Optional

from ipubench.config import Config, run_keys
from ipubench.config.fields import Count, DataFile
from ipubench.workloads.synthetic import SyntheticKeys


class HuggingFaceKeys(run_keys.WorkloadKeys):
    huggingface: DataFile = None
    """A model's name on the Hub, a folder or a `config.json`; or a model type such as `bert`."""
    sequence_length: Optional[Count] = None
    """Tokens in a Hugging Face model's sample. Null is 128, or the model's limit if that is lower."""
    image_size: Optional[Count] = None
    """Height and width of a Hugging Face model's images. Null is the size in its config, or else 224."""
    trust_remote_code: bool = False
    """Let transformers run the Python code in the model's repository."""


class HuggingFaceConfig(Config):
    workload: HuggingFaceKeys = HuggingFaceKeys()
    train_dataset: SyntheticKeys = SyntheticKeys()
