"""`transformers.Trainer`, peft and Accelerate, against the same in fp32."""

import copy
import math

import pytest
import torch
from integrations.small_models import llama
from language import BATCH, RATE, STEPS, bare_peak, final_loss, gpt, loss_on, texts
from memory.watching import allocator_peak
from peft import LoraConfig, VBLoRAConfig, get_peft_model
from support import assert_same, gradients, relative_error, with_sgd
from transformers import GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import halfstep
from halfstep.integrations.transformers import prepare_trainer

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def trainer_for(model, folder, kind=Trainer, **settings):
    settings = {
        "max_steps": STEPS,
        "gradient_accumulation_steps": 2,
        "learning_rate": RATE,
        "max_grad_norm": 0.5,
        "save_steps": STEPS // 2,
        "logging_steps": 1,
        **settings,
    }
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=BATCH, use_cpu=True, disable_tqdm=True, **settings
    )
    data = [{"input_ids": row, "labels": row} for row in texts(2 * STEPS * BATCH)]
    return kind(model, arguments, train_dataset=data)


def train(model, folder, precision, resume=None, settings=None, **options):
    trainer = trainer_for(model, folder, **settings or {})
    scaler = halfstep.LossScaler(init_scale=64, growth_interval=5, enabled="fp16" in precision)
    run = prepare_trainer(trainer, precision=precision, scaler=scaler, **options)
    trainer.train(resume and str(resume / f"checkpoint-{STEPS // 2}"))
    return trainer, run


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    trainer = trainer_for(gpt(), tmp_path_factory.mktemp("stock"))
    trainer.train()
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "options", "checkpoints", "arithmetic"),
    [("bf16", {"state": "compact", "memory": "min"}, True, "native"), ("fp16", {}, False, "wide")],
    indirect=["arithmetic"],
)
def test_it_learns_as_in_fp32_resumes_and_saves_masters(
    precision, options, checkpoints, arithmetic, stock, tmp_path, record_property
):
    models = [gpt(0), gpt(1)]
    for model in models if checkpoints else ():
        model.activation_checkpointing_enable()
    trainer, run = train(models[0], tmp_path, precision, **options)
    ratio = final_loss(run.export()) / final_loss(stock.model.state_dict())
    record_property("loss ratio", ratio)
    assert ratio == pytest.approx(1, abs=0.01)
    norms = [each.state.log_history[0]["grad_norm"] for each in (trainer, stock)]
    assert norms[0] == pytest.approx(norms[1], rel=0.02)

    _, resumed = train(models[1], tmp_path / "again", precision, tmp_path, **options)
    assert_same(resumed.export(), run.export())
    assert resumed.scaler.state_dict() == run.scaler.state_dict()
    trainer.save_model(tmp_path / "final")
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path / "final").state_dict(), run.export())


@pytest.mark.slow
def test_a_run_in_fp16_is_resumed_in_bf16(stock, tmp_path):
    train(gpt(0), tmp_path, "fp16")
    _, run = train(gpt(1), tmp_path / "again", "bf16", tmp_path)
    assert final_loss(run.export()) == pytest.approx(final_loss(stock.model.state_dict()), rel=0.01)


@pytest.mark.slow
def test_the_peak_is_the_bare_loops(tmp_path, record_property):
    settings = {"max_steps": 2, "gradient_accumulation_steps": 1, "save_strategy": "no"}
    model = gpt(width=256)
    peak = allocator_peak(lambda: train(model, tmp_path, "bf16", settings=settings))
    record_property("peak ratio", ratio := peak / bare_peak(precision="bf16"))
    assert ratio < 1.1


def test_skipped_steps_hold_the_schedule(tmp_path):
    trainer = trainer_for(gpt(), tmp_path, max_steps=4)
    run = prepare_trainer(trainer, precision="fp16", scaler=halfstep.LossScaler(init_scale=2**40))
    trainer.train()
    assert (trainer.lr_scheduler.last_epoch, run.scaler.get_scale()) == (0, 2**36)


class StepsAPart(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.transformer.h.parameters(), RATE)
        return self.optimizer


class ClipsByItself(Trainer):
    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        self.accelerator.clip_grad_value_(model.transformer.wpe.parameters(), 1e-3)
        self.accelerator.clip_grad_norm_(model.transformer.h.parameters(), 0.01, math.inf)
        self.log({"own": self.accelerator.clip_grad_norm_(model.parameters(), 0.4).item()})
        return loss


class ReadsClipped(Trainer):
    class Doubling(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            model.transformer.wte.weight.grad.mul_(2)

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs, callbacks=[self.Doubling()])


@pytest.mark.parametrize("kind", [StepsAPart, ClipsByItself, ReadsClipped])
def test_clipping_is_that_of_stock(kind, tmp_path):
    settings = {"kind": kind, "max_steps": 2, "optim": "sgd", "save_strategy": "no"}
    plain = trainer_for(gpt(), tmp_path, **settings)
    plain.train()
    trainer, run = train(gpt(), tmp_path, "fp16", settings=settings)
    for name in ("own", "grad_norm"):
        ours, theirs = (
            [e[name] for e in t.state.log_history if name in e] for t in (trainer, plain)
        )
        assert ours == pytest.approx(theirs, rel=5e-3)
    start, ends = gpt().state_dict(), (run.export(), plain.model.state_dict())
    assert relative_error(*({k: end[k] - start[k] for k in start} for end in ends)) < 0.01


def lora():
    return get_peft_model(gpt(dropout=0.1), LoraConfig(target_modules=["c_attn"]))


@pytest.mark.slow
def test_lora_keeps_no_masters_for_the_base_and_resumes(tmp_path, record_property):
    plain = trainer_for(lora(), tmp_path / "stock")
    expected = plain.train().training_loss
    trainer, run = train(model := lora(), tmp_path, "bf16")
    ratio = trainer.state.log_history[-1]["train_loss"] / expected
    record_property("loss ratio", ratio)
    assert ratio == pytest.approx(1, abs=0.01)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert run.state_dict()["masters"] == trained
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    ours, theirs = ({n: w[n] for n in trained} for w in (run.export(), plain.model.state_dict()))
    assert relative_error(ours, theirs) < 0.1
    assert_same(train(lora(), tmp_path / "again", "bf16", tmp_path)[1].export(), run.export())


def test_wrong_set_ups_are_refused(tmp_path):
    trainer = trainer_for(gpt(), tmp_path, bf16_full_eval=True)
    with pytest.raises(ValueError, match=r"bf16_full_eval=True.*prepare_trainer\(trainer"):
        prepare_trainer(trainer)
    assert trainer.model.dtype is torch.float32
    with pytest.raises(ValueError, match="model= instead"):
        prepare_trainer(Trainer(args=trainer_for(gpt(), tmp_path).args, model_init=lambda: gpt()))


def test_the_accelerate_recipe_is_the_bare_loop():
    from accelerate import Accelerator

    def weights_after(accelerator):
        model = gpt()
        run = halfstep.prepare(model, torch.optim.AdamW(model.parameters()), precision="bf16")
        model = accelerator.prepare(model) if accelerator else model
        for tokens in texts(2 * BATCH).split(BATCH):
            run.backward(loss_on(model, tokens))
            run.step()
        return run.export()

    assert_same(weights_after(Accelerator(cpu=True)), weights_after(None))


def test_vb_lora_chooses_the_vectors_that_fp32_does_and_merges():
    config = VBLoRAConfig(vector_length=8, target_modules=["q_proj", "v_proj", "up_proj"])
    stock = get_peft_model(llama(), config)
    model, tokens = copy.deepcopy(stock), torch.randint(96, (4, 32))
    run = with_sgd(model, "bf16")
    stock(tokens, labels=tokens).loss.backward()
    run.backward(model(tokens, labels=tokens).loss)
    ours, theirs = gradients(model), gradients(stock)
    assert all(torch.equal(ours[name] != 0, theirs[name] != 0) for name in ours if "logits" in name)
    assert relative_error(ours, theirs) < 0.03
    assert relative_error(model.merge_and_unload()(tokens).logits, stock(tokens).logits) < 0.03


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # as the graph breaks
@pytest.mark.parametrize("compiled", [False, True])
def test_a_weight_that_lora_parametrizes_stays_in_16_bits_until_it_is_written(compiled):
    config = LoraConfig(target_modules=[], target_parameters=["up_proj.weight"])
    model, tokens = get_peft_model(llama(), config), torch.randint(96, (2, 8))
    weight = model.model.model.layers[0].mlp.up_proj.base_layer.weight
    run = with_sgd(model, "bf16")
    call = torch.compile(model, backend="eager") if compiled else model

    def train(decay=None):
        for _ in range(8):
            run.backward(call(tokens, labels=tokens).loss)
            run.step()
            if decay:
                weight.mul_(decay)

    train()
    assert weight.dtype is torch.bfloat16
    with pytest.warns(UserWarning, match="has written to.*up_proj"):
        train(decay=0.999)  # too little to change a value
    assert weight.dtype is torch.float32
