"""Under torch.compile a head leaves the graph and is deferred, unless a break would do harm."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from logits.heads import CLASSES, NEVER_WHOLE, WIDTH, Language, shrink, tokens, verdict
from support import Calls, gradients, relative_error, true_gradients, with_sgd
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from halfstep.ops.deferred import Deferred

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor"),
]


@pytest.fixture
def backend(monkeypatch):
    shrink(monkeypatch)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


def loss_of(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def test_tied_and_capped_logits_for_all_shapes(backend):
    def forward(model, ids):
        logits = (model.mix(model.table(ids)) @ model.table.weight.T / 5).tanh() * 5
        return loss_of(logits, ids), logits

    model = Calls(forward, table=nn.Embedding(CLASSES, WIDTH), mix=nn.Linear(WIDTH, WIDTH))
    exact = copy.deepcopy(model).double()
    run, call, graphs = with_sgd(model, "bf16"), torch.compile(model, backend=backend), []
    for length in range(14, 18):
        ids = tokens(length, (3, length))
        exact.zero_grad()
        exact(ids)[0].backward()
        loss, logits = call(ids)
        assert relative_error(true_gradients(run, model, loss), gradients(exact)) < 0.02
        graphs.append(backend.frame_count)
    assert 0 < graphs[1] == graphs[-1] and verdict(run) == NEVER_WHOLE
    run.backward(call(ids)[0])
    run.step()
    assert relative_error(logits.data, exact(ids)[1]) < 0.01


@contextmanager
def plain_context():
    yield


def wrapped(model, ids):
    with plain_context():
        return model.body(ids)


def after_work_in_a_context(model, ids):
    with plain_context():
        hidden = model.body.mix(model.body.tokens(ids))
        return model.body.head(hidden)


def in_a_loop(model, x):
    for layer in (model.body.tokens, model.body.mix, model.body.head):
        x = layer(x)
    return x


@pytest.mark.parametrize(
    ("forward", "fullgraph", "defers"),
    [
        (wrapped, False, True),
        (wrapped, True, False),
        (after_work_in_a_context, False, False),
        (in_a_loop, False, False),
    ],
)
def test_the_rest_of_the_model_stays_one_graph(forward, fullgraph, defers, backend):
    model, ids = Calls(forward, body=Language()), tokens()
    exact = copy.deepcopy(model).double()
    loss_of(exact(ids), ids).backward()
    run = with_sgd(model, "bf16")
    logits = torch.compile(model, backend=backend, fullgraph=fullgraph)(ids)
    assert isinstance(logits, Deferred) is defers and logits.dtype is torch.float32
    assert relative_error(true_gradients(run, model, loss_of(logits, ids)), gradients(exact)) < 0.02
    assert backend.frame_count == 1


@pytest.mark.parametrize("memory", ["min", "1GiB"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_region_does_not_make_the_logits_real(memory, nested, backend):
    model, ids = Calls(wrapped, body=Language()) if nested else Language(), tokens()
    exact = copy.deepcopy(model).double()
    loss_of(exact(ids), ids).backward()
    run = with_sgd(model, "bf16", memory=memory)
    logits = torch.compile(model, backend=backend)(ids)
    assert relative_error(true_gradients(run, model, loss_of(logits, ids)), gradients(exact)) < 0.02
    assert verdict(run) == NEVER_WHOLE and backend.frame_count == 1
    assert run.report().peak_is_partial


def test_a_stock_sequence_stays_one_graph(backend):
    body = Language()
    model = nn.Sequential(body.tokens, body.mix, body.head)
    with_sgd(model, "bf16")
    assert type(torch.compile(model, backend=backend)(tokens())) is torch.Tensor
    assert backend.frame_count == 1


@pytest.mark.long
@pytest.mark.parametrize("adapted", [False, True])
def test_an_unedited_llama_within_a_budget(adapted, backend):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=CLASSES, num_hidden_layers=2, **sizes))
    if adapted:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
        model = get_peft_model(model, config)
    plain, ids = copy.deepcopy(model), tokens()
    (expected := plain(input_ids=ids, labels=ids)).loss.backward()
    run = with_sgd(model, "bf16", memory="1GiB")
    output = torch.compile(model, backend=backend)(input_ids=ids, labels=ids)
    assert relative_error(true_gradients(run, model, output.loss), gradients(plain)) < 0.02
    assert verdict(run) == NEVER_WHOLE
    assert relative_error(output.logits.data, expected.logits) < 0.02
    nodes = [str(node.target) for node in backend.graphs[0].graph.nodes]
    assert nodes.count("tag_activation_checkpoint") >= 2


def test_compiled_code_edits_and_hooks_deferred_logits(backend):
    def edit(logits, ids):
        logits /= 2
        logits *= 3
        logits -= float(logits.detach()[0, 0, 0])
        logits.register_hook(lambda grad: grad * 3)
        return loss_of(logits, ids)

    model, ids = nn.Sequential(nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)), tokens(0)
    exact, run = copy.deepcopy(model).double(), with_sgd(model, "bf16")
    edit(exact(ids), ids).backward()
    logits = model(ids)
    assert isinstance(logits, Deferred)
    run.backward(torch.compile(edit, backend=backend)(logits, ids))
    assert relative_error(gradients(model), gradients(exact)) < 0.02
