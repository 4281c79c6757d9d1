"""Which of the keys that a user gave make no difference to a run."""

from __future__ import annotations

from typing import Iterable, Iterator

from ipubench.config.schema import KEYS, Config

_STEP_SIZE = tuple(
    f"ipu_options.{key}" for key in ("num_replicas", "gradient_accumulation", "device_iterations")
)
_SHAPES = ("encoder.max_len", "encoder.input_size", "decoder.max_len", "decoder.vocab_size")


def without_effect(config: Config, backend: str | None, loader: str) -> list[str]:
    """The given keys that this run ignores; `backend` is None when there is no model.

    A section in which every given key is ignored appears as `section.*`.
    """
    given = list(config.given())
    ignored = set(_ignored(config, backend, loader))
    brief = []
    for key in given:
        if key in ignored:
            sections = (key[: at + 1] for at, letter in enumerate(key) if letter == ".")
            members = ((section, _under(given, section)) for section in sections)
            whole = (f"{section}*" for section, keys in members if len(keys) > 1 and ignored.issuperset(keys))
            brief.append(next(whole, key))
    return list(dict.fromkeys(brief))


def _under(keys: Iterable[str], *prefixes: str) -> list[str]:
    return [key for key in keys if key.startswith(prefixes)]


def _ignored(config: Config, backend: str | None, loader: str) -> Iterator[str]:
    yield from (key for key, field in KEYS.items() if (field.description or "").startswith("No effect"))
    yield from _under(KEYS, "val_dataset.", "val_iterator.")
    if config.benchmark.steps is not None:
        yield "trainer.num_epochs"
    yield from _of_device(config, backend)
    yield from _of_loader(config, loader)
    # The user's code is handed the whole config, and may read any key of the data or the model.
    if not config.workload.dataset:
        yield from _of_data(config)
    if not (config.workload.dataset or config.workload.model) and backend is None:
        model = _under(KEYS, "encoder.", "decoder.", "loss_fn.", "loss_weight.", "trainer.init_type")
        yield from set(model) - set(_SHAPES)


def _of_device(config: Config, backend: str | None) -> Iterator[str]:
    options = config.ipu_options
    if backend != "ipu":
        yield from set(_under(KEYS, "ipu_options.")) - set(_STEP_SIZE)
    if backend != "cuda":
        yield from _under(KEYS, "benchmark.cuda.")
    if backend in ("ipu", None):
        yield from ("benchmark.path", "benchmark.micro_batches_per_pass")
    if backend is None:
        yield from _under(
            KEYS, "optimizer.", "scheduler.", "trainer.dtype", "benchmark.backend", "normalizer."
        )
    if not options.enable_profiling:
        yield "ipu_options.profile_path"
    if options.replicated_tensor_sharding and options.num_replicas == 1:
        yield "ipu_options.replicated_tensor_sharding"
    if options.use_ipu_model:
        yield "ipu_options.executable_cache_dir"


def _of_loader(config: Config, loader: str) -> Iterator[str]:
    iterator = config.train_iterator
    ahead = "train_iterator.async_options."
    if loader != "poptorch":
        yield from (ahead + key for key in ("early_preload", "miss_sleep_time_in_ms", "sharing_strategy"))
    if loader != "native":
        yield "benchmark.cuda.overlap_copies"
    if loader != "native" or not iterator.num_workers:
        yield "train_iterator.worker_mode"
    if not iterator.num_workers:
        yield "train_iterator.persistent_workers"
    if not iterator.async_mode or (loader == "torch" and not iterator.num_workers):
        yield from _under(KEYS, ahead)


def _of_data(config: Config) -> Iterator[str]:
    conf = config.train_conf
    if config.train_dataset.use_generated_data:
        yield from _under(KEYS, "train_conf.", "normalizer.", "vocab.")
        yield from (f"train_dataset.{key}" for key in ("data_mode", "data_list", "skip_unreadable"))
        return
    yield from ("train_dataset.varied", "train_dataset.sample_cost_ms")
    for stage, is_on in (("spec_aug", conf.spec_aug), ("shuffle", conf.shuffle), ("sort", conf.sort)):
        if not is_on:
            yield from _under(KEYS, f"train_conf.{stage}_conf.")
