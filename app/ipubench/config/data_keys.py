"""Sections that describe the data and how it is loaded."""

from __future__ import annotations

from typing import Literal, Optional

from ipubench.config.fields import Count, Dtype, Natural, NonNegative, Positive, Section, Seed


class Normalizer(Section):
    cmvn: Optional[str] = None
    """Global mean and variance, as WeNet's JSON or Kaldi's text; null for none. Real speech only."""
    norm_means: bool = True
    """No effect."""
    norm_vars: bool = True
    """No effect."""
    eps: NonNegative = 1e-4
    """No effect."""


class Vocab(Section):
    vocab_path: Optional[str] = None
    """The dictionary, as `token id` lines. Real speech only."""
    bpe_model: Optional[str] = None
    """A SentencePiece model that splits transcripts into word pieces; null splits them into characters."""
    blank: str = "<blank>"
    """No effect."""
    pad: str = "<blank>"
    """No effect."""
    unk: str = "<unk>"
    """No effect."""
    sos: str = "<sos/eos>"
    """No effect."""
    eos: str = "<sos/eos>"
    """No effect."""


class Dataset(Section):
    data_mode: Literal["raw", "shard"] = "raw"
    """Whether the list names audio files or tar files."""
    data_list: Optional[str] = None
    """The corpus's list. Real speech only."""
    dtype: Dtype = "FLOAT16"
    """Type of the features."""
    random_seed: Seed = 1234
    """Seed of synthetic samples, shuffling and augmentation."""
    feature_max_length: Count = 1220
    """No effect: see `encoder.max_len`."""
    target_max_length: Count = 48
    """No effect: see `decoder.max_len`."""


class TrainDataset(Dataset):
    use_generated_data: bool = True
    """Synthetic samples; false reads the corpus in `data_list`."""
    varied: bool = False
    """Synthetic samples differ in content, labels and length."""
    sample_cost_ms: NonNegative = 0.0
    """Processor time that each synthetic sample takes to make, as decoding would."""
    skip_unreadable: bool = False
    """Count and skip bad lines and missing or damaged audio, rather than stop."""
    is_spec_aug: bool = False
    """No effect: see `train_conf.spec_aug`."""


class FilterConf(Section):
    max_length: Count = 1220
    """Most frames in an utterance; follows `encoder.max_len`, which also caps it."""
    min_length: Natural = 0
    """Fewest frames in an utterance."""
    token_max_length: Count = 48
    """Most tokens in a transcript; follows `decoder.max_len`, which also caps it, less one for eos."""
    token_min_length: Natural = 1
    """Fewest tokens in a transcript."""
    min_output_input_ratio: NonNegative = 0.0
    """Fewest tokens for each 10 ms of audio. WeNet's default is 0.0005."""
    max_output_input_ratio: Optional[Positive] = None
    """Most tokens for each 10 ms of audio; null for no limit. WeNet's default is 1."""


class ResampleConf(Section):
    resample_rate: Count = 16000
    """Sample rate, in Hz, that audio is brought to."""


class FbankConf(Section):
    num_mel_bins: Count = 80
    """Follows `encoder.input_size`, and with real speech must equal it."""
    frame_shift: Positive = 10.0
    """Milliseconds between frames."""
    frame_length: Positive = 25.0
    """Milliseconds in a frame."""
    dither: NonNegative = 0.1
    """Deviation of the noise added to 16-bit-scaled samples."""


class SpecAugConf(Section):
    num_t_mask: Natural = 2
    """Masks along time."""
    num_f_mask: Natural = 2
    """Masks along frequency."""
    max_t: Natural = 50
    """Most frames in a time mask."""
    max_f: Natural = 10
    """Most bins in a frequency mask."""


class ShuffleConf(Section):
    shuffle_size: Count = 1500
    """Utterances in each worker's shuffle buffer, for shards; a raw list is shuffled whole."""


class SortConf(Section):
    sort_size: Count = 500
    """Utterances that each worker sorts at a time."""


class BatchConf(Section):
    batch_type: Literal["static"] = "static"
    """No effect: shapes are static."""
    batch_size: Count = 1
    """No effect: see `train_iterator.batch_size`."""


class TrainConf(Section):
    filter_conf: FilterConf = FilterConf()
    resample_conf: ResampleConf = ResampleConf()
    speed_perturb: bool = True
    """Play each utterance at 0.9, 1.0 or 1.1 times its speed."""
    fbank_conf: FbankConf = FbankConf()
    spec_aug: bool = True
    """Apply SpecAugment."""
    spec_aug_conf: SpecAugConf = SpecAugConf()
    shuffle: bool = True
    """Shuffle the corpus anew each epoch."""
    shuffle_conf: ShuffleConf = ShuffleConf()
    sort: bool = True
    """Sort runs of utterances by length."""
    sort_conf: SortConf = SortConf()
    batch_conf: BatchConf = BatchConf()


class AsyncOptions(Section):
    buffer_size: Count = 3
    """Batches loaded ahead in async mode."""
    early_preload: bool = False
    """PopTorch's loader only: fill the buffer before the first step."""
    load_indefinitely: bool = True
    """In async mode, load the next epoch ahead."""
    miss_sleep_time_in_ms: NonNegative = 0.1
    """PopTorch's loader only: the producer's sleep when the buffer is full."""
    sharing_strategy: Literal["SharedMemory", "FileSystem", "Fork", "ForkServer"] = "ForkServer"
    """PopTorch's loader only: how its process starts and receives the dataset."""


class Iterator(Section):
    batch_size: Count = 4
    """Samples in a micro-batch."""
    num_workers: Natural = 2
    """Loader workers in each instance; 0 loads in-process."""
    async_mode: bool = True
    """Load ahead of the training step."""
    persistent_workers: bool = True
    """Keep the workers from one epoch to the next."""
    async_options: AsyncOptions = AsyncOptions()


class TrainIterator(Iterator):
    worker_mode: Literal["auto", "thread", "process"] = "auto"
    """Native loader only. `auto` is processes, unless the dataset has `thread_safe = True`."""
