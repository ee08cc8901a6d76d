"""What is assumed of the archives of `torch.save`."""

import io
import pickle
import zipfile

import pytest
import torch

from halfstep.internals import archives


class Lazy:
    shape, dtype = torch.Size([2, 3]), torch.float32


@pytest.mark.filterwarnings("ignore:Sparse invariant checks", "ignore:Validating sparse tensor")
def test_torch_loads_the_pickle_and_its_records():
    base, lazy = torch.arange(8).bfloat16(), Lazy()
    value = [base, base[2:], torch.eye(3).to_sparse(), torch.ones(2).to(torch.float8_e5m2)]
    outline, records = archives.pickled([*value, lazy, lazy], Lazy)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a/data.pkl", outline)
        archive.writestr("a/version", "3\n")
        for name, data in records.items():
            data = torch.arange(6.0, device="cpu") if data is lazy else data
            archive.writestr(f"a/data/{name}", data.cpu().numpy().tobytes())
    *found, first, second = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    torch.testing.assert_close(found, value, rtol=0, atol=0)
    assert found[1].data_ptr() == found[0].data_ptr() + 4
    assert first is second
    assert first.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_loaded_tensors_lie_in_the_given_memory_and_code_is_refused():
    def load(value, weights_only=True):
        torch.save(value, file := io.BytesIO())
        content = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        file.seek(0)
        return archives.load_mapped(file, content, weights_only=weights_only), content

    found, content = load(torch.ones(4))
    assert found.tolist() == [1] * 4
    content.zero_()
    assert found.tolist() == [0] * 4
    assert not found.untyped_storage().resizable()
    with pytest.raises(pickle.UnpicklingError, match="GLOBAL"):
        load(print)
    assert load(print, weights_only=False)[0] is print


@pytest.mark.parametrize("when", ["pre", "post"])
def test_hooks_on_loading_are_seen(when):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    assert not archives.has_others_load_hooks(optimizer)
    getattr(optimizer, f"register_load_state_dict_{when}_hook")(lambda *_: None)
    assert archives.has_others_load_hooks(optimizer)
