"""Whole models. On a real GPU they reach cuDNN, fused attention, Inductor and NCCL."""

import copy
import gc

import pytest
import simulated
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import Calls, compute_dtype, gradients, prepare, relative_error, true_gradients
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import halfstep

transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.long,
    # The compiler provokes these itself.
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor", "ignore:TensorFloat32"),
]

WORDS = 32768  # so many that the logits are deferred
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}


def language_model(kind, padded=False, head=transformers.AutoModelForCausalLM, **settings):
    config = transformers.AutoConfig.for_model(kind, vocab_size=WORDS, use_cache=False, **settings)
    tokens = torch.randint(3, WORDS, (8, 256))
    mask = torch.arange(256) < torch.randint(64, 257, (8, 1)) if padded else None
    labels = tokens.masked_fill(~mask, -100) if padded else tokens
    return head.from_config(config), lambda m: m(tokens, attention_mask=mask, labels=labels).loss


def llama(dropout, padded=False, **settings):
    settings = {"num_hidden_layers": 4, "num_key_value_heads": 2, **SIZES, **settings}
    return language_model("llama", padded, attention_dropout=dropout, **settings)


def gpt2(dropout):
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    return language_model("gpt2", n_embd=256, n_head=4, n_layer=4, **rates)


def bert(dropout):
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
    head = transformers.AutoModelForMaskedLM
    return language_model("bert", True, head, num_hidden_layers=4, **SIZES, **rates)


def t5(dropout):
    sizes = {"d_model": 256, "d_ff": 512, "num_layers": 3, "decoder_start_token_id": 0}
    head = transformers.AutoModelForSeq2SeqLM
    return language_model("t5", True, head, dropout_rate=dropout, **sizes)


def lora(dropout):
    peft = pytest.importorskip("peft")
    model, loss = llama(0.0)
    config = peft.LoraConfig(
        target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False
    )
    return peft.inject_adapter_in_model(config, model), loss


def convolutions(dropout, layout=torch.contiguous_format):
    def block():
        mixing = nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.SiLU(True)
        body = nn.Sequential(*mixing, nn.Dropout2d(dropout), nn.Conv2d(32, 32, 3, 1, 1, groups=32))
        return Calls(lambda m, x: x + m.body(x), body=body)

    blocks = nn.Sequential(*(block() for _ in range(6)))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), blocks, *head).to(memory_format=layout)
    images, classes = torch.randn(32, 3, 64, 64), torch.randint(10, (32,))
    return model, lambda m: F.cross_entropy(m(images).float(), classes)


def recurrent(dropout, kind=nn.LSTM):
    def block():
        return Calls(lambda m, x: x + m.core(x)[0], core=kind(128, 128, 2, dropout=dropout))

    blocks = nn.Sequential(*(block() for _ in range(4)))
    model = nn.Sequential(nn.Embedding(256, 128), blocks, nn.Linear(128, 256))
    tokens = torch.randint(256, (65, 64))
    return model, lambda m: F.cross_entropy(m(tokens[:-1]).flatten(0, 1), tokens[1:].flatten())


def encoder(dropout):
    layer = nn.TransformerEncoderLayer(256, 4, 512, dropout, "gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    x, y = torch.randn(2, 8, 256, 256)
    padding = torch.arange(256) >= torch.randint(64, 257, (8, 1))
    return model, lambda m: F.mse_loss(m(x, src_key_padding_mask=padding), y)


MODELS = {
    **{each.__name__: each for each in (llama, gpt2, bert, t5, lora, convolutions, encoder)},
    "padded": lambda dropout: llama(dropout, padded=True, tie_word_embeddings=True),
    "eager": lambda dropout: llama(dropout, attn_implementation="eager"),
    "channels_last": lambda dropout: convolutions(dropout, torch.channels_last),
    "lstm": recurrent,
    "gru": lambda dropout: recurrent(dropout, nn.GRU),
}


def build(name, dropout=0.0):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, loss = MODELS[name](dropout)
    return model.train(), loss


def start(model, precision="bf16", **options):
    weights = [each for each in model.parameters() if each.requires_grad]
    if precision.startswith("fp16"):
        options["scaler"] = halfstep.LossScaler(init_scale=4096.0)
    return prepare(model, torch.optim.AdamW(weights, 1e-4), precision, **options)


def stock_gradients(model, loss, dtype=None):
    model = copy.deepcopy(model).cuda()  # the move joins a recurrent layer's weights again
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            found = loss(model)
        (found * 4096).backward()
    return {name: gradient / 4096 for name, gradient in gradients(model).items()}


def assert_as_close_as_autocast(name, precision="bf16", wrap=lambda model: model, **options):
    model, loss = build(name)
    exact = stock_gradients(model, loss)
    allowed = 2 * relative_error(stock_gradients(model, loss, compute_dtype(precision)), exact)
    run = start(model, precision, **options)
    wrapped = wrap(model)
    for _ in range(3):  # later passes take shortcuts
        assert relative_error(true_gradients(run, model, loss(wrapped)), exact) < allowed


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed", "fp16"])
@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_about_as_close_to_fp32_as_those_of_autocast(name, precision):
    assert_as_close_as_autocast(name, precision)


def trained(name, dropout, memory):
    """The gradients of four passes, and their peak."""
    gc.collect()
    with simulated.counting() as counted:
        model, loss = build(name, dropout)
        run, found = start(model, memory=memory), []
        for _ in range(4):
            run.backward(loss(model))
            found += [each.grad.cpu() for each in model.parameters() if each.grad is not None]
            model.zero_grad()
    return found, counted.peak


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("name", MODELS)
def test_recomputing_saves_memory_and_keeps_the_gradients(name, dropout):
    (found, least), (expected, most) = trained(name, dropout, "min"), trained(name, dropout, None)
    assert relative_error(found, expected) < 5e-3  # some backward kernels add in no fixed order
    assert least < most


@pytest.mark.real_gpu
@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_each_attention_kernel_draws_the_same_dropout_in_a_replay(backend):
    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        (found, least), (expected, most) = trained("gpt2", 0.2, "min"), trained("gpt2", 0.2, None)
    assert relative_error(found, expected) < 5e-3 and least < most


@pytest.mark.parametrize("name", ["llama", "gpt2", "eager", "convolutions", "lstm", "encoder"])
def test_a_budget_holds(name):
    def peak(memory):
        gc.collect()
        with simulated.counting() as counted:
            model, loss = build(name)
            run = start(model, memory=memory)
            for _ in range(5):
                run.backward(loss(model))
                run.step()
        return counted.peak

    most, least = peak(None), peak("min")
    limit = (most + least) // 2
    assert peak(limit) <= 1.05 * limit < most


@pytest.mark.real_gpu
@pytest.mark.parametrize("options", [{}, {"memory": "min"}, {"memory": "2GiB"}], ids=str)
def test_a_compiled_model(options):
    torch.compiler.reset()
    assert_as_close_as_autocast("llama", wrap=torch.compile, **options)


@pytest.fixture
def nccl(tmp_path):
    """One rank, since NCCL gives each a GPU of its own."""
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    for each in (*model.model.layers, model):
        fully_shard(each)
    return model


def changes(after, before):
    return {name: value - before[name] for name, value in after.items()}


def on_host(model):
    return {name: value.cpu() for name, value in model.state_dict().items()}


@pytest.mark.real_gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_rank_learns_what_a_plain_run_does(nccl, kind, precision, tmp_path):
    def learned(kind):
        model, loss = build("llama")
        before = on_host(model)
        model = sharded(model) if kind == "fsdp" else model
        run = start(model, precision, memory="min", clip_norm=1.0)
        model = nn.parallel.DistributedDataParallel(model) if kind == "ddp" else model
        for _ in range(3):
            run.backward(loss(model))
            assert run.step().applied
            run.save(tmp_path / kind)
            run.load(tmp_path / kind)
        return changes(run.export(), before)

    assert relative_error(learned(kind), learned("plain")) < 0.05


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::UserWarning:torch")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("library", ["accelerate", "lightning"])
def test_a_trainer_learns_what_it_does_in_fp32(library, precision, tmp_path):
    pytest.importorskip(library)
    if library == "accelerate" and torch.cuda.device_count() > 1:
        pytest.skip("transformers' trainer would use all the GPUs in this process")
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(WORDS, (16, 64))]

    def with_transformers(model, optimizer, precision):
        from halfstep.integrations.transformers import prepare_trainer

        settings = {"num_train_epochs": 2, "save_strategy": "no", "report_to": "none"}
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, optimizers=(optimizer, None)
        )
        run = precision and prepare_trainer(trainer, precision=precision, **options())
        trainer.train()
        return run and run.detach()

    def with_lightning(model, optimizer, precision):
        import lightning

        from halfstep.integrations.lightning import TrainerPrecision

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                return self.model(**batch).loss

            def configure_optimizers(self):
                return optimizer

        module, plugins = Module(), [TrainerPrecision(precision, **options())] if precision else []
        module.model = model
        settings = {"max_epochs": 2, "devices": 1, "barebones": True, "plugins": plugins}
        lightning.Trainer(**settings).fit(module, torch.utils.data.DataLoader(rows, 8))

    def options():
        scaler = halfstep.LossScaler(init_scale=4096.0, enabled=precision == "fp16")
        return {"memory": "min", "scaler": scaler}

    def learned(precision):
        model, _ = build("llama")
        before = on_host(model)
        fit = with_lightning if library == "lightning" else with_transformers
        fit(model, torch.optim.SGD(model.parameters(), 0.1), precision)
        return changes(on_host(model), before)

    assert relative_error(learned(precision), learned(None)) < 0.05
