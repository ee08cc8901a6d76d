"""A torch that breaks an assumption in silence is refused, and each assumption has its test."""

import ast
import importlib
import re
from pathlib import Path

import pytest
import torch
from support import Calls, loss_of, mlp, with_sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep import internals
from halfstep.internals import assumptions, checkpoints, graphs

SOURCE = Path(halfstep.__file__).parent
FILES = sorted((SOURCE / "internals").glob("[a-z]*.py"))
MODULES = [importlib.import_module(f"halfstep.internals.{file.stem}") for file in FILES]
A_CHECK = assumptions.assumption("")(bool).__code__
CHECKS = {
    name: value
    for module in MODULES
    for name, value in vars(module).items()
    if getattr(value, "__code__", None) is A_CHECK
}
REFUSAL = rf"not so in torch {re.escape(torch.__version__)}: .*pip install 'torch==\d"


@pytest.fixture(autouse=True)
def _as_if_nothing_had_been_checked():
    for check in CHECKS.values():
        check.__closure__[A_CHECK.co_freevars.index("due")].cell_contents = True


def test_a_probe_runs_until_it_has_held_once():
    answers = [True, KeyError("cause"), False]

    @assumptions.assumption("water is wet")
    def check():
        if isinstance(answer := answers.pop(), Exception):
            raise answer
        return answer

    for cause in (type(None), KeyError):
        with pytest.raises(RuntimeError, match=REFUSAL) as caught:
            check()
        assert str(caught.value) == str(assumptions.broken("water is wet"))
        assert type(caught.value.__cause__) is cause
    check()
    check()
    assert f"torch=={assumptions.TESTED}" in str(caught.value)


def test_probes_hold_in_any_context_and_leave_no_trace():
    class Refuses(internals.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            pytest.fail(f"the caller's mode saw {func}")

    random = torch.get_rng_state()
    with (
        torch.inference_mode(),
        torch.device("meta"),
        torch.autocast("cpu"),
        torch.autograd.graph.disable_saved_tensors_hooks("refused"),
        Refuses(),
    ):
        for name, check in CHECKS.items():
            if name != "_check_memory_swaps" or internals.can_swap_memory():
                check()
    assert len(CHECKS) > 9 and torch.equal(torch.get_rng_state(), random)
    assert assumptions.trial_leaf().is_leaf


def checkpointed_step():
    model = Calls(lambda m, x: checkpoint(m.layers, x, use_reentrant=False), layers=mlp())
    run = with_sgd(model, "fp16")
    run.backward(loss_of(model))
    run.step()


def stays(self, *args, **kwargs):
    return self


LEAF = assumptions.trial_leaf
CHANGES = {  # what a later torch might do, and the first use that must notice
    "the checkpoint's body moves": (
        (checkpoints, "_NON_REENTRANT_CODE", stays.__code__),
        checkpointed_step,
    ),
    "a Function keeps forward derivatives on": (
        (torch._C, "_is_fwd_grad_enabled", lambda: True),
        checkpointed_step,
    ),
    "the compiled checkpoint is renamed": (
        (checkpoints, "COMPILED_CHECKPOINT", "renamed"),
        checkpointed_step,
    ),
    "the stash forgets": ((torch._C, "_is_key_in_tls", lambda _: False), checkpointed_step),
    "saved tensors are renamed": ((graphs, "dir", lambda _: []), checkpointed_step),
    "hooks are kept elsewhere": (
        (torch.Tensor, "register_hook", lambda *_: None),
        checkpointed_step,
    ),
    "late hooks are kept elsewhere": (
        (torch.Tensor, "register_post_accumulate_grad_hook", lambda *_: None),
        checkpointed_step,
    ),
    "conversions go another way": ((nn.Module, "double", stays), checkpointed_step),
    "backward gets a decorator": ((torch.autograd, "backward", stays), checkpointed_step),
    "a write keeps copy-on-write": (
        (torch._C, "_is_cow_tensor", lambda _: True),
        lambda: internals.mark_unwritten(LEAF()),
    ),
    "a swap leaves the accumulator": (
        (torch._C, "_swap_tensor_impl", stays),
        lambda: internals.swap_contents(LEAF(), LEAF()),
    ),
    "assigned hooks are not registered": (
        (torch.Tensor, "_backward_hooks", None),
        lambda: internals.unset_grad_dtype(LEAF()),
    ),
    "DDP no longer names itself": (
        (nn.parallel.DistributedDataParallel, "_run_ddp_forward", stays),
        checkpointed_step,
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_torch_that_has_changed_in_silence_is_refused_at_first_use(change, monkeypatch):
    patch, use = CHANGES[change]
    with monkeypatch.context() as changed, pytest.raises(RuntimeError, match=REFUSAL):
        changed.setattr(*patch, raising=False)
        use()
    use()


def test_a_compiled_module_that_hides_its_original_is_refused():
    wrapped = torch.compile(nn.Identity(), backend="eager")
    wrapped._modules["renamed"] = wrapped._modules.pop("_orig_mod")
    with pytest.raises(RuntimeError, match=REFUSAL):
        internals.is_compiled(wrapped)


def defined_in(file):
    for node in ast.parse(file.read_text()).body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        for target in targets:
            name = getattr(target, "name", None) or getattr(target, "id", "_")
            if not name.startswith("_") and len(name) > 1:  # one letter: a type variable
                yield name


def test_every_name_in_internals_is_used_by_a_test_here():
    used = {
        getattr(node, "attr", None) or getattr(node, "id", None)
        for file in Path(__file__).parent.glob("test_*.py")
        for test in ast.parse(file.read_text()).body
        if isinstance(test, ast.FunctionDef) and test.name.startswith("test_")
        for node in ast.walk(test)
    }
    names = [(file.name, name) for file in FILES for name in defined_in(file)]
    assert ("graphs.py", "saved_by") in names and ("modules.py", "LOAD_METHOD") in names
    assert [(file, name) for file, name in names if name not in used] == []


def test_no_private_name_of_torchs_is_used_outside_internals():
    """Apart from ATen's operators, which a dispatch must name. A missing one raises at import."""
    owners = (torch.Tensor, nn.Module, nn.Module(), torch.autograd.graph.Node)
    owners += (nn.parallel.DistributedDataParallel, torch.optim.SGD([LEAF()]))
    members = {name for owner in owners for name in dir(owner)}
    found = []
    for file in set(SOURCE.rglob("*.py")).difference(FILES):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
                owner = ast.unparse(node.value)
                from_torch = re.match(r"(torch|nn|F|dist)\b", owner)
                if from_torch or (node.attr in members and not re.match(r"self|super", owner)):
                    found.append((file.name, ast.unparse(node)))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                line = ast.unparse(node)
                if re.match(r"\w+ torch\b", line) and re.search(r"[. ]_[^_]", line):
                    found.append((file.name, line))
    assert found == []
