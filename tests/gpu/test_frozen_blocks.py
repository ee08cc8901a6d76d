"""With a folder, a GPU's frozen blocks stay in files, and the run has the bits of a whole one."""

import gc
from functools import partial

import pytest
import simulated
import torch
import torch.nn.functional as F
from offload.jobs import lies_in, mapped
from safetensors.torch import load_file, save_file
from support import assert_same, prepare
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from halfstep import internals

pytestmark = pytest.mark.skipif(not internals.can_swap_memory(), reason="needs a newer torch")

WIDTH, DEPTH, WORDS = 256, 16, 64
BASE = 2 * DEPTH * 4 * WIDTH**2  # bytes in bf16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.1, self.training)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        return F.linear(self.norm(self.through(self.words(tokens))), self.words.weight) / WIDTH

    def through(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.fixture
def base(tmp_path):
    save_file(Model().bfloat16().state_dict(), path := tmp_path / "base.safetensors")
    return path


def start(base, precision="bf16", on_device=False, **options):
    with torch.device("meta"):
        model = Model()
    model.load_state_dict(load_file(base), assign=True)
    for name, weight in model.named_parameters():
        weight.requires_grad = "norm" in name
    if on_device:
        model.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(1)
    return prepare(model, optimizer, precision, device="cuda", clip_norm=0.1, **options), model


def loss_of(model, seed=0):
    tokens = torch.randint(WORDS, (16,), generator=torch.Generator().manual_seed(seed)).cuda()
    return F.cross_entropy(model(tokens).float(), tokens.roll(1))


def train(run, model, steps=range(2)):
    seen = []
    for step in steps:
        run.backward(loss := loss_of(model, step))
        result = run.step()
        seen.append((loss.item(), float(result.grad_norm)))
        assert result.applied
    return seen


def compare(work, base, **options):
    """Returns the offloaded run's counts, and the run with its model."""
    outcomes = []
    for own in ({"memory": None}, {"offload": base.parent / "offload"}):
        started = None
        gc.collect()
        with simulated.counting() as counted:
            started = start(base, **{**options, **own})
            seen = work(*started)
        assert not counted.races
        outcomes.append((seen, started[0].export()))
    assert_same(*outcomes)
    return counted, *started


def test_they_stay_in_their_checkpoint(base):
    counted, run, model = compare(train, base)
    assert counted.peak < BASE / 3 and counted.pinned < BASE / 3
    assert all(lies_in(base, block.up.weight) for block in model.blocks)
    assert next(model.parameters()).is_cuda and not mapped(base.parent / "offload")
    report = run.report()
    assert report.device.startswith("cuda") and report.offloaded.stored < BASE / 10
    assert report.bytes.activations < BASE / 10 and report.bytes.weights > BASE


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [{"precision": "fp16"}, {"precision": "fp32"}, {"on_device": True}]
)
def test_they_are_copied_to_the_folder_if_they_must_be(base, options):
    def work(run, model):
        run.backward(loss_of(model) * 1e-2)
        return float(run.step().grad_norm)

    _, _, model = compare(work, base, **options)
    assert all(lies_in(base.parent / "offload", block.up.weight) for block in model.blocks)


@pytest.mark.sampled
@pytest.mark.parametrize("share", [0.6, 1.0, 3.0])
def test_a_budget_keeps_some_on_the_device(base, share):
    counted, _, model = compare(partial(train, steps=range(3)), base, memory=int(share * BASE))
    staying = sum(block.up.weight.is_cuda for block in model.blocks)
    assert counted.peak <= share * BASE and staying and (staying == DEPTH) == (share > 1)


def editing(run, model):
    """Between passes, before a block, inside one, and to the next one."""
    blocks = model.blocks

    def negate(weight):
        return lambda *_: weight.data.neg_() is None or None

    def replace(*_):
        blocks[8].up.weight.data = blocks[8].up.weight.data * 0.5

    blocks[2].register_forward_pre_hook(negate(blocks[2].up.weight))
    blocks[4].norm.register_forward_hook(negate(blocks[4].down.weight))
    blocks[6].norm.register_forward_hook(negate(blocks[7].up.weight))
    blocks[8].norm.register_forward_hook(replace)
    with torch.no_grad():
        seen = [loss_of(model).item()]
        blocks[-1].up.weight.mul_(2)
        return seen + [loss_of(model).item() for _ in range(2)]


def test_no_edit_is_lost_or_reaches_the_checkpoint(base):
    before = base.read_bytes()
    compare(editing, base)
    assert base.read_bytes() == before


def two_graphs(run, model):
    first, second = loss_of(model, 1), loss_of(model, 2)
    with torch.inference_mode():
        seen = loss_of(model, 3).item()
    (grad,) = torch.autograd.grad(first, model.blocks[0].norm.weight, retain_graph=True)
    assert model.state_dict()["blocks.0.up.weight"].isfinite().all()
    run.backward(first, retain_graph=True)
    run.backward(first + second)
    return seen, grad.cpu(), float(run.step().grad_norm)


def checkpointed(run, model, reentrant=False):
    def through(x):
        for block in model.blocks:
            x = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
        return x

    model.through = through
    return train(run, model)


def in_segments(run, model):
    model.through = lambda x: checkpoint_sequential(list(model.blocks), 4, x, use_reentrant=False)
    return train(run, model)


def nested(run, model):
    """One block calls another, and two are called twice."""
    other = model.blocks[1]
    model.blocks[5].down.register_forward_pre_hook(lambda _, x: x[0] + other(x[0][:, :WIDTH]).sum())
    model.through = lambda x, whole=model.through: model.blocks[3](whole(x))
    return train(run, model)


def from_the_side(run, model):
    """The loss has terms that blocks do not return: a late one, and one of a block left unused."""
    aside = []

    def forward(block, x):
        y = Block.forward(block, x)
        aside.append(block.up(x).float().square().mean())
        return y

    for block in model.blocks[3:6]:
        block.forward = partial(forward, block)
    loss = loss_of(model)
    run.backward(loss + aside[0], retain_graph=True)
    run.backward(aside[2] + aside[1])
    return float(run.step().grad_norm)


def unfreezing(run, model):
    seen = train(run, model, [0])
    model.blocks[3].requires_grad_()
    seen += train(run, model, [1])
    model.blocks[3].requires_grad_(False)
    return seen + train(run, model, [2])


def failing(run, model):
    def fail(*_):
        raise ZeroDivisionError

    norm = model.blocks[5].norm
    for hook in (norm.register_forward_hook, norm.weight.register_hook):
        with hook(fail), pytest.raises(ZeroDivisionError):
            run.backward(loss_of(model))
        model.zero_grad()
    return train(run, model)


def moving(run, model):
    seen = train(run, model, [0])
    model.cuda()
    return seen + train(run, model, [1])


@pytest.mark.sampled
@pytest.mark.parametrize(
    "work",
    [two_graphs, checkpointed, partial(checkpointed, reentrant=True), in_segments, nested,
     from_the_side, unfreezing, failing, moving],
)  # fmt: skip
def test_other_loops_have_the_same_bits(base, work):
    _, _, model = compare(work, base)
    assert all(block.up.weight.is_cpu for block in model.blocks)


def test_it_saves_without_its_base_resumes_and_detaches(base, tmp_path):
    run, model = start(base, offload=tmp_path / "offload")
    train(run, model, [0])
    run.save(path := tmp_path / "run.pt", frozen=False)
    assert path.stat().st_size < BASE / 10
    expected = train(run, model, [1]), run.export()
    for options in ({}, {"offload": tmp_path / "offload"}):
        run, model = start(base, **options)
        run.load(path)
        assert_same((train(run, model, [1]), run.export()), expected)
    run.detach()
    assert all(weight.is_cuda for weight in model.parameters())
    assert_same({name: each.cpu() for name, each in model.state_dict().items()}, expected[1])


def test_what_cannot_be_foreseen_is_refused(base, tmp_path):
    run, model = start(base, offload=tmp_path / "offload")
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss_of(model), model.blocks[3].norm.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="offload='cpu'"):
        torch.func.vmap(model.blocks[2])(torch.ones(2, WIDTH, device="cuda"))
    aside = []
    with model.blocks[2].up.register_forward_hook(lambda *call: aside.append(call[2])):
        loss_of(model)
    (grad,) = torch.autograd.grad(aside[0].sum(), model.blocks[2].norm.weight)
    assert grad.isnan().all()
    with pytest.warns(UserWarning, match="gradients are wrong"):
        run.detach()


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("safe", [False, True])
def test_adapters_are_added_and_merged_and_train_through_a_cache(tmp_path, safe):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=8, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "base")
    ids, outcomes = torch.arange(12, device="cuda")[None], []
    for own in ({"memory": "min"}, {"offload": tmp_path / "offload"}):
        torch.manual_seed(0)
        adapter = partial(peft.LoraConfig, target_modules="all-linear", init_lora_weights=False)
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        model = peft.get_peft_model(model, adapter())
        run = prepare(model, torch.optim.AdamW(model.parameters()), "bf16", device="cuda", **own)
        cache = model(ids[:, :6], use_cache=True).past_key_values
        run.backward(model(ids[:, 6:], labels=ids[:, 6:], past_key_values=cache).loss)
        assert run.step().applied
        with torch.no_grad():
            model.add_adapter("other", adapter(target_modules=["q_proj"]))
            model.set_adapter("other")
            seen = [model(ids).logits.cpu()]
            model.set_adapter("default")
            model.merge_adapter(safe_merge=safe)
            model.unmerge_adapter()
            merged = model.merge_and_unload(safe_merge=safe)
            assert merged.model.layers[1].mlp.up_proj.weight.is_cpu == ("offload" in own)
            seen.append(merged(ids).logits.cpu())
        outcomes.append((seen, {name: each.cpu() for name, each in merged.state_dict().items()}))
    assert_same(*outcomes)
