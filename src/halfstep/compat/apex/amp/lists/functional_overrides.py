"""O1's rules for `torch.nn.functional`."""
# ruff: noqa: SIM905

import torch.nn.functional

MODULE = torch.nn.functional

FP16_FUNCS = [
    *"conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc".split(),
    "linear",
]
FP32_FUNCS = [
    *"interpolate grid_sample softplus softmin log_softmax softmax gelu".split(),
    *"layer_norm group_norm local_response_norm normalize cosine_similarity".split(),
    *"poisson_nll_loss cosine_embedding_loss cross_entropy hinge_embedding_loss kl_div".split(),
    *"l1_loss mse_loss margin_ranking_loss multilabel_margin_loss multi_margin_loss".split(),
    *"multilabel_soft_margin_loss nll_loss binary_cross_entropy_with_logits".split(),
    *"smooth_l1_loss soft_margin_loss triplet_margin_loss ctc_loss".split(),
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
