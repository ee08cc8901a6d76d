"""O1's rules for `torch.nn.functional`."""

import torch.nn.functional

from halfstep.precision.table import _names

MODULE = torch.nn.functional

FP16_FUNCS = [
    *_names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc"),
    "linear",
]
FP32_FUNCS = [
    *_names("interpolate grid_sample softplus softmin log_softmax softmax gelu"),
    *_names("layer_norm group_norm local_response_norm normalize cosine_similarity"),
    *_names("poisson_nll_loss cosine_embedding_loss cross_entropy hinge_embedding_loss kl_div"),
    *_names("l1_loss mse_loss margin_ranking_loss multilabel_margin_loss multi_margin_loss"),
    *_names("multilabel_soft_margin_loss nll_loss binary_cross_entropy_with_logits"),
    *_names("smooth_l1_loss soft_margin_loss triplet_margin_loss ctc_loss"),
]
BANNED_FUNCS = [
    (
        "binary_cross_entropy",
        "binary_cross_entropy (BCELoss) got fp16 probabilities, which have already lost the bits "
        "that it needs near 0 and 1. Use BCEWithLogitsLoss on the logits; or call "
        "amp.register_float_function(torch, 'sigmoid') before initialising; or accept the loss of "
        "precision with amp.init(allow_banned=True).",
    )
]
