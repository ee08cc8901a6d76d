"""O1's rules for the functions of `torch`."""
# ruff: noqa: SIM905

import torch

MODULE = torch

FP16_FUNCS = [
    *"conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc".split(),
    *"prelu addmm addmv addr matmul mm mv addbmm baddbmm bmm".split(),
]
FP32_FUNCS = [
    *"acos asin cosh erfinv exp expm1 log log10 log2 reciprocal rsqrt sinh tan pow".split(),
    *"cumprod cumsum dist norm prod std sum var renorm".split(),
]
CASTS = "addcdiv addcmul atan2 cross bilinear dot add div mul eq equal ge gt le lt ne".split()
SEQUENCE_CASTS = ["cat", "stack"]
