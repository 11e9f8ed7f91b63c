import logging

import pytest
import torch

from mlmkit.model import MaskedLM, Path, attention, choose_path, probe
from mlmkit.model.batch import Spans
from mlmkit.model.dropout import CpuDropout
from mlmkit.model.head import FusedHead
from mlmkit.model.memory import fitting_tokens
from tests.models import LENGTHS, PACKED, our_loss, some_examples, stock_loss, tiny_model, with_gradients


def error_against_stock(lm, model, tokenizer, lengths=LENGTHS):
    examples = some_examples(tokenizer, lengths)
    ours = with_gradients(our_loss(lm.eval(), examples), model)
    return (ours - with_gradients(stock_loss(model, examples, tokenizer.pad_token_id), model)).abs().max()


@pytest.fixture
def leaky(monkeypatch):
    """Attention takes the whole packed row for one sequence."""

    def one_group(queries, keys, heads):
        return [(1, int(queries.bounds[-1]), int(keys.bounds[-1]))]

    monkeypatch.setattr(attention, "_groups", one_group)


@pytest.mark.parametrize("kind", PACKED)
def test_packed_loss_and_gradients_equal_the_stock_models(kind, small_tokenizer):
    model = tiny_model(kind, small_tokenizer)
    lm = choose_path(model, small_tokenizer, torch.float32, 64)
    assert lm.path is Path.PACKED and lm.head
    assert error_against_stock(lm, model, small_tokenizer) < 1e-4


@pytest.mark.parametrize("kind", PACKED)
def test_that_comparison_fails_when_documents_see_each_other(kind, small_tokenizer, leaky):
    model = tiny_model(kind, small_tokenizer)
    lm = MaskedLM(model, Path.PACKED, torch.float32, small_tokenizer.pad_token_id)
    assert error_against_stock(lm, model, small_tokenizer) > 1e-2


@pytest.mark.parametrize(
    "kind", ["deberta", "deberta-v2", "mpnet", "roformer", "convbert", "megatron-bert", "roc_bert"]
)
def test_other_types_are_padded_with_logits_only_at_the_targets(kind, small_tokenizer):
    model = tiny_model(kind, small_tokenizer, **({"embedding_size": 32} if kind == "convbert" else {}))
    lm = choose_path(model, small_tokenizer, torch.float32, 64)
    assert lm.path is Path.SPARSE
    assert error_against_stock(lm, model, small_tokenizer) < 1e-4


@pytest.mark.parametrize("lengths", [[40, 23, 9], [24, 24, 24]])
@pytest.mark.parametrize("kind", ["bert", "modernbert", "esm"])
def test_padded_attention_is_the_stock_one_with_and_without_padding(kind, lengths, small_tokenizer):
    model = tiny_model(kind, small_tokenizer)
    lm = MaskedLM(model, Path.SPARSE, torch.float32, small_tokenizer.pad_token_id)
    assert error_against_stock(lm, model, small_tokenizer, lengths) < 1e-4


def test_a_head_that_adds_its_own_bias_is_sparse_but_not_fused(small_tokenizer):
    model = tiny_model("esm", small_tokenizer)
    lm = choose_path(model, small_tokenizer, torch.float32, 64)
    assert lm.path is Path.SPARSE and lm.head is None
    assert not model.esm.contact_head.regression.weight.requires_grad  # DDP would wait for its gradient.
    assert error_against_stock(lm, model, small_tokenizer) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_finds_a_leak_in_a_fresh_model(dtype, small_tokenizer, leaky, caplog):
    model = tiny_model("bert", small_tokenizer, initializer_range=0.02)
    with caplog.at_level(logging.WARNING):
        assert choose_path(model, small_tokenizer, dtype, 64).path is Path.PLAIN
    assert "one document see another" in caplog.text


def test_the_probe_finds_wrong_positions(small_tokenizer, monkeypatch, caplog):
    monkeypatch.setattr("mlmkit.model.forward.first_position", lambda model: 0)
    model = tiny_model("roberta", small_tokenizer, initializer_range=0.02)
    assert choose_path(model, small_tokenizer, torch.float32, 64).path is Path.PLAIN
    assert "differ from the stock model's" in caplog.text


@pytest.mark.parametrize("kind", PACKED)
def test_the_probe_passes_sound_models_in_bf16(kind, small_tokenizer):
    assert choose_path(tiny_model(kind, small_tokenizer), small_tokenizer, torch.bfloat16, 64).path is Path.PACKED


def test_weights_that_a_model_freezes_stay_frozen(small_tokenizer):
    model = tiny_model("bert", small_tokenizer)
    positions = model.bert.embeddings.position_embeddings.weight.requires_grad_(False)
    assert choose_path(model, small_tokenizer, torch.float32, 64).path is Path.PACKED
    assert not positions.requires_grad


def test_packing_can_be_turned_off(small_tokenizer):
    model = tiny_model("bert", small_tokenizer)
    lm = choose_path(model, small_tokenizer, torch.float32, 64, packing=False)
    assert lm.path is Path.PLAIN
    assert error_against_stock(lm, model, small_tokenizer) < 1e-5


@pytest.mark.parametrize("kind", ["bert", "modernbert", "albert"])
def test_activation_checkpointing_changes_no_gradient_even_with_dropout(kind, small_tokenizer):
    model, results = tiny_model(kind, small_tokenizer), []
    for checkpointed in (False, True):
        lm = choose_path(model, small_tokenizer, torch.float32, 64).train()
        lm.wrap_layers(checkpointed)
        torch.manual_seed(1)
        results.append(with_gradients(our_loss(lm, some_examples(small_tokenizer)), model))
    torch.testing.assert_close(*results)


def test_the_head_is_the_same_in_chunks(small_tokenizer, monkeypatch):
    monkeypatch.setattr(FusedHead, "rows_at_once", 5)
    model = tiny_model("bert", small_tokenizer)
    lm = choose_path(model, small_tokenizer, torch.float32, 64)
    assert lm.path is Path.PACKED
    assert error_against_stock(lm, model, small_tokenizer) < 1e-4


def test_cpu_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    ones = torch.ones(1001, 999, requires_grad=True)
    dropped = CpuDropout(0.1)(ones)
    assert (dropped == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert dropped.mean().item() == pytest.approx(1, abs=0.002)
    torch.testing.assert_close(torch.autograd.grad(dropped.sum(), ones)[0], dropped)
    assert not torch.equal(dropped, CpuDropout(0.1)(ones))


@pytest.mark.parametrize("reach", [None, 3])
def test_attention_dropout_averages_to_plain_attention(reach):
    torch.manual_seed(0)
    copies, length = 4000, 10
    q, k, v = torch.randn(3, length, 2, 8).repeat(1, copies, 1, 1)
    spans = Spans(torch.arange(copies + 1, dtype=torch.int32) * length, length)
    plain, dropped = (attention.grouped_attention(q, k, v, spans, spans, 0.3, p, reach) for p in (0.0, 0.2))
    assert (plain - dropped).abs().mean() > 0.05
    torch.testing.assert_close(dropped.view(copies, length, 2, 8).mean(0), plain[:length], atol=0.04, rtol=0)


def test_a_wider_model_gets_a_smaller_micro_batch(small_tokenizer):
    def tokens(width, checkpointed=False):
        model = tiny_model("bert", small_tokenizer, intermediate_size=width, num_hidden_layers=4)
        return fitting_tokens(choose_path(model, small_tokenizer, torch.float32, 64), small_tokenizer, 64, checkpointed)

    assert 64 <= tokens(8192) < tokens(8192, checkpointed=True) <= tokens(64)


@pytest.mark.parametrize("path", [Path.PACKED, Path.SPARSE])
def test_micro_batches_hold_each_example_once_within_the_budget(path, small_tokenizer):
    layout = MaskedLM(tiny_model("bert", small_tokenizer), path, torch.float32, 1).layout
    examples = probe.random_examples(small_tokenizer, [*range(2, 60), *range(2, 30)])
    groups = layout.split(examples, 200)
    assert sorted(id(example) for group in groups for example in group) == sorted(map(id, examples))
    sizes = [layout(group).inputs["input_ids"].numel() for group in groups]
    assert max(sizes) <= 200  # Which is a multiple of what sizes are rounded up to.
    assert sum(sizes) <= 1.15 * sum(len(example.input_ids) for example in examples)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("onednn", [False, True])
def test_both_matrix_libraries_give_the_stock_result(onednn, small_tokenizer, monkeypatch):
    for module in ("linear", "forward"):
        monkeypatch.setattr(f"mlmkit.model.{module}.PREFER_ONEDNN", onednn)
    model = tiny_model("bert", small_tokenizer)
    lm = MaskedLM(model, Path.PACKED, torch.float32, small_tokenizer.pad_token_id)
    assert error_against_stock(lm, model, small_tokenizer) < 1e-4
