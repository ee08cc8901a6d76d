"""A published model that is known to overflow fp16."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import halfstep

transformers = pytest.importorskip("transformers")

NAME = "google/flan-t5-small"
pytestmark = pytest.mark.network(NAME)


class Products(TorchDispatchMode):
    """Multiply-adds by dtype."""

    def __init__(self):
        super().__init__()
        self.work = {torch.float16: 0, torch.float32: 0}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm):
            self.work[result.dtype] += result.numel() * args[-1].shape[-2]
        return result


@pytest.mark.long
def test_flan_t5_trains_in_fp16_with_the_cure(monkeypatch):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32)
    batch = transformers.AutoTokenizer.from_pretrained(NAME)(
        ["translate English to German: The bridge is closed.", "summarize: It rained all week."],
        text_target=["Die Brücke ist gesperrt.", "A wet week."],
        padding=True,
        return_tensors="pt",
    )
    batch["labels"][batch["labels"] == 0] = -100  # padding
    too_large = []

    def note(name):
        return lambda _, __, out: too_large.append(name) if out.abs().max() > 65504 else None

    kinds = ("Linear", "T5LayerFF")  # with 16-bit weights the residual stream is in fp16 too
    layers = [(name, m) for name, m in model.named_modules() if type(m).__name__ in kinds]
    hooks = [layer.register_forward_hook(note(name)) for name, layer in layers]
    with torch.no_grad():
        fp32 = model(**batch).loss.item()
        for hook in hooks:
            hook.remove()
        with torch.autocast("cpu", torch.float16):
            assert model(**batch).loss.isnan()

    run = halfstep.prepare(model, precision="fp16-mixed")
    with torch.no_grad():
        assert model(**batch).loss.item() == pytest.approx(fp32, rel=0.02)  # `wo` is pinned
    run.detach()

    for module in model.modules():  # the search must find what the class would tell it
        if hasattr(module, "_keep_in_fp32_modules"):
            module._keep_in_fp32_modules = set()
    diagnosis = halfstep.diagnose(model, lambda: model(**batch).loss, "fp16")
    assert diagnosis.first_overflow == too_large[0] and diagnosis.verified

    with monkeypatch.context() as patch:
        patch.setenv("HALFSTEP_ARITHMETIC", "native")  # so that a product's dtype shows
        run = halfstep.prepare(model, precision=diagnosis.policy)
        with torch.no_grad(), Products() as products:
            model(**batch)
        run.detach()
    share = products.work[torch.float16] / sum(products.work.values())
    assert share > 0.7 and diagnosis.matrix_share == pytest.approx(share, abs=0.01)

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    scaler = halfstep.LossScaler(init_scale=diagnosis.loss_scale)
    run = halfstep.prepare(model, optimizer, precision=diagnosis.policy, scaler=scaler)
    losses = [model(**batch).loss]
    for _ in range(3):
        run.backward(losses[-1])
        assert run.step().applied
        losses.append(model(**batch).loss)
    assert losses[0].item() == pytest.approx(fp32, rel=0.02)
    assert all(loss.isfinite() for loss in losses) and losses[-1] < 0.9 * losses[0]
