"""Reading a model's transformers config, and applying `workload.params` to it."""

from __future__ import annotations

import difflib
import inspect
import json
import os
import re
from typing import Any, Mapping

from ipubench.config import flatten, nest
from ipubench.config.dotted import PARAMS, overlaid
from ipubench.errors import InputError
from ipubench.workloads.huggingface.keys import HuggingFaceKeys

KEY = "workload.huggingface"
# A config.json takes kilobytes, and the largest label maps a few megabytes. Anything more is a checkpoint.
_MAX_BYTES = 32 * 2**20
# Fields that transformers reads from any config, but that not every config has as an attribute.
_OPTIONAL_FIELDS = ("architectures", "num_labels", "use_cache", "pad_token_id", "decoder_start_token_id")
_ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function")
_LAYER_COUNT = re.compile(r"(n|num|num_hidden|num_decoder|num_encoder|encoder|decoder)_layers?")
# The deepest published models have a few hundred. Even without weights, a layer takes milliseconds to build.
_MOST_LAYERS = 1000


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            f"{KEY} needs the transformers library ({error}); run `pip install transformers`"
        ) from None
    return transformers


def read_model_config(keys: HuggingFaceKeys) -> Any:
    transformers, name = import_transformers(), str(keys.huggingface)
    fields = _stored_fields(transformers, name)
    config_class = _config_class(transformers, name, fields, keys.trust_remote_code)
    # Some fields are derived from others, so the changes must go through the constructor.
    changes = {config_class.attribute_map.get(key, key): value for key, value in keys.params.items()}
    fields = {config_class.attribute_map.get(key, key): value for key, value in fields.items()}
    if "num_labels" in changes:
        fields = {key: value for key, value in fields.items() if key not in ("id2label", "label2id")}
    if keys.image_size:
        changes["image_size"] = keys.image_size
    if isinstance(changes.get("architectures"), str):
        changes["architectures"] = [changes["architectures"]]
    merged = nest(overlaid(flatten(fields, PARAMS), flatten(changes, PARAMS)))["workload"]["params"]
    _check_values(
        transformers, merged, {config_class.attribute_map.get(key, key): key for key in keys.params}
    )
    try:
        # One forward pass has no use for a key-value cache.
        config = config_class.from_dict(
            {**merged, "use_cache": changes.get("use_cache", False), "return_dict": True}
        )
    except Exception as error:
        raise InputError(f"{KEY}: the config of {name}, with {PARAMS}, is not valid: {error}") from error
    # transformers looks for the model's remote code at this path.
    config.name_or_path = os.path.dirname(os.path.abspath(name)) if os.path.isfile(name) else name
    return config


def _check_values(transformers: Any, fields: Mapping[str, Any], as_given: Mapping[str, str]) -> None:
    """Refuse what transformers would accept and build wrongly, build for minutes, or fail on without a reason."""
    from transformers.activations import ACT2FN

    for name, value in flatten(fields).items():
        key, field = f"{PARAMS}.{as_given.get(name, name)}", name.rpartition(".")[2]
        if _LAYER_COUNT.fullmatch(field) and isinstance(value, int) and not 0 <= value <= _MOST_LAYERS:
            raise InputError(f"{key} is {value:,}, but ipubench builds from 0 to {_MOST_LAYERS:,} layers")
        # A stored config may name an activation that only its own model knows.
        is_given = name.partition(".")[0] in as_given
        if is_given and field in _ACTIVATIONS and isinstance(value, str) and value not in ACT2FN:
            raise InputError(
                f"{key} is {value}, but transformers {transformers.__version__} has only the activations "
                f"{', '.join(ACT2FN)}"
            )


def check_params(keys: HuggingFaceKeys, model_config: Any) -> None:
    """transformers accepts a misspelt field silently, and would build another model than the user meant."""
    config_class: Any = type(model_config)
    known = {
        *_stored_fields(import_transformers(), str(keys.huggingface)),
        *(name for base in config_class.__mro__[:-1] for name in inspect.signature(base.__init__).parameters),
        *config_class().to_dict(),
        *config_class.attribute_map,
        *_OPTIONAL_FIELDS,
    }
    for name in keys.params.keys() - known:
        own_keys = {key: f"workload.{key}" for key in ("sequence_length", "image_size")}
        choices = {**{field: f"{PARAMS}.{field}" for field in known}, **own_keys}
        guesses = difflib.get_close_matches(name, choices, 1)
        hint = f"; did you mean {choices[guesses[0]]}?" if guesses else ""
        raise InputError(f"{PARAMS}.{name} is not a field of {config_class.__name__}{hint}")


def _stored_fields(transformers: Any, name: str) -> Mapping[str, Any]:
    path = os.path.join(name, "config.json") if os.path.isdir(name) else name
    if not os.path.isfile(path):
        # A model type comes before a folder without a config, such as a package of the user's called `bert`.
        if name in transformers.CONFIG_MAPPING:
            return {"model_type": name}
        looks_like_path = name.endswith(".json") or name.startswith((".", "/")) or name.count("/") > 1
        if looks_like_path or os.path.exists(name):
            raise InputError(f"{KEY} is {name}, but there is no file {path}")
        path = _download(transformers, name)
    return _read_json(path)


def _download(transformers: Any, name: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return str(hf_hub_download(name, "config.json"))
    except Exception as error:
        types = difflib.get_close_matches(name, list(transformers.CONFIG_MAPPING.keys()), 1)
        responses = (getattr(exception, "response", None) for exception in (error, error.__cause__))
        status = next((response.status_code for response in responses if response is not None), None)
        if status and (status == 429 or status >= 500):
            raise InputError(
                f"{KEY} is {name}, but the Hugging Face Hub answered HTTP {status}, so it is busy or down; "
                "try again in a few minutes, or name a local folder or config.json"
            ) from error
        cause = (
            f"the Hugging Face Hub answered HTTP {status}, so the name is wrong or the model is private or gated"
            if status
            else f"the Hugging Face Hub could not be reached, or the name is not valid ({type(error).__name__})"
        )
        raise InputError(
            f"{KEY} is {name}, but its config.json could not be downloaded: {cause}. Without a network, name a "
            f"local folder or config.json, or a model type such as {types[0] if types else 'bert'}"
        ) from error


def _read_json(path: str) -> Mapping[str, Any]:
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > _MAX_BYTES:
                raise InputError(f"{KEY}: {path} is over {_MAX_BYTES >> 20} MiB, the limit for a config.json")
            fields = json.load(file)
    except InputError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{KEY}: cannot read {path} as JSON: {error}") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise InputError(f"{KEY}: {path} has no model_type, so it is not the config of a transformers model")
    # Private fields, the attention implementation and a quantization can name kernels to download and run. The
    # checkpoint's type does not apply to new weights.
    left_out = (
        "attn_implementation",
        "experts_implementation",
        "quantization_config",
        "dtype",
        "torch_dtype",
    )
    return {key: value for key, value in fields.items() if not (key.startswith("_") or key in left_out)}


def _config_class(transformers: Any, name: str, fields: Mapping[str, Any], trust_remote_code: bool) -> Any:
    model_type, has_code = fields["model_type"], "AutoConfig" in (fields.get("auto_map") or ())
    if has_code and trust_remote_code:
        return type(transformers.AutoConfig.from_pretrained(name, trust_remote_code=True))
    if model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    fix = (
        "it needs the code in its repository, which runs only with --workload.trust_remote_code true"
        if has_code
        else "a later release of transformers may"
    )
    raise InputError(
        f"{KEY}: {name} has the model type {model_type}, which transformers {transformers.__version__} "
        f"does not have; {fix}"
    )
