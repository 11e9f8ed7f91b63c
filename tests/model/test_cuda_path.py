"""What can be known of the CUDA path without a GPU: its code runs here on a stand-in for the one kernel."""

import dataclasses
import sys
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from mlmkit.model.fast import ForwardPath, Tuning, add_options, attention, encoder, masked_lm
from mlmkit.model.fast.attention import flash_attention
from mlmkit.model.fast.batch import Segments
from mlmkit.model.fast.compiling import compiled
from mlmkit.model.fast.memory import Workload, shrink_to_fit
from mlmkit.recipe.schema import Optimizer
from mlmkit.training.feed import Step
from mlmkit.training.ranks import Ranks
from mlmkit.training.update import Updater
from tests.models import PACKED, error_against_stock, our_loss, ours_and_stock, some_examples, tiny_model, tuned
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


@pytest.fixture
def as_on_a_gpu(kernel_calls, monkeypatch, small_tokenizer):
    """Tunes a model with none of the CPU's replacements."""
    monkeypatch.setitem(attention.KERNELS, "cpu", flash_attention)
    monkeypatch.setattr(encoder.Encoder, "_tune_for_cpu", lambda self: None)
    monkeypatch.setattr(masked_lm, "_sparse_lookup", torch.nn.Embedding.forward)
    monkeypatch.setattr("mlmkit.model.fast.linear.is_rerouted", lambda device, dtype: False)
    kernel_calls.clear()

    def tune(model, **options):
        lm = tuned(model, small_tokenizer, **options)
        lm.layout = dataclasses.replace(lm.layout, multiple=64)
        return lm

    return tune


@pytest.mark.parametrize("kind", PACKED)
def test_it_equals_the_stock_model(kind, small_tokenizer, kernel_calls, as_on_a_gpu):
    model = tiny_model(kind, small_tokenizer)
    assert error_against_stock(as_on_a_gpu(model), model, small_tokenizer) < 1e-4
    assert len(kernel_calls) == model.config.num_hidden_layers
    half, stock = ours_and_stock(as_on_a_gpu(model, dtype=torch.bfloat16), model, small_tokenizer)
    assert (half - stock).norm() / stock[1:].norm() < 0.1


def test_the_kernel_gets_the_models_dropout(small_tokenizer, kernel_calls, as_on_a_gpu):
    lm = as_on_a_gpu(tiny_model("bert", small_tokenizer, attention_probs_dropout_prob=0.25))
    for training in (True, False):
        our_loss(lm.train(training), some_examples(small_tokenizer))
    assert kernel_calls == [0.25, 0.25, 0, 0]


@pytest.mark.parametrize(("kind", "checkpointed"), [("roberta", True), ("modernbert", False)])
def test_it_compiles_without_breaks_and_never_again(kind, checkpointed, small_tokenizer, as_on_a_gpu, monkeypatch):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(encoder, "compiled", partial(compiled, backend=counter, fullgraph=True))
    lm, graphs = as_on_a_gpu(tiny_model(kind, small_tokenizer), dtype=torch.bfloat16), []

    def warm_up():
        # As many bounds as a head has coordinates.
        shrink_to_fit(lm, Workload(small_tokenizer, 16, 0.3), 15 * 16, 15)
        graphs.append(counter.frame_count)

    add_options(lm, small_tokenizer, 64, warm_up, checkpointed=checkpointed, compiled=True)
    assert lm.tuning == Tuning(ForwardPath.PACKED, torch.bfloat16, checkpointed, compiled=True)
    for lengths in ([64] * 8, [64, 3], [5] * 90, [33, 31, 30, 64, 7]):
        with lm.same_weights():
            our_loss(lm.train(), some_examples(small_tokenizer, lengths)).backward()
            lm.eval().predict(lm.layout(some_examples(small_tokenizer, lengths)))
    # So the probe, too, ran the graphs that were built for a real batch.
    assert [counter.frame_count] == graphs and counter.frame_count > lm.model.config.num_hidden_layers


def test_the_window_kernels_are_dense_attention_in_tritons_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    output = finish(start(sys.executable, "-m", "tests.window_kernels"))
    assert 0 < float(output.rpartition("largest error: ")[2].split()[0]) < 2e-3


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


@pytest.mark.parametrize("path", [ForwardPath.PACKED, ForwardPath.SPARSE])
@pytest.mark.parametrize("kind", PACKED)
def test_an_update_reads_no_value_back(kind, path, small_tokenizer, as_on_a_gpu):
    lm = as_on_a_gpu(tiny_model(kind, small_tokenizer), path=path, dtype=torch.bfloat16)
    batches = [lm.layout(some_examples(small_tokenizer, lengths)) for lengths in ([40, 9, 2], [16, 16])]
    with Ranks() as ranks, Reads() as reads:
        loss, _ = Updater(lm, Optimizer(name="muon"), ranks, seed=0)(Step(1, batches, 20, 83), 20, 1e-3)
        assert not reads.operators
        assert loss.item() > 0 and len(reads.operators) == 1


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build of torch cannot index fake CUDA tensors")
@pytest.mark.parametrize(("kind", "layer_count"), [("bert", 2), ("roberta", 2), ("modernbert", 3)])
def test_the_whole_forward_pass_traces_on_fake_cuda_tensors(kind, layer_count, small_tokenizer_folder):
    output = finish(start(sys.executable, "-m", "tests.fake_cuda", kind, small_tokenizer_folder))
    assert f"a torch.float32 loss on cuda:0, through {layer_count} graphs with a packed kernel" in output


def test_the_kernel_call_traces_on_fake_cuda_tensors():
    with FakeTensorMode():
        q, k, v = (torch.empty(128, 4, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3))
        segments = Segments(torch.empty(4, device="cuda", dtype=torch.int32), 100)
        out = torch.compile(flash_attention, backend="eager", fullgraph=True)(
            q, k, v, segments, segments, 0.125, 0.1, 64
        )
    assert (out.shape, out.dtype, out.device.type) == (q.shape, torch.bfloat16, "cuda")
