import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM

from mlmkit.model.grow import grow_embeddings
from mlmkit.recipe.schema import TokenizerExtension, TokenizerTraining
from mlmkit.vocab import extend_tokenizer, train_tokenizer

TEXTS = ["the mill grinds the grain", "a miller and a traveller rest by the river"] * 3
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
WORD = "millrest"


def tokenizers(kind):
    original = train_tokenizer(TEXTS, TokenizerTraining(kind=kind, vocab_size=300))
    return original, extend_tokenizer(original, [], TokenizerExtension(words=[WORD]))


def model_for(model_type, rows, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=rows, pad_token_id=0, **SMALL, **options)
    model = AutoModelForMaskedLM.from_config(config).eval()
    # Biases start at zero, where a wrong mean would not show.
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def assert_grown(model, original, extended):
    pieces = original.encode(f" {WORD}", add_special_tokens=False)
    (new,) = extended.encode(f" {WORD}", add_special_tokens=False)
    assert new >= len(original)
    inputs = torch.tensor([original.encode(TEXTS[0])])
    before = model(inputs).logits[..., : len(original)]

    grow_embeddings(model, extended, original)

    table, logits = model.get_input_embeddings().weight, model(inputs, labels=inputs).logits
    torch.testing.assert_close(table[new], table[pieces].mean(0))
    torch.testing.assert_close(logits[..., : len(original)], before)
    torch.testing.assert_close(logits[..., new], before[..., pieces].mean(-1))
    assert len(table) == logits.shape[-1] == model.config.vocab_size
    assert model.get_input_embeddings().num_embeddings == len(table)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "albert", "modernbert", "deberta-v2", "esm"])
def test_new_rows_are_means_and_survive_saving(tmp_path, model_type, tied):
    original, extended = tokenizers("wordpiece")
    model = model_for(model_type, len(original), tie_word_embeddings=tied)
    assert_grown(model, original, extended)
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == tied

    model.save_pretrained(tmp_path)
    inputs = torch.tensor([extended.encode(f"the {WORD}")])
    torch.testing.assert_close(AutoModelForMaskedLM.from_pretrained(tmp_path)(inputs).logits, model(inputs).logits)


@pytest.mark.parametrize("spare", [0, 1, 64])
@pytest.mark.parametrize("kind", ["byte-bpe", "unigram"])
def test_spare_rows_are_used_and_never_cut_off(kind, spare):
    original, extended = tokenizers(kind)
    model = model_for("bert", len(original) + spare)
    assert_grown(model, original, extended)
    assert model.config.vocab_size == max(len(extended), len(original) + spare)


def test_ids_that_repair_appended_start_from_the_average_row():
    tokenizer, _ = tokenizers("byte-bpe")
    first_byte = 5
    model = model_for("roberta", first_byte)
    average = model.get_input_embeddings().weight.mean(0)
    grow_embeddings(model, tokenizer, tokenizer)
    torch.testing.assert_close(model.get_input_embeddings().weight[first_byte], average)
    assert len(model.lm_head.bias) == len(tokenizer)


def test_a_token_that_was_added_without_growing_the_model():
    original, extended = tokenizers("wordpiece")
    model = model_for("bert", len(original))
    grow_embeddings(model, extended, extended)
    table = model.get_input_embeddings().weight
    torch.testing.assert_close(table[-1], table[original.encode(WORD, add_special_tokens=False)].mean(0))
