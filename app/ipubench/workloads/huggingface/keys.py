"""The config keys of the Hugging Face workload."""

from __future__ import annotations

from typing import Optional, Tuple

from pydantic import BeforeValidator
from typing_extensions import Annotated

from ipubench.config import Config, run_keys, training_keys
from ipubench.config.fields import Count, DataFile, Section, listed
from ipubench.workloads.synthetic import SyntheticKeys


class Lora(Section):
    r: Optional[Count] = None
    """The rank of the LoRA adapters that peft adds to a Hugging Face model. Null trains every weight."""
    target_modules: Annotated[Tuple[str, ...], BeforeValidator(listed)] = ()
    """The modules to adapt, such as `[q_proj, v_proj]`, or `all-linear`. Empty is peft's default for the model."""


class HuggingFaceKeys(run_keys.WorkloadKeys):
    huggingface: DataFile = None
    """A model's name on the Hub, a folder or a `config.json`; or a model type such as `bert`."""
    sequence_length: Optional[Count] = None
    """Tokens in a Hugging Face model's sample. Null is 128, or the model's limit if that is lower."""
    image_size: Optional[Count] = None
    """Height and width of a Hugging Face model's images. Null is the size in its config, or else 224."""
    trust_remote_code: bool = False
    """Let transformers run the Python code in the model's repository."""
    new_tokens: Count = 32
    """Tokens to generate for each prompt, with `benchmark.task: generate`."""
    lora: Lora = Lora()


class HuggingFaceTrainer(training_keys.Trainer):
    activation_checkpointing: bool = False
    """Recompute a Hugging Face model's layers in the backward pass, in place of storing their activations."""


class HuggingFaceConfig(Config):
    workload: HuggingFaceKeys = HuggingFaceKeys()
    trainer: HuggingFaceTrainer = HuggingFaceTrainer()
    train_dataset: SyntheticKeys = SyntheticKeys()
