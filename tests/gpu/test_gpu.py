"""Run with `make test-gpu`. These need a CUDA GPU with flash attention, and no network."""

import pytest
import torch
from torch._dynamo.utils import counters

from mlmkit import load_recipe, train
from mlmkit.model import Path, choose_path
from mlmkit.model.attention import flash_attention, grouped_attention
from mlmkit.model.batch import Spans
from mlmkit.model.compiling import layer_compiler
from mlmkit.training.update import Updater
from tests.models import PACKED, our_loss, some_examples, stock_loss, tiny_model, with_gradients
from tests.runs import At, curve, stop_at

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0), reason="needs an Ampere or later GPU"
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", PACKED)
def test_the_tuned_path_is_as_close_to_fp32_as_the_stock_one(kind, dtype, small_tokenizer):
    model, examples = tiny_model(kind, small_tokenizer).cuda(), some_examples(small_tokenizer)
    lm = choose_path(model, small_tokenizer, dtype, 64).eval()
    assert lm.path is Path.PACKED
    exact = with_gradients(stock_loss(model, examples, small_tokenizer.pad_token_id), model)
    with torch.autocast("cuda", dtype):
        loss = stock_loss(model, examples, small_tokenizer.pad_token_id)
    stock, ours = with_gradients(loss, model), with_gradients(our_loss(lm, examples), model)
    assert (ours - exact).norm() < 3 * (stock - exact).norm()


@pytest.mark.parametrize("reach", [None, 3])
def test_the_kernel_honours_the_window_and_dropout(reach):
    torch.manual_seed(0)
    copies, length = 4000, 10
    q, k, v = torch.randn(3, length, 2, 16, device="cuda").bfloat16().repeat(1, copies, 1, 1)
    spans = Spans(torch.arange(copies + 1, dtype=torch.int32, device="cuda") * length, length)
    plain, dropped = (flash_attention(q, k, v, spans, spans, 0.25, p, reach).float() for p in (0.0, 0.2))
    exact = grouped_attention(q.float(), k.float(), v.float(), spans, spans, 0.25, 0.0, reach)
    torch.testing.assert_close(plain, exact, atol=0.03, rtol=0)
    assert (plain - dropped).abs().mean() > 0.05
    torch.testing.assert_close(dropped.view(copies, length, 2, 16).mean(0), exact[:length], atol=0.07, rtol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_activation_checkpointing_replays_the_dropout(compiled, small_tokenizer):
    torch.compiler.reset()
    model, results = tiny_model("bert", small_tokenizer).cuda(), []
    lm = choose_path(model, small_tokenizer, torch.bfloat16, 64).train()
    for checkpointed, seed in ((False, 1), (True, 1), (True, 2)):
        lm.wrap_layers(checkpointed, layer_compiler() if compiled else None)
        torch.manual_seed(seed)
        results.append(with_gradients(our_loss(lm, some_examples(small_tokenizer)), model))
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
    assert train(tiny("run", f"optimizer.name={optimizer}"))["finished"]


def test_a_base_sized_layer_does_not_recompile_for_any_batch(small_tokenizer):
    torch.compiler.reset()
    model = tiny_model("bert", small_tokenizer, hidden_size=768, num_attention_heads=12, initializer_range=0.02).cuda()
    lm = choose_path(model, small_tokenizer, torch.bfloat16, 64).train()
    lm.wrap_layers(False, layer_compiler(fullgraph=True))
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
    assert "without torch.compile" not in caplog.text and results["path"] == "packed"
    assert 0 < graphs[0] == counters["stats"]["unique_graphs"]
    assert results["eval_loss"] < results["unigram_entropy"] - 1.5
