"""Sections that describe the Conformer and how it learns. The defaults are Graphcore's Conformer-medium."""

from __future__ import annotations

from typing import Literal, Optional

from ipubench.config.fields import Count, DropRate, Dtype, Natural, Positive, Section, Seed, Share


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
    zero_triu: bool = False
    """No effect."""
    cnn_module_kernel: Count = 15
    """Size of the depthwise convolution; odd."""
    max_len: Count = 1220
    """Frames that every utterance is padded to."""


class Decoder(Section):
    vocab_size: Count = 4233
    """Tokens, with blank first and sos/eos last."""
    encoder_output_size: Count = 256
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
    vocab_size: Count = 4233
    """Follows `decoder.vocab_size`, and must equal it."""
    smoothing: DropRate = 0.1
    """Label smoothing of the attention loss."""
    normalize_length: bool = False
    """Divide the attention loss by the micro-batch's tokens rather than its samples."""


class LossWeight(Section):
    ctc_weight: Share = 0.3
    """Share of CTC in the loss; the rest is the attention loss."""


class Optimizer(Section):
    lr: Positive = 0.002
    """Adam's peak learning rate."""
    loss_scaling: Positive = 1024.0
    """Factor on the loss that keeps small gradients representable. An update that overflows is skipped."""
    max_grad_norm: Optional[Positive] = 5.0
    """Limit on the gradient's norm; null for none."""


class Scheduler(Section):
    warmup_steps: Count = 25000
    """Steps over which the learning rate rises; after them it falls with the square root of the step."""


class Logger(Section):
    name: Optional[str] = None
    """No effect."""
    log_file: Optional[str] = None
    """No effect."""
    level: Optional[str] = None
    """No effect."""


class Trainer(Section):
    dtype: Dtype = "FLOAT16"
    """Type to compute in; follows `train_dataset.dtype`. A CPU always computes in FLOAT32."""
    num_epochs: Count = 1
    """Length of the run, warm-up included, when `benchmark.steps` is null."""
    log_every_n_step: Count = 1
    """Steps between progress lines, where the output is not a terminal."""
    random_seed: Seed = 1234
    """Seed of the weights and of dropout; follows `train_dataset.random_seed`."""
    init_type: Literal["pytorch", "xavier_uniform", "xavier_normal", "kaiming_uniform", "kaiming_normal"] = (
        "pytorch"
    )
    """How the weights start."""
    wandb_project_name: Optional[str] = None
    """No effect."""
    wandb_run_name: Optional[str] = None
    """No effect."""
    wandb_name: Optional[str] = None
    """No effect."""
    logger: Logger = Logger()


class Checkpoints(Section):
    pretrained_checkpoint: Optional[str] = None
    """No effect: a benchmark loads and saves no weights."""
    save_checkpoint_path: Optional[str] = None
    """No effect."""
    save_per_epoch: Natural = 1
    """No effect."""


class ComputeCer(Section):
    average_num: Optional[Natural] = None
    """No effect: a benchmark scores no transcripts."""
    decode_mode: Optional[str] = None
    """No effect."""
    beam_size: Natural = 10
    """No effect."""
    label_text: Optional[str] = None
    """No effect."""
