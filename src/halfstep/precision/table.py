"""The one table of operations, the same on every device.

A name covers all its spellings: `torch.exp`, `Tensor.exp`, `torch.nn.functional`, `torch.special`,
`torch.linalg`, `torch.fft` and operators. What is not listed follows its inputs.
"""

from typing import Any

import torch
import torch.nn.functional as F


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# In 16 bits: the work that matrix units speed up.
MATRIX = _names("""
    linear addmm addmv addr baddbmm mv tensordot multi_dot chain_matmul inner
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
""")
# The same, but torch adds up one product after another, in the dtype of the result.
SERIAL = _names("bilinear addbmm conv_tbc")
PRODUCTS = _names("matmul mm bmm einsum")  # `torch.spmm` is `torch.mm` by another name
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
ATTENTION = _names("scaled_dot_product_attention")
MULTIPLYING = frozenset((*MATRIX, *SERIAL, *PRODUCTS, *ATTENTION))  # not a row

# In fp32: what overflows or loses its small terms in 16 bits, or has no 16-bit kernel.
FLOAT = _names("""
    exp exp2 expm1 log log2 log10 log1p logit pow square reciprocal rsqrt erfinv softplus logsigmoid
    acos asin cosh sinh tan lgamma digamma xlogy logaddexp logsumexp logcumsumexp
    arccos arcsin acosh arccosh atanh arctanh sinc tanhshrink ndtri log_ndtr erfcx entr xlog1py
    logaddexp2 gammaln psi polygamma multigammaln mvlgamma zeta gammainc gammaincc igamma igammac
    i0 i0e i1 i1e bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0 airy_ai
    modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
    scaled_modified_bessel_k0 scaled_modified_bessel_k1
    chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w
    shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
    shifted_chebyshev_polynomial_w hermite_polynomial_h hermite_polynomial_he
    laguerre_polynomial_l legendre_polynomial_p
    softmax softmin log_softmax gumbel_softmax
    sum nansum mean nanmean prod cumsum cumprod var std var_mean std_mean trace dot vdot vecdot
    quantile nanquantile cov corrcoef histc histogram histogramdd
    index_add index_put index_reduce scatter_add scatter_reduce segment_reduce
    layer_norm native_layer_norm group_norm rms_norm local_response_norm normalize _weight_norm
    norm vector_norm matrix_norm frobenius_norm nuclear_norm renorm
    dist cdist pdist pairwise_distance cosine_similarity
    cross_entropy linear_cross_entropy nll_loss binary_cross_entropy kl_div ctc_loss
    binary_cross_entropy_with_logits mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss
    gaussian_nll_loss cosine_embedding_loss hinge_embedding_loss margin_ranking_loss
    multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss soft_margin_loss
    triplet_margin_loss triplet_margin_with_distance_loss
    interpolate grid_sample affine_grid avg_pool3d adaptive_avg_pool3d lp_pool1d lp_pool2d lp_pool3d
    polar complex view_as_complex stft fake_quantize_per_tensor_affine
    fake_quantize_per_channel_affine fused_moving_avg_obs_fake_quant
    fft fft2 fftn ifft ifft2 ifftn rfft rfft2 rfftn irfft irfft2 irfftn hfft ihfft
    cholesky cholesky_ex cholesky_solve cholesky_inverse inv inv_ex inverse pinv pinverse
    det logdet slogdet solve solve_ex solve_triangular triangular_solve lstsq lu lu_factor lu_solve
    qr geqrf orgqr ormqr householder_product svd svdvals eig eigh eigvals eigvalsh cond
    matrix_rank matrix_exp matrix_power matrix_sqrth tensorinv tensorsolve vander
    lu_factor_ex ldl_factor ldl_factor_ex ldl_solve hfft2 hfftn ihfft2 ihfftn
    _sparse_mm _sparse_addmm sparse_sampled_addmm hspmm
    _sparse_softmax _sparse_log_softmax _sparse_sum to_sparse to_sparse_csr to_sparse_csc
    _standard_gamma _sample_dirichlet _dirichlet_grad binomial poisson
""")

# In fp32 too: 16 bits would round the result to its limit, and lose its distance from there.
SATURATING = _names("sigmoid expit tanh erf erfc ndtr softsign atan arctan cos")

# In the widest dtype among the inputs: these refuse a mixture, or treat it differently by device.
PROMOTE = _names("""
    cat concat concatenate stack lerp cross addcmul addcdiv atan2 arctan2 prelu index_copy
    masked_scatter allclose isclose heaviside
    max_unpool2d max_unpool3d meshgrid cartesian_prod
""")

# In the dtype of the weights, whose layout may not suit another.
GROUPED = _names("grouped_mm _grouped_mm")

# In place: the other operands take the dtype of the tensor that is written.
WRITE = _names("""
    __setitem__ index_copy_ masked_scatter_ lerp_ addmm_ addmv_ addr_ baddbmm_
""")
# The same, but repeats are summed in fp32 and rounded once.
ACCUMULATE = _names("index_add_ index_put_ index_reduce_ scatter_add_ scatter_reduce_")
SERIAL_WRITE = _names("addbmm_")  # likewise, for its products
# As `PROMOTE` or `WRITE`; with an option that makes them sum, in fp32 and rounded once.
MAY_ACCUMULATE = _names("put put_ scatter scatter_")
# In the source's dtype, with the gradients of repeated entries summed in fp32.
GATHER = _names("__getitem__ index_select gather take take_along_dim repeat_interleave")
# The same, where windows overlap or an edge is repeated.
WINDOWS = _names("""
    pad fold unfold max_pool1d max_pool2d max_pool3d adaptive_max_pool3d
    max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices
    fractional_max_pool2d fractional_max_pool3d avg_pool1d avg_pool2d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool1d_with_indices adaptive_max_pool2d_with_indices
    adaptive_max_pool3d_with_indices
""")
LOOKUP = _names("embedding embedding_bag")
# In the input's dtype, with statistics and affine weights in fp32.
STATISTICS = _names("batch_norm instance_norm")
# A fill value beyond the range of a 16-bit tensor becomes its largest number.
FILL = _names("masked_fill masked_fill_")
# In fp32, if the values learn: a later cast of the result could not take a dense gradient.
SPARSE = _names("""
    sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor sparse_bsr_tensor sparse_bsc_tensor
    sparse_compressed_tensor
""")

# In the input's dtype, as if they were not listed, but by lookup where that is faster.
ACTIVATIONS = _names("gelu silu mish")

# In the dtype that they are given, with a warning if that cannot tell their values apart.
RANGES = _names("arange linspace")

# Not rows: these turn the absolute error of their input into a relative one, or into an angle.
PERIODIC = frozenset(_names("sin cos tan"))
AMPLIFYING = PERIODIC.union(_names("exp exp2 expm1 sinh cosh softplus sigmoid logsigmoid"))

_NAMESPACES = (torch, torch.Tensor, F, torch.special, torch.linalg, torch.fft)
_ELSEWHERE = {
    "matmul": (torch.Tensor.__matmul__, torch.Tensor.__rmatmul__),
    "pow": (torch.Tensor.__pow__, torch.Tensor.__rpow__),
    "sub": (torch.Tensor.__rsub__,),
    "div": (torch.Tensor.__rdiv__,),
    "_sparse_mm": (torch.sparse.mm,),
    "_sparse_addmm": (torch.sparse.addmm,),
    "sparse_sampled_addmm": (torch.sparse.sampled_addmm,),
    "_sparse_softmax": (torch.sparse.softmax,),
    "_sparse_log_softmax": (torch.sparse.log_softmax,),
}


def spellings(name: str) -> list[Any]:
    """Every function that reaches a torch function mode under this name."""
    found = [getattr(namespace, name, None) for namespace in _NAMESPACES]
    functions = [item for item in found if callable(item) and not isinstance(item, type)]
    return [*functions, *_ELSEWHERE.get(name, ())]


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    for prefix in ("linalg_", "special_", "fft_"):
        name = name.removeprefix(prefix)
    return {"log_sigmoid": "logsigmoid"}.get(name, name.strip("_") if name[:2] == "__" else name)
