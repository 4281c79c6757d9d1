"""Which model class a config names, and so which kind of input and loss it has."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ipubench.errors import InputError
from ipubench.workloads.huggingface.keys import HuggingFaceKeys
from ipubench.workloads.huggingface.model_config import KEY, import_transformers, read_model_config

_DEFAULT_TOKENS, _DEFAULT_IMAGE_SIZE = 128, 224


class Head(Enum):
    """Each value is the auto class's name after "AutoModelFor". A bare model type gets the first that it has."""

    WHISPER = "SpeechSeq2Seq"
    SEQ_TO_SEQ_LM = "Seq2SeqLM"
    MASKED_LM = "MaskedLM"
    CAUSAL_LM = "CausalLM"
    IMAGE_CLASSIFICATION = "ImageClassification"
    TEXT_CLASSIFICATION = "SequenceClassification"


_CLASS_NAME_TABLES = {
    Head.WHISPER: "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES",
    Head.SEQ_TO_SEQ_LM: "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    Head.MASKED_LM: "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    Head.CAUSAL_LM: "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    Head.IMAGE_CLASSIFICATION: "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    Head.TEXT_CLASSIFICATION: "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
}
_MAIN_INPUTS = {Head.WHISPER: "input_features", Head.IMAGE_CLASSIFICATION: "pixel_values"}
_SUPPORTED = (
    "masked, causal and sequence-to-sequence language models, text and image classification, and Whisper"
)


@dataclass(frozen=True)
class Architecture:
    config: Any
    """The transformers config."""
    head: Head
    class_name: str
    sequence_length: int
    image_size: tuple[int, int]

    @property
    def text_config(self) -> Any:
        return _text_config(self.config)


def resolve(keys: HuggingFaceKeys) -> Architecture:
    config = read_model_config(keys)
    head, class_name = _choose_head(config, keys)
    config.architectures = [class_name]
    size = getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIZE
    height, width = (size, size) if isinstance(size, int) else size
    if head is Head.TEXT_CLASSIFICATION and getattr(config, "pad_token_id", None) is None:
        # A causal model finds each sample's last token by the padding, and refuses a batch without an id for it.
        config.pad_token_id = 0
    return Architecture(config, head, class_name, _sequence_length(config, head, keys), (height, width))


def _choose_head(config: Any, keys: HuggingFaceKeys) -> tuple[Head, str]:
    classes = _classes(config, keys.trust_remote_code)
    wanted = next(iter(config.architectures or classes), None)
    if wanted in classes:
        return classes[wanted], wanted
    if not classes:
        raise InputError(
            f"{KEY}: {keys.huggingface} is a {wanted or config.model_type} model, but ipubench has inputs only for "
            f"{_SUPPORTED}; measure it as your own model, with workload.model and workload.dataset"
        )
    raise InputError(
        f"{KEY}: {keys.huggingface} names the architecture {wanted}, but ipubench has inputs only for "
        f"{_SUPPORTED}; set workload.params.architectures to {' or '.join(classes)}"
    )


def _classes(config: Any, trust_remote_code: bool) -> dict[str, Head]:
    """The model classes with a supported head that this config can build, the usual one first."""
    tables = import_transformers().models.auto.modeling_auto
    remote = (getattr(config, "auto_map", None) or {}) if trust_remote_code else {}
    classes: dict[str, Head] = {}
    for head in Head:
        own = getattr(tables, _CLASS_NAME_TABLES[head]).get(config.model_type)
        name = remote.get(f"AutoModelFor{head.value}") or own
        if name and (head is not Head.WHISPER or config.model_type == "whisper"):
            # Where a type has several classes for one head, the auto class picks by `architectures`.
            for class_name in [name] if isinstance(name, str) else name:
                if "." in class_name or _takes_our_inputs(class_name, head):
                    classes.setdefault(class_name.rpartition(".")[2], head)
    return classes


def _takes_our_inputs(class_name: str, head: Head) -> bool:
    """transformers lists a few audio and multimodal models under the heads for text."""
    main_input = _MAIN_INPUTS.get(head, "input_ids")
    return main_input in inspect.signature(getattr(import_transformers(), class_name).forward).parameters


def _sequence_length(config: Any, head: Head, keys: HuggingFaceKeys) -> int:
    field = "max_target_positions" if head is Head.WHISPER else "max_position_embeddings"
    limit = getattr(_text_config(config), field, None)
    if not isinstance(limit, int) or limit < 1 or head is Head.IMAGE_CLASSIFICATION:
        return keys.sequence_length or _DEFAULT_TOKENS
    if keys.sequence_length and keys.sequence_length > limit:
        raise InputError(
            f"workload.sequence_length is {keys.sequence_length}, but the model has only {limit} positions; "
            f"lower it, or raise workload.params.{field}"
        )
    return keys.sequence_length or min(_DEFAULT_TOKENS, limit)


def _text_config(config: Any) -> Any:
    return getattr(config, "text_config", None) or config
