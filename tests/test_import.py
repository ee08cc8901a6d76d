import pytest
from support import python


@pytest.mark.slow
def test_importing_loads_no_compiler_and_changes_nothing_in_torch():
    python("""
        import sys
        import torch

        spaces = (torch, torch.Tensor, torch.nn.functional, torch.nn.Module, torch.optim.AdamW)
        before = [dict(vars(space)) for space in spaces]
        loaded, threads = set(sys.modules), torch.get_num_threads()
        import halfstep

        new = {name.partition(".")[0] for name in sys.modules.keys() - loaded}
        assert not new & {"numba", "llvmlite", "triton", "transformers"}, new
        assert torch.get_num_threads() == threads
        for space, old in zip(spaces, before):
            assert all(vars(space)[name] is value for name, value in old.items()), space
    """)
