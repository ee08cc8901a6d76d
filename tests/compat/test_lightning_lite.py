import pytest
import torch
from torch import nn

import halfstep
from halfstep.compat.lightning_lite.plugins import MixedPrecision


@pytest.mark.filterwarnings("ignore")
def test_which_precisions_have_a_scaler():
    assert isinstance(MixedPrecision(16, "cpu").scaler, torch.cuda.amp.GradScaler)
    for precision in ("bf16", "mixed"):
        plugin = MixedPrecision(precision, "cpu")
        plugin.load_state_dict({"scale": 2})
        assert (plugin.scaler, plugin.state_dict()) == (None, {})
    with pytest.raises(ValueError, match="`precision='bf16'` does not use a scaler"):
        MixedPrecision("bf16", "cpu", halfstep.LossScaler())
    with pytest.raises(KeyError):
        plugin.convert_input(torch.ones(1))


@pytest.mark.parametrize("kind", [None, halfstep.LossScaler, torch.amp.GradScaler])
def test_a_step(kind):
    scaler = kind and kind("cpu", init_scale=8, growth_interval=1)
    plugin, model = MixedPrecision(16 if kind else "bf16", "cpu", scaler), nn.Linear(1, 1)
    dtype, before = torch.float16 if kind else torch.bfloat16, model.bias.item()
    optimizer = torch.optim.SGD(plugin.convert_module(model).parameters(), lr=1)
    assert plugin._autocast_context_manager().fast_dtype is dtype
    assert plugin.convert_input(torch.ones(1)).dtype is dtype
    assert plugin.convert_input(torch.arange(1)).dtype is torch.long
    with plugin.forward_context():
        output = model(torch.ones(1))
    assert output.dtype is dtype
    plugin.backward(output, model, torch.tensor([2.0]))
    plugin.optimizer_step(optimizer)
    assert list(plugin.main_params(optimizer))[1].item() == pytest.approx(before - 2)
    if kind:
        plugin.load_state_dict({**plugin.state_dict(), "growth_interval": 5})
        assert (scaler.get_scale(), scaler.get_growth_interval()) == (16, 5)
        with pytest.raises(TypeError, match="LBFGS"):
            plugin.optimizer_step(torch.optim.LBFGS(model.parameters()))
