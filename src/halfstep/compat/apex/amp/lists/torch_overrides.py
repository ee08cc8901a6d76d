"""O1's rules for the functions of `torch`."""

import torch

from halfstep.precision.table import _names

MODULE = torch

FP16_FUNCS = [
    *_names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc"),
    *_names("prelu addmm addmv addr matmul mm mv addbmm baddbmm bmm"),
]
FP32_FUNCS = [
    *_names("acos asin cosh erfinv exp expm1 log log10 log2 reciprocal rsqrt sinh tan pow"),
    *_names("cumprod cumsum dist norm prod std sum var renorm"),
]
CASTS = [*_names("addcdiv addcmul atan2 cross bilinear dot add div mul eq equal ge gt le lt ne")]
SEQUENCE_CASTS = ["cat", "stack"]
