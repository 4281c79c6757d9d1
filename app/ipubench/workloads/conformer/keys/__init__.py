"""The Conformer's config: the sections of Graphcore's Conformer application."""

from __future__ import annotations

from typing import Iterator

from ipubench.config import Config, data_keys
from ipubench.config.fields import Unused
from ipubench.workloads.conformer.keys import data, model

_ESPNET_FILES = (
    "data_root",
    "feats_file",
    "feats_length_file",
    "target_file",
    "target_length_file",
    "cached_data_path",
)
# Keys of Graphcore's files before SDK 2.6, with what took their place.
_RETIRED = {
    "ipu_options.batches_per_step": "ipu_options.device_iterations",
    "pipeline": "ipu_options.pipeline",
    "ipu_options.auto_loss_scaling": "optimizer.loss_scaling",
    "normalizer.stats_file": "normalizer.cmvn",
    "checkpoints.save_ck_epoch": "checkpoints.save_per_epoch",
    "wandb.name": "trainer.wandb_run_name",
    **{
        f"{section}.{name}": f"{section}.data_list"
        for section in ("train_dataset", "val_dataset")
        for name in _ESPNET_FILES
    },
}


class ConformerConfig(Config):
    train_dataset: data.TrainDataset = data.TrainDataset()
    trainer: model.Trainer = model.Trainer()
    train_conf: data.TrainConf = data.TrainConf()
    normalizer: data.Normalizer = data.Normalizer()
    vocab: data.Vocab = data.Vocab()
    encoder: model.Encoder = model.Encoder()
    decoder: model.Decoder = model.Decoder()
    loss_fn: model.LossFn = model.LossFn()
    loss_weight: model.LossWeight = model.LossWeight()
    val_dataset: Unused[data.Dataset] = data.Dataset()
    val_iterator: Unused[data_keys.Iterator] = data_keys.Iterator()
    checkpoints: Unused[model.Checkpoints] = model.Checkpoints()
    compute_cer: Unused[model.ComputeCer] = model.ComputeCer()

    @classmethod
    def retired_keys(cls) -> dict[str, str]:
        return {**super().retired_keys(), **_RETIRED}

    def must_be_equal(self, first: str, second: str) -> Iterator[str]:
        if self.value(first) != self.value(second):
            yield f"{self.quote(first)} but {self.quote(second)}; they must be equal"

    def vocabulary_problems(self) -> Iterator[str]:
        if self.decoder.vocab_size < 3:
            yield f"{self.quote('decoder.vocab_size')}; blank, sos/eos and one label need 3 or more"
