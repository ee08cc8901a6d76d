"""An offloaded run has the bits of the one that is held in memory, whatever the loop does."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from offload.jobs import Block, Model, assert_like_resident, lies_in, loss_of, start, train
from support import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.kernels import moments

WIDE = partial(Model, width=384, depth=3, words=768)  # large enough for direct and 24-bit sums


@pytest.mark.sampled
@pytest.mark.parametrize("state", ["exact", "compact"])
def test_every_precision_and_state(folder, precision, state):
    def job(run, model):
        return train(run, model, range(2)), train(run, model, range(2, 4), batches=3)

    run, model = assert_like_resident(folder, job, precision=precision, state=state)
    weight, (_, optimizer) = model.blocks[2].up.weight, run._given
    run.backward(loss_of(model, 0))
    held = [each for each in optimizer.state[weight].values() if getattr(each, "ndim", 0)]
    assert held and all(lies_in(folder, each) for each in (weight, weight.grad, *held))


@pytest.mark.long
@pytest.mark.parametrize("tie", [None, "module", "call"])
@pytest.mark.parametrize(
    ("precision", "state"), [("bf16", "compact"), ("bf16", "exact"), ("fp16", "compact")]
)
def test_large_and_tied_weights(folder, tie, precision, state):
    def job(run, model):
        return train(run, model, range(1)), train(run, model, range(1, 3), batches=3)

    assert_like_resident(folder, job, partial(WIDE, tie=tie), precision, state=state)


@pytest.mark.long
def test_the_plain_back_end_and_sgd(folder, monkeypatch):
    monkeypatch.setenv("HALFSTEP_KERNELS", "reference")
    kind = partial(torch.optim.SGD, momentum=0.9)
    assert_like_resident(folder, train, partial(Model, width=128), kind=kind, state="compact")


@pytest.mark.parametrize(("seed", "step", "start"), [(0, 1, 64), (7, 1000, 1 << 30), (-5, 3, 4096)])
def test_a_slice_draws_the_noise_that_it_has_in_the_whole(seed, step, start):
    count = torch.tensor(float(step))
    found = moments.draw(moments.seed_from(seed, step, start), count, 0, 100)
    assert torch.equal(found, moments.draw(seed, count, start, start + 100))


def test_skipped_steps_and_the_loss_scale(folder):
    def job(run, model):
        seen = []
        for step in range(5):
            run.backward(loss_of(model, step) * (torch.inf if step in (0, 3) else 1))
            seen.append((bool(run.step().applied), run.scaler.get_scale()))
        assert [applied for applied, _ in seen] == [False, True, True, False, True]
        return seen

    assert_like_resident(folder, job, precision="fp16", state="compact")


@pytest.mark.sampled
@pytest.mark.parametrize("way", ["in place", "data", "numpy", "assigned", "dropped", "unscaled"])
def test_an_edit_of_a_gradient_reaches_the_norm(folder, way):
    def job(run, model):
        norms, weight = [], model.blocks[4].up.weight
        for step in range(2):
            run.backward(loss_of(model, step))
            if way == "unscaled":
                run.unscale()
            weight.grad.sum()
            if way == "numpy":
                weight.grad.numpy()[3, 5] = 100
            elif way in ("assigned", "dropped"):
                weight.grad = weight.grad * 50 if way == "assigned" else None
            else:
                (weight.grad.data if way == "data" else weight.grad).mul_(50)
            norms.append(float(run.step().grad_norm))
        return norms

    assert_like_resident(folder, job, precision="fp16-mixed" if way == "unscaled" else "fp32")


def test_weights_can_be_read_and_edited_at_any_time(folder):
    def job(run, model):
        views, seen = model.state_dict(), []
        model.blocks[3].register_forward_hook(
            lambda *_: seen.append(model.blocks[0].up.weight.sum().item())
        )
        for step in range(3):
            run.backward(loss_of(model, step))
            seen.append([weight.sum().item() for weight in model.parameters()])
            views["blocks.1.up.weight"][step] = 0.5
            run.step()
            model.blocks[2].down.weight.detach().numpy()[step] = 0.25
            with torch.inference_mode():
                seen.append(loss_of(model, 9).item())
        return seen, copy.deepcopy(model).state_dict(), views

    assert_like_resident(folder, job, precision="bf16-mixed")


@pytest.mark.long
@pytest.mark.parametrize("state", ["exact", "compact"])
@pytest.mark.parametrize("offloaded", ["saver", "loader"])
def test_resuming_halfway_through_a_step(folder, tmp_path, state, offloaded):
    saver, loader = WIDE(), WIDE()
    run = start(saver, state=state, offload=folder if offloaded == "saver" else None)
    train(run, saver, range(1))
    for batch in range(2):
        run.backward(loss_of(saver, batch))
    run.save(tmp_path / "run.pt")
    expected = train(run, saver, range(1, 3)), run.state_dict()
    run = start(loader, state=state, offload=folder if offloaded == "loader" else None)
    train(run, loader, [7])
    run.load(tmp_path / "run.pt")
    assert_same((train(run, loader, range(1, 3)), run.state_dict()), expected)


@pytest.mark.long
def test_stock_state_dicts_and_detaching(folder):
    def job(run, model):
        _, optimizer = run._given
        train(run, model, range(1))
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        train(run, model, [5])
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        return train(run, model), run.export()

    run, model = assert_like_resident(folder, job, state="compact")
    expected = run.export()
    _, optimizer = run.detach()
    assert_same(dict(model.state_dict()), dict(expected))
    entries = [each for entry in optimizer.state.values() for each in entry.values()]
    assert not any(lies_in(folder, each) for each in (*model.parameters(), *entries))


def test_freezing_and_unfreezing(folder):
    def job(run, model):
        seen = []
        for step in range(4):
            model.blocks[1].requires_grad_(step % 2 == 1)
            seen += train(run, model, [step])
        return seen

    assert_like_resident(folder, job)


def test_blocks_may_be_replaced_and_dropped(folder):
    def job(run, model):
        seen, (_, optimizer) = train(run, model, [0]), run._given
        model.blocks[1] = Block(64).bfloat16()
        optimizer.add_param_group({"params": model.blocks[1].parameters()})
        seen += train(run, model, [1])
        del model.blocks[0]
        return seen + train(run, model, [2])

    assert_like_resident(folder, job, partial(Model, depth=4))


class Checkpointed(Model):
    def forward(self, tokens):
        x = self.words(tokens)
        for index in (0, 1, 2, 1, 5, 4):
            x = checkpoint(self.blocks[index], x, use_reentrant=index == 2)
        return self.head(x)


class Flat(Model):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(64, 64) for _ in range(16)))

    def forward(self, tokens):
        return self.head(self.blocks(self.words(tokens)))


@pytest.mark.sampled
@pytest.mark.parametrize("make", [Checkpointed, Flat])
def test_other_orders_and_shapes_of_blocks(folder, make):
    _, model = assert_like_resident(folder, train, make)
    assert lies_in(folder, next(w for w in model.blocks[1].parameters() if w.ndim == 2))


@pytest.mark.long
def test_an_optimizer_with_its_own_code_trains_over_an_offloaded_base(folder):
    def make():
        model = Model()
        model.blocks.requires_grad_(False)
        return model

    _, model = assert_like_resident(folder, train, make, kind=torch.optim.RMSprop)
    assert lies_in(folder, model.blocks[0].up.weight) and not lies_in(folder, model.head.weight)


def test_a_model_that_is_only_evaluated(folder):
    plain, model = Model().eval(), Model().eval()
    halfstep.prepare(plain, precision="bf16")
    halfstep.prepare(model, precision="bf16", offload=folder)
    with torch.no_grad():
        assert torch.equal(loss_of(model, 0), loss_of(plain, 0))
    assert lies_in(folder, model.blocks[0].up.weight)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler hides its own
@pytest.mark.parametrize("whole", [True, False])
def test_compiled_code_gives_the_same_and_warns(folder, whole):
    def job(run, model):
        torch.compiler.reset()
        for module in [model] if whole else model.blocks:
            module.compile(backend="aot_eager")
        is_offloaded = lies_in(folder, model.head.weight)
        with pytest.warns(UserWarning, match="compiled code") if is_offloaded else nullcontext():
            return train(run, model, range(2))

    assert_like_resident(folder, job, partial(Model, depth=4))


@pytest.mark.slow
@pytest.mark.long
def test_lora_on_a_pretrained_llama_generates_the_same(folder, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=128, num_hidden_layers=4, tie_word_embeddings=True, **sizes)
    LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "base")
    ids = torch.randint(3, 128, (2, 12))

    def make():
        torch.manual_seed(0)
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        return get_peft_model(base, LoraConfig(r=4, target_modules="all-linear")).train()

    def job(run, model):
        for _ in range(2):
            run.backward(model(ids, labels=ids, use_cache=False).loss)
            run.step()
        return model.eval().generate(input_ids=ids, max_new_tokens=4, pad_token_id=0)

    _, model = assert_like_resident(folder, job, make, state="compact")
    assert lies_in(tmp_path / "base", model.get_input_embeddings().weight)
