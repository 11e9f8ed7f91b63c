"""What can be known of the CUDA path without a GPU: its code runs here on a stand-in for the one kernel."""

import dataclasses
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from mlmkit.model import MaskedLM, Path, layers
from mlmkit.model.attention import FLASH, flash_attention
from mlmkit.model.batch import Spans
from mlmkit.model.compiling import layer_compiler
from mlmkit.recipe.schema import Optimizer
from mlmkit.training.feed import Step
from mlmkit.training.ranks import Ranks
from mlmkit.training.update import Updater
from tests.models import PACKED, our_loss, some_examples, stock_loss, tiny_model, with_gradients
from tests.runs import finish, start


def reference(query, key, value, query_bounds, key_bounds, scale, left, right):
    """The kernel's documented result, and the gradients' ingredients, from one dense masked softmax."""
    sequences = (torch.repeat_interleave(bounds.diff().long()) for bounds in (query_bounds, key_bounds))
    visible = next(sequences)[:, None] == next(sequences)
    if left is not None:
        visible = visible.triu(-left).tril(right)
    scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * scale
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value.float()), weights


@pytest.fixture(scope="module")
def kernel_calls():
    """Registers the stand-in for the CPU, and yields the dropout of each call."""
    calls = []

    def forward(q, k, v, q_bounds, k_bounds, max_q, max_k, dropout, causal, debug, **options):
        assert q.dtype == k.dtype == v.dtype and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        assert q_bounds.dtype == k_bounds.dtype == torch.int32 and not causal
        assert (q_bounds[-1], k_bounds[-1]) == (len(q), len(k))
        assert max_q >= q_bounds.diff().max() and max_k >= k_bounds.diff().max()
        calls.append(dropout)
        window = options.get("window_size_left"), options.get("window_size_right")
        with torch.autocast("cpu", enabled=False):
            out, _ = reference(q, k, v, q_bounds, k_bounds, options["scale"], *window)
        state = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
        return torch.empty_like(q).copy_(out), torch.zeros(q.shape[1], len(q)), *state, q.new_zeros(0)

    def backward(slope, q, k, v, out, lse, q_bounds, k_bounds, *_, scale, **window):
        _, weights = reference(
            q, k, v, q_bounds, k_bounds, scale, *map(window.get, ("window_size_left", "window_size_right"))
        )
        by_weight = torch.einsum("qhd,khd->hqk", slope.float(), v.float())
        by_score = weights * (by_weight - (weights * by_weight).sum(-1, keepdim=True)) * scale
        products = ("hqk,khd->qhd", by_score, k), ("hqk,qhd->khd", by_score, q), ("hqk,qhd->khd", weights, slope)
        slopes = (torch.einsum(rule, left, right.float()) for rule, left, right in products)
        return tuple(torch.empty_like(like).copy_(slope) for like, slope in zip((q, k, v), slopes, strict=True))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def as_on_a_gpu(model, tokenizer, dtype=torch.float32, path=Path.PACKED):
    lm = MaskedLM(model, path, dtype, tokenizer.pad_token_id)
    if path is Path.PACKED:
        lm.network.config._attn_implementation = FLASH
    lm.layout = dataclasses.replace(lm.layout, multiple=64)
    vars(lm.network.get_input_embeddings()).pop("forward", None)  # The CPU's sparse lookup.
    for module in lm.modules():
        if isinstance(module, torch.nn.Dropout):
            module.__class__ = torch.nn.Dropout
    return lm.eval()


@pytest.mark.parametrize("kind", PACKED)
def test_it_equals_the_stock_model(kind, small_tokenizer, kernel_calls):
    model, examples = tiny_model(kind, small_tokenizer), some_examples(small_tokenizer)
    stock = with_gradients(stock_loss(model, examples, small_tokenizer.pad_token_id), model)
    kernel_calls.clear()
    ours = with_gradients(our_loss(as_on_a_gpu(model, small_tokenizer), examples), model)
    assert len(kernel_calls) == model.config.num_hidden_layers
    assert (ours - stock).abs().max() < 1e-4
    half = with_gradients(our_loss(as_on_a_gpu(model, small_tokenizer, torch.bfloat16), examples), model)
    assert (half - stock).norm() / stock[1:].norm() < 0.1


def test_the_kernel_gets_the_models_dropout(small_tokenizer, kernel_calls):
    lm = as_on_a_gpu(tiny_model("bert", small_tokenizer, attention_probs_dropout_prob=0.25), small_tokenizer)
    kernel_calls.clear()
    for training in (True, False):
        our_loss(lm.train(training), some_examples(small_tokenizer))
    assert kernel_calls == [0.25, 0.25, 0, 0]


@pytest.mark.parametrize(("kind", "checkpointed"), [("roberta", True), ("modernbert", False)])
def test_it_compiles_without_breaks_and_never_again(kind, checkpointed, small_tokenizer, kernel_calls):
    torch.compiler.reset()
    lm = as_on_a_gpu(tiny_model(kind, small_tokenizer), small_tokenizer, torch.bfloat16).train()
    counter = CompileCounterWithBackend("aot_eager")
    lm.wrap_layers(checkpointed, layer_compiler(backend=counter, fullgraph=True))
    # With their filler, these have as many bounds as a head has coordinates.
    our_loss(lm, some_examples(small_tokenizer, [9] * 14)).backward()
    graphs = counter.frame_count
    for lengths in ([64] * 8, [64, 3], [5] * 90, [33, 31, 30, 64, 7]):
        our_loss(lm, some_examples(small_tokenizer, lengths)).backward()
    assert counter.frame_count == graphs > len(layers(lm.network))  # No two of these layers share a graph.


class Reads(TorchDispatchMode):
    """Notes the operators that would make the host wait for a GPU: their result, or its shape, is in the data."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            by_positions = operator is torch.ops.aten.index.Tensor and all(
                index is None or index.dtype != torch.bool for index in arguments[1]
            )
            self.operators += [] if by_positions else [operator]
        return operator(*arguments, **(options or {}))


@pytest.mark.parametrize("path", [Path.PACKED, Path.SPARSE])
@pytest.mark.parametrize("kind", PACKED)
def test_an_update_reads_no_value_back(kind, path, small_tokenizer, kernel_calls):
    model = tiny_model(kind, small_tokenizer)
    lm = as_on_a_gpu(model, small_tokenizer, torch.bfloat16, path)
    batches = [lm.layout(some_examples(small_tokenizer, lengths)) for lengths in ([40, 9, 2], [16, 16])]
    with Ranks() as ranks, Reads() as reads:
        loss, _ = Updater(model, lm, Optimizer(name="muon"), ranks, seed=0)(Step(1, batches, 20, 83), 20, 1e-3)
        assert not reads.operators
        assert loss.item() > 0 and len(reads.operators) == 1


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build of torch cannot index fake CUDA tensors")
@pytest.mark.parametrize(("kind", "layer_count"), [("bert", 2), ("roberta", 2), ("modernbert", 3)])
def test_the_whole_forward_pass_traces_on_fake_cuda_tensors(kind, layer_count, small_tokenizer_folder):
    output = finish(start(sys.executable, "-m", "tests.fake_cuda", kind, small_tokenizer_folder))
    assert f"a torch.float32 loss on cuda:0, through {layer_count} graphs with flash attention" in output


def test_the_kernel_call_traces_on_fake_cuda_tensors():
    with FakeTensorMode():
        q, k, v = (torch.empty(128, 4, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3))
        spans = Spans(torch.empty(4, device="cuda", dtype=torch.int32), 100)
        out = torch.compile(flash_attention, backend="eager", fullgraph=True)(q, k, v, spans, spans, 0.125, 0.1, 64)
    assert (out.shape, out.dtype, out.device.type) == (q.shape, torch.bfloat16, "cuda")
