"""What PopTorch 3.4 does with each ATen operator, read from its source and from torch 2.0's dispatch tables.

An operator takes one of three ways. PopTorch has a handler for it; or torch breaks it into other operators
first; or it reaches PopTorch's graph without a handler, and compilation fails. In-place forms have the name of
the plain form here.
"""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Every `registerHandler` call in poptorch/source/popart_canonicalization, but for handlers that only raise.
HANDLED = _names("""
    Int __and__ __or__ __xor__ _cdist_forward _convolution _embedding_bag _log_softmax _prelu_kernel
    _reshape_alias _softmax _unsafe_view _weight_norm abs acos acosh adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d add addcdiv addcmul addmm addmv all amax amin any arange argmax argmin argsort asin
    asinh atan atan2 atanh avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm bernoulli bilinear
    binary_cross_entropy binary_cross_entropy_with_logits bincount bitwise_and bitwise_not bitwise_or
    bitwise_xor bmm broadcast_to bucketize cartesian_prod cat cdist ceil celu chunk clamp clamp_max clamp_min
    clone col2im constant_pad_nd contiguous conv2d convolution convolution_overrideable copy cos cosh
    cosine_embedding_loss cosine_similarity count_nonzero cross cross_entropy_loss ctc_loss cumprod cumsum
    detach div dot dropout einsum elu embedding embedding_bag eq erf erfc exp expand expand_as expm1
    exponential feature_dropout flatten flip floor floor_divide fmod frac frobenius_norm full full_like gather
    ge gelu glu group_norm gru gt hardshrink hardsigmoid hardswish hardtanh hinge_embedding_loss im2col index
    index_fill index_put index_reduce index_select instance_norm is_complex isnan kl_div l1_loss layer_norm le
    leaky_relu linalg_cross linalg_vector_norm linear log log10 log1p log2 log_sigmoid log_sigmoid_forward
    log_softmax logical_and logical_not logical_or logsumexp lstm lt margin_ranking_loss masked_fill matmul
    max max_pool1d max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d
    max_pool3d_with_indices maximum mean median meshgrid min minimum mish mkldnn_convolution mm mse_loss mul
    multilabel_soft_margin_loss mv nansum narrow native_batch_norm native_group_norm native_layer_norm ne neg
    new_full new_ones new_zeros nll_loss2d nll_loss2d_forward nll_loss_forward nll_loss_nd norm normal numpy_T
    one_hot ones ones_like pairwise_distance permute pixel_shuffle poisson_nll_loss pow prelu prod rand
    randint randn random randperm reciprocal reflection_pad1d reflection_pad2d relu remainder repeat
    replication_pad1d replication_pad2d replication_pad3d reshape rnn_relu rnn_tanh roll round rrelu
    rrelu_with_noise rsqrt rsub scatter scatter_add scatter_reduce select selu sigmoid sign silu sin sinh size
    slice smooth_l1_loss soft_margin_loss softmax softplus softshrink sort split split_with_sizes sqrt square
    squeeze stack std std_mean sub sum t take_along_dim tan tanh tensordot threshold to topk transpose
    triplet_margin_loss true_divide trunc type_as unbind unfold uniform unsafe_chunk unsqueeze
    upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d var
    var_mean view where zeros zeros_like
""")
# torch builds these from handled operators, or PopTorch resolves them itself, or later releases of
# torch call them in place of a handled operator.
_DECOMPOSED = _names("""
    _adaptive_avg_pool2d _adaptive_avg_pool3d
    _batch_norm_no_update _batch_norm_with_update _embedding_bag_forward_only _euclidean_dist
    _native_batch_norm_legit _native_batch_norm_legit_no_training _safe_softmax _to_copy _unsafe_index
    _weight_norm_interface alias empty empty_like empty_strided fill isinf lift_fresh
    lift_fresh_copy native_dropout new_empty new_empty_strided normal_functional pixel_unshuffle rand_like
    randint_like randn_like scalar_tensor unsafe_split unsafe_split_with_sizes zero
""")
COMPILES = HANDLED | _DECOMPOSED
EXTENSIONS_THAT_COMPILE = (
    "poptorch::",
    *(f"torch_scatter::scatter_{name}" for name in ("max", "min", "mul")),
    "torch_cluster::grid",
    "torch_spline_conv::spline_",
)

# torch 2.0 needs a kernel from each backend for these, and PopTorch has no handler, or one that only raises.
NO_HANDLER = _names("""
    __ilshift__ __irshift__ __lshift__ __rshift__ _fft_c2c _fft_c2r _fft_r2c _linalg_det _linalg_eigh
    _linalg_slogdet _linalg_solve_ex _linalg_svd _pdist_forward _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d adaptive_max_pool2d
    adaptive_max_pool3d addbmm aminmax angle as_strided bitwise_left_shift bitwise_right_shift cauchy cholesky
    complex copysign digamma embedding_renorm erfinv exp2 fmax fmin fractional_max_pool2d
    fractional_max_pool3d gcd geometric grid_sampler_2d grid_sampler_3d heaviside histc huber_loss hypot i0
    igamma igammac index_add index_copy isin isneginf isposinf kthvalue lcm lerp lgamma linalg_cholesky_ex
    linalg_eig linalg_inv_ex linalg_matrix_exp linalg_qr linalg_solve_triangular log_normal logaddexp
    logaddexp2 logical_xor logit masked_scatter max_unpool2d max_unpool3d mode multi_margin_loss
    multilabel_margin_loss_forward multinomial nan_to_num nextafter poisson polar polygamma put
    reflection_pad3d renorm searchsorted sgn signbit sinc take trace tril triu upsample_linear1d
    upsample_trilinear3d view_as_complex view_as_real xlogy
""")
# The size of their result depends on their input's values.
DYNAMIC_SHAPE = _names("_unique _unique2 masked_select nonzero unique_consecutive unique_dim")

# PopTorch takes these functions whole, so the operators that torch would break them into do not matter.
WHOLE_FUNCTIONS = _names("""
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d argsort bilinear
    binary_cross_entropy_with_logits cosine_embedding_loss ctc_loss dropout dropout1d dropout2d dropout3d
    feature_dropout hinge_embedding_loss kl_div l1_loss lstm margin_ranking_loss max_pool1d max_pool2d
    max_pool3d one_hot poisson_nll_loss take_along_dim triplet_margin_loss
""")
# PopTorch gives these functions of `torch` the IPU as their default device.
FACTORIES = _names("""
    arange empty full full_like linspace logspace normal ones rand randint randn randperm range tensor zeros
    zeros_like
""")

# Functions that lead to an operator of another name, in torch 2.0 as in later releases.
_ROUTES = {
    "interpolate": "upsample",
    "grid_sample": "grid_sampler",
    "pad": "reflection_pad3d",
    "where": "nonzero",
    "argwhere": "nonzero",
    "cross_entropy": "nll_loss",
    "inverse": "linalg_inv",
    "linalg_matrix_norm": "svd",
    "linalg_norm": "svd",
    "linalg_eigvalsh": "eigh",
    "stft": "fft",
}

_MASK_INSTEAD = "Keep the shape fixed: use torch.where(mask, x, 0), and divide by mask.sum() for a mean."
_TRIANGLE = "Multiply by a constant mask, or build the mask by comparing two torch.arange tensors."
REPLACEMENTS = {
    **dict.fromkeys(("nonzero", "masked_select", "index"), _MASK_INSTEAD),
    **dict.fromkeys(("tril", "triu"), _TRIANGLE),
    **dict.fromkeys(("upsample_linear1d", "upsample_trilinear3d"), 'Use mode="nearest".'),
    **dict.fromkeys(
        ("_unique", "_unique2", "unique_dim"), "Use torch.bincount with minlength, or do it in the dataset."
    ),
    **dict.fromkeys(
        ("_fft_c2c", "_fft_c2r", "_fft_r2c"), "Do it in the dataset, or multiply by a DFT matrix."
    ),
    "adaptive_max_pool2d": "Use nn.MaxPool2d, or x.amax((-2, -1), keepdim=True) for an output of 1 x 1.",
    "adaptive_max_pool3d": "Use nn.MaxPool3d.",
    "aminmax": "Use torch.amin and torch.amax.",
    "as_strided": "Use reshape, permute, unfold or slices.",
    "embedding_renorm": "Leave out max_norm.",
    "exp2": "Use torch.exp(x * math.log(2)).",
    "fmax": "Use torch.maximum.",
    "fmin": "Use torch.minimum.",
    "huber_loss": "Use delta * F.smooth_l1_loss(..., beta=delta).",
    "hypot": "Use torch.sqrt(a * a + b * b).",
    "index_add": "Use scatter_add.",
    "index_copy": "Use scatter.",
    "isin": "Use (x[..., None] == values).any(-1).",
    "kthvalue": "Use torch.topk with largest=False.",
    "lerp": "Use a + weight * (b - a).",
    "logaddexp": "Use torch.logsumexp over a stack of the two.",
    "logical_xor": "Use a != b.",
    "logit": "Use torch.log(x / (1 - x)).",
    "multinomial": "Take the argmax of the log-probabilities plus Gumbel noise.",
    "nan_to_num": (
        "Use torch.where(x.isnan(), 0, x).clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max). "
        "Put in any values that you gave for nan, posinf or neginf with torch.where."
    ),
    "searchsorted": "Use torch.bucketize.",
    "take": "Use torch.index_select on the flattened tensor.",
    "xlogy": "Use x * torch.log(y).",
}


def plain_name(name: str) -> str:
    """An operator's or a function's name without the underscore of its in-place form."""
    return name if name.endswith("__") else name.rstrip("_")


def is_direct(function: str, operator: str) -> bool:
    """Whether calling this function leads to this operator on every device and in every release of torch."""
    if function.startswith("fft_"):
        return operator.startswith("_fft_")
    # torch 2.0 does not tell a function mode about `x[...]`.
    function = function or "__getitem__"
    return (
        operator == "index"
        if function == "__getitem__"
        else _ROUTES.get(function, function.strip("_")) in operator
    )
