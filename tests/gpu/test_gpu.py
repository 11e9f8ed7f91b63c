"""Run with `make test-gpu`. These need a CUDA GPU with flash attention, and no network."""

import gc

import pytest
import torch
from torch._dynamo.utils import counters

from mlmkit import load_recipe, train
from mlmkit.model.fast import ForwardPath
from mlmkit.model.fast.attention import flash_attention, grouped_attention
from mlmkit.model.fast.batch import Segments
from mlmkit.model.fast.memory import Workload, estimate_tokens, shrink_to_fit
from mlmkit.training.update import Updater
from tests.models import PACKED, chosen, our_loss, some_examples, stock_loss, tiny_model, tuned, with_gradients
from tests.runs import At, curve, stop_at
from tests.window_kernels import largest_error

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0), reason="needs an Ampere or later GPU"
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", PACKED)
def test_the_tuned_path_is_as_close_to_fp32_as_the_stock_one(kind, dtype, small_tokenizer):
    model, examples = tiny_model(kind, small_tokenizer).cuda(), some_examples(small_tokenizer)
    lm = chosen(model, small_tokenizer, dtype)
    assert lm.tuning.path is ForwardPath.PACKED
    exact = with_gradients(stock_loss(model, examples, small_tokenizer.pad_token_id), model)
    with torch.autocast("cuda", dtype):
        loss = stock_loss(model, examples, small_tokenizer.pad_token_id)
    stock, ours = with_gradients(loss, model), with_gradients(our_loss(lm, examples), lm)
    assert (ours - exact).norm() < 3 * (stock - exact).norm()


@pytest.mark.parametrize("window", [None, 3])
def test_the_kernel_honours_the_window_and_dropout(window):
    torch.manual_seed(0)
    copies, length = 4000, 10
    q, k, v = torch.randn(3, length, 2, 16, device="cuda").bfloat16().repeat(1, copies, 1, 1)
    segments = Segments(torch.arange(copies + 1, dtype=torch.int32, device="cuda") * length, length)
    plain, dropped = (flash_attention(q, k, v, segments, segments, 0.25, p, window).float() for p in (0.0, 0.2))
    exact = grouped_attention(q.float(), k.float(), v.float(), segments, segments, 0.25, 0.0, window)
    torch.testing.assert_close(plain, exact, atol=0.03, rtol=0)
    assert (plain - dropped).abs().mean() > 0.05
    torch.testing.assert_close(dropped.view(copies, length, 2, 16).mean(0), exact[:length], atol=0.07, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("lengths", "window", "size"), [([1024, 1, 64, 7, 517], 64, 64), ([130, 65], 3, 16), ([300, 1, 129], None, 64)]
)
def test_the_window_kernels_are_dense_attention(lengths, window, size, dtype):
    assert largest_error(lengths, window, size, dtype, "cuda") < 0.01


@pytest.mark.parametrize("compiled", [False, True])
def test_activation_checkpointing_replays_the_dropout(compiled, small_tokenizer):
    torch.compiler.reset()
    model, results = tiny_model("bert", small_tokenizer).cuda(), []
    for checkpointed, seed in ((False, 1), (True, 1), (True, 2)):
        lm = tuned(model, small_tokenizer, dtype=torch.bfloat16, checkpointed=checkpointed, compiled=compiled).train()
        torch.manual_seed(seed)
        results.append(with_gradients(our_loss(lm, some_examples(small_tokenizer)), lm))
    kept, replayed, redrawn = results
    assert (replayed - kept).norm() < 0.1 * (redrawn - kept).norm()


def test_fp32_takes_padded_batches(tiny):
    assert train(tiny("run", "training.precision=fp32"))["path"] == "padded"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_resumed_run_follows_the_uninterrupted_one(precision, tiny):
    whole, broken = (tiny(name, f"training.precision={precision}") for name in ("whole", "broken"))
    train(whole)
    train(broken, observer=stop_at(5, broken))
    assert train(broken)["path"] == "packed"
    assert curve(broken.output_dir) == pytest.approx(curve(whole.output_dir), abs=2e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_update_never_waits_for_the_gpu(optimizer, tiny, monkeypatch):
    update = Updater.__call__

    def watched(self, step, *arguments):
        torch.cuda.set_sync_debug_mode("error" if step.number > 1 else "default")
        try:
            return update(self, step, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Updater, "__call__", watched)
    assert train(tiny("run", f"optimizer.name={optimizer}", "training.precision=bf16"))["finished"]


def test_a_base_sized_layer_does_not_recompile_for_any_batch(small_tokenizer):
    torch.compiler.reset()
    model = tiny_model("bert", small_tokenizer, hidden_size=768, num_attention_heads=12, initializer_range=0.02).cuda()
    lm = tuned(model, small_tokenizer, dtype=torch.bfloat16, compiled=True).train()
    graphs = []
    for sequences in (200, 3, 40, 600):
        our_loss(lm, some_examples(small_tokenizer, [61] * sequences)).backward()
        graphs.append(counters["stats"]["unique_graphs"])
    assert len(set(graphs)) == 1


def test_a_compiled_run_learns_and_does_not_recompile(tmp_path, caplog):
    torch.compiler.reset()
    graphs = []
    recipe = load_recipe("quickstart", {"output_dir": str(tmp_path), "training.compile": True})
    results = train(recipe, observer=At(1, lambda: graphs.append(counters["stats"]["unique_graphs"])))
    assert "Taking the" not in caplog.text and results["path"] == "packed"
    assert 0 < graphs[0] == counters["stats"]["unique_graphs"]
    assert results["eval_loss"] < results["unigram_entropy"] - 1.5


@pytest.mark.parametrize("max_length", [8, 32, 64])
def test_a_micro_batch_that_does_not_fit_is_shrunk(max_length, small_tokenizer, request):
    model = tiny_model("bert", small_tokenizer, hidden_size=768, num_attention_heads=12, intermediate_size=3072).cuda()
    lm, workload = tuned(model, small_tokenizer, dtype=torch.bfloat16), Workload(small_tokenizer, max_length, 0.2)
    tokens = estimate_tokens(lm, workload)
    # The trial keeps a twentieth of the card spare, which leaves it a gigabyte beside what earlier tests still hold.
    gc.collect()
    torch.cuda.empty_cache()
    allowed = 2**30 + torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction(0.05 + allowed / torch.cuda.mem_get_info()[1])
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    assert max_length < shrink_to_fit(lm, workload, tokens, 10**6) < tokens


@pytest.mark.parametrize("kind", ["deberta", "deberta-v2", "mpnet"])
def test_padded_types_train_in_the_default_precision(kind, tiny):
    assert train(tiny("run", f"model.type={kind}", "training.precision=auto"))["finished"]
