"""Small models whose fate under PopTorch 3.4 is known, because its own tests compile them or expect them to fail.

Each name begins with the file in PopTorch's tests/ that states the fact. A case is a function and its inputs.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Case(nn.Module):
    def __init__(self, function, *inputs):
        super().__init__()
        self.function, self.inputs = function, inputs

    def forward(self, *inputs):
        return self.function(*inputs)


def floats(*shape):
    return torch.rand(shape)


def classes(count, *shape):
    return torch.randint(count, shape)


def assign(x, where):
    y = x.clone()
    y[where] = 0.0
    return y


def add_to_rows(x):
    y = x + 1
    y[1:3] += 2
    return y


def fill_every_other_row(x):
    y = x + 1
    y[0:4:2] = 3.0
    return y


def ctc(scores, labels, frames, lengths):
    return F.ctc_loss(scores.log_softmax(-1), labels, frames, lengths, reduction="sum")


IMAGE, ROWS, SEQUENCE = floats(2, 4, 8, 8), floats(4, 6), floats(5, 2, 8)
CTC_INPUTS = SEQUENCE, classes(7, 2, 2) + 1, torch.tensor([5, 4]), torch.tensor([2, 1])

COMPILE = {
    "activations: a chain of them": Case(
        nn.Sequential(nn.SELU(), nn.Hardswish(), nn.Softplus(), nn.Softsign()), ROWS
    ),
    "activations: prelu": Case(nn.PReLU(), ROWS),
    "activations: glu": Case(F.glu, ROWS),
    "blas: baddbmm": Case(torch.baddbmm, floats(2, 3, 3), floats(2, 3, 4), floats(2, 4, 3)),
    "convs: conv2d": Case(nn.Conv2d(4, 4, 3, stride=2), IMAGE),
    "convs: transposed": Case(nn.ConvTranspose2d(4, 4, 3), IMAGE),
    "convs: cumsum": Case(lambda x: x.cumsum(1), ROWS),
    "distance_ops: cdist": Case(torch.cdist, ROWS, ROWS),
    "distance_ops: cosine similarity": Case(nn.CosineSimilarity(), ROWS, ROWS),
    "functional: one_hot with classes": Case(lambda x: F.one_hot(x, 10), classes(10, 4)),
    "gru: without a bias": Case(nn.GRU(8, 4, bias=False), SEQUENCE),
    "index_ops: integer indices": Case(lambda x, at: x[:, at], ROWS, classes(6, 3)),
    "index_ops: indices from max": Case(lambda x: x[:, x.max(1)[1]], floats(1, 10, 2)),
    "index_ops: assigning through a mask": Case(assign, ROWS, ROWS > 0.5),
    "index_ops: index_fill": Case(lambda x, at: x.clone().index_fill_(1, at, -1), ROWS, classes(6, 2)),
    "inplace: adding to a slice": Case(add_to_rows, ROWS),
    "losses: cross entropy": Case(nn.CrossEntropyLoss(ignore_index=1), ROWS, classes(6, 4)),
    "losses: kl_div": Case(nn.KLDivLoss(reduction="sum"), ROWS, ROWS),
    "losses: ctc": Case(ctc, *CTC_INPUTS),
    "losses: triplet margin": Case(nn.TripletMarginLoss(), ROWS, ROWS, ROWS),
    "losses: bce with logits": Case(nn.BCEWithLogitsLoss(), ROWS, ROWS),
    "lstm: one layer": Case(nn.LSTM(8, 4, batch_first=True), SEQUENCE),
    "math_ops: topk and sort": Case(lambda x: (x.topk(2), x.sort(), x.argsort()), ROWS),
    "math_ops: bincount with minlength": Case(lambda x: x.bincount(minlength=8), classes(8, 7)),
    "math_ops: variance": Case(lambda x: (x.var(), torch.std_mean(x, 1)), ROWS),
    "math_ops: a constant array": Case(lambda x: x - torch.tensor([1.0, 2, 3, 4, 5, 6]), ROWS),
    "misc_nn_layers: nearest upsampling": Case(nn.Upsample(scale_factor=2), IMAGE),
    "misc_nn_layers: bilinear upsampling": Case(nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE),
    "misc_nn_layers: bicubic upsampling": Case(nn.Upsample(scale_factor=2, mode="bicubic"), IMAGE),
    "misc_nn_layers: bilinear layer": Case(nn.Bilinear(6, 6, 2), ROWS, ROWS),
    "misc_nn_layers: dropout2d": Case(nn.Dropout2d(), IMAGE),
    "misc_nn_layers: embedding with padding_idx": Case(nn.Embedding(9, 4, padding_idx=0), classes(9, 2, 3)),
    "misc_nn_layers: embedding bag": Case(nn.EmbeddingBag(9, 4), classes(9, 2, 3)),
    "misc_nn_layers: pixel shuffle": Case(nn.PixelShuffle(2), IMAGE),
    "misc_nn_layers: unfold": Case(nn.Unfold(2), IMAGE),
    "misc_nn_layers: weight norm": Case(nn.utils.weight_norm(nn.Linear(6, 2)), ROWS),
    "norms: batch norm": Case(nn.BatchNorm2d(4), IMAGE),
    "norms: layer norm without weights": Case(nn.LayerNorm(6, elementwise_affine=False), ROWS),
    "norms: group norm": Case(nn.GroupNorm(2, 4), IMAGE),
    "norms: instance norm": Case(nn.InstanceNorm2d(4, affine=True), IMAGE),
    "other_ops: einsum": Case(lambda x: torch.einsum("ij,kj->ik", x, x), ROWS),
    "other_ops: scatter_add": Case(
        lambda x, at: torch.zeros_like(x).scatter_add(1, at, x), ROWS, classes(6, 4, 6)
    ),
    "other_ops: bucketize": Case(torch.bucketize, ROWS, torch.tensor([0.2, 0.7])),
    "pooling_and_padding: max pooling": Case(nn.MaxPool2d(3, 2, 1), IMAGE),
    "pooling_and_padding: adaptive average": Case(nn.AdaptiveAvgPool2d((2, 4)), IMAGE),
    "pooling_and_padding: reflection": Case(nn.ReflectionPad2d(1), IMAGE),
    "random_sampling: a distribution": Case(lambda x: torch.distributions.Normal(x, x + 1).sample(), ROWS),
    "reduce_ops: count_nonzero": Case(lambda x: torch.count_nonzero(x, 1), ROWS),
    "rnn: one layer": Case(nn.RNN(8, 4), SEQUENCE),
    "tensor_ops: triu of a constant": Case(lambda x: x + torch.triu(torch.ones(4, 6)), ROWS),
    "tensor_ops: roll and flip": Case(lambda x: x.roll(1, 0).flip(1), ROWS),
    "tensor_ops: take_along_dim": Case(lambda x, at: x.take_along_dim(at, 1), ROWS, classes(6, 4, 2)),
    "torch_nn: transformer decoder layer": Case(nn.TransformerDecoderLayer(8, 2, 8), SEQUENCE, SEQUENCE),
}

# Each with words that the report must have.
FAIL = {
    "functional: one_hot without classes": (Case(F.one_hot, classes(10, 4)), "one_hot"),
    "index_ops: reading through a mask": (Case(lambda x, mask: x[mask], ROWS, ROWS > 0.5), "mask"),
    "math_ops: bincount without minlength": (Case(torch.bincount, classes(8, 7)), "bincount"),
    "misc: an empty input": (Case(lambda x: x + 1, floats(0, 2)), "no elements"),
    "misc: a tensor on the host": (
        Case(lambda x: x.index_select(0, torch.LongTensor([1, 0])), ROWS),
        "on the host",
    ),
    "misc_nn_layers: linear upsampling": (
        Case(nn.Upsample(scale_factor=2, mode="linear"), SEQUENCE),
        "linear1d",
    ),
    "misc_nn_layers: trilinear upsampling": (
        Case(nn.Upsample(scale_factor=2, mode="trilinear"), IMAGE[None]),
        "trilinear",
    ),
    "torch_nn: fractional max pooling": (
        Case(nn.FractionalMaxPool2d(2, output_ratio=0.5), IMAGE),
        "fractional",
    ),
    "torch_nn: class weights": (
        Case(nn.NLLLoss(floats(6), reduction="none"), ROWS, classes(6, 4)),
        "class weights",
    ),
}

# PopTorch's tests skip these, or accept both outcomes.
UNDECIDED = {
    "inplace: a slice with a step": (Case(fill_every_other_row, ROWS), "step"),
    "torch_nn: dilated transposed convolution": (
        Case(nn.ConvTranspose2d(4, 4, 3, dilation=2), IMAGE),
        "dilated",
    ),
}


class Stack(nn.Module):
    """Linear layers of the widths in `workload.params.widths`, for tests of the whole command."""

    def __init__(self, config):
        super().__init__()
        self.params = params = config["workload"]["params"]
        widths = [8, *params.get("widths", [8, 8])]
        self.layers = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in zip(widths, widths[1:]))
        self.unused = nn.Linear(*params.get("unused", (1, 1)))

    def forward(self, x):
        for at, layer in enumerate(self.layers):
            x = layer(x).detach() if at < self.params.get("detached", 0) else layer(x)
        fault = self.params.get("fault")
        if fault == "shapes":
            x = x @ x
        return (x.tril() if fault == "certain" else x.diagonal() if fault == "unconfirmed" else x).sum()


def rows(config):
    return torch.utils.data.TensorDataset(torch.ones(4096, 8))


class Ragged(list):
    def collate_fn(self, samples):
        return nn.utils.rnn.pad_sequence(samples, batch_first=True)


def ragged(config):
    return Ragged(torch.ones(1 + at // 8, 8) for at in range(64))
