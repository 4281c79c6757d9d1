"""The config sections of the Conformer model. The defaults are those of Graphcore's Conformer-medium."""

from __future__ import annotations

from typing import Literal, Optional

from typing_extensions import Annotated

from ipubench.config import training_keys
from ipubench.config.fields import (
    Count,
    DropRate,
    Follows,
    Natural,
    Section,
    Share,
    Unused,
)


class Encoder(Section):
    input_size: Count = 80
    """Features in a frame."""
    output_size: Count = 256
    """Width of the model."""
    attention_heads: Count = 4
    """Heads; must divide the width."""
    linear_units: Count = 2048
    """Width of the feed-forward layers."""
    num_blocks: Count = 12
    """Conformer blocks."""
    dropout_rate: DropRate = 0.1
    """Dropout after each branch and inside the feed-forward layers."""
    positional_dropout_rate: DropRate = 0.1
    """Dropout on the front end's output and on the position table."""
    attention_dropout_rate: DropRate = 0.0
    """Dropout on attention weights."""
    normalize_before: bool = True
    """Normalise before each branch rather than after it."""
    concat_after: bool = False
    """Add a linear layer over the attention's input and output."""
    zero_triu: Unused[bool] = False
    cnn_module_kernel: Count = 15
    """Size of the depthwise convolution; odd."""
    max_len: Count = 1220
    """Frames that every utterance is padded to."""


class Decoder(Section):
    vocab_size: Count = 4233
    """Tokens in the dictionary, including blank (id 0) and sos/eos."""
    encoder_output_size: Annotated[Count, Follows("encoder.output_size")] = 256
    """Follows `encoder.output_size`, and must equal it."""
    dropout_rate: DropRate = 0.1
    """Dropout after each branch and inside the feed-forward layers."""
    positional_dropout_rate: DropRate = 0.1
    """Dropout on the embedded tokens."""
    use_output_layer: bool = True
    """Must be true: the attention loss needs the output layer."""
    normalize_before: bool = True
    """Normalise before each branch rather than after it."""
    attention_heads: Count = 4
    """Heads; must divide the width."""
    linear_units: Count = 2048
    """Width of the feed-forward layers."""
    num_blocks: Count = 6
    """Transformer blocks."""
    self_attention_dropout_rate: DropRate = 0.0
    """Dropout on self-attention weights."""
    src_attention_dropout_rate: DropRate = 0.0
    """Dropout on cross-attention weights."""
    concat_after: bool = False
    """Add a linear layer over each attention's input and output."""
    max_len: Count = 48
    """Tokens that every target is padded to, counting eos."""


class LossFn(Section):
    vocab_size: Annotated[Count, Follows("decoder.vocab_size")] = 4233
    """Follows `decoder.vocab_size`, and must equal it."""
    smoothing: DropRate = 0.1
    """Label smoothing of the attention loss."""
    normalize_length: bool = False
    """Divide the attention loss by the micro-batch's tokens rather than its samples."""


class LossWeight(Section):
    ctc_weight: Share = 0.3
    """Share of CTC in the loss; the rest is the attention loss."""


class Logger(Section):
    name: Unused[Optional[str]] = None
    log_file: Unused[Optional[str]] = None
    level: Unused[Optional[str]] = None


class Trainer(training_keys.Trainer):
    init_type: Literal["pytorch", "xavier_uniform", "xavier_normal", "kaiming_uniform", "kaiming_normal"] = (
        "pytorch"
    )
    """How the weights start."""
    wandb_project_name: Unused[Optional[str]] = None
    wandb_run_name: Unused[Optional[str]] = None
    wandb_name: Unused[Optional[str]] = None
    logger: Logger = Logger()


class Checkpoints(Section):
    pretrained_checkpoint: Unused[Optional[str]] = None
    """A benchmark loads and saves no weights."""
    save_checkpoint_path: Unused[Optional[str]] = None
    save_per_epoch: Unused[Natural] = 1


class ComputeCer(Section):
    average_num: Unused[Optional[Natural]] = None
    """A benchmark scores no transcripts."""
    decode_mode: Unused[Optional[str]] = None
    beam_size: Unused[Natural] = 10
    label_text: Unused[Optional[str]] = None
