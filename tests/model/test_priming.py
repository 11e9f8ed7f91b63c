import pytest
import torch
from transformers import AutoModelForMaskedLM, BertConfig

from mlmkit import MlmkitError, load_recipe, train
from mlmkit.model.build import new_model
from mlmkit.model.fast import ForwardPath
from mlmkit.recipe.schema import Model
from mlmkit.run.setup import set_up
from mlmkit.training.observer import Observer
from mlmkit.training.ranks import Ranks
from tests.models import chosen


def primed(tokenizer, heads=4, head_size=64, **changes):
    config = {"hidden_size": heads * head_size, "num_attention_heads": heads, "num_hidden_layers": 4}
    torch.manual_seed(0)
    settings = Model(type="modernbert", init="primed", config=config | {"intermediate_size": 32} | changes)
    return new_model(settings, tokenizer, 512)


@pytest.mark.parametrize(("heads", "head_size"), [(4, 64), (7, 32), (1, 128)])
def test_each_head_of_the_exported_model_looks_at_its_neighbour(heads, head_size, small_tokenizer, tmp_path):
    primed(small_tokenizer, heads, head_size).save_pretrained(tmp_path)
    model = AutoModelForMaskedLM.from_pretrained(tmp_path, attn_implementation="eager")
    *aimed, copying = model(torch.randint(5, 603, (1, 512)), output_attentions=True).attentions
    inner = torch.arange(4, 508)
    for weights in aimed:
        share, seen = weights[0, :, inner].max(-1)
        assert (seen - inner).unique(dim=1).flatten().tolist() == [-1, 1, -2, 2, -3, 3, -4][:heads]
        assert 0.3 < share.mean() < 0.8  # Short of 1, where the softmax would pass no gradient.
    assert copying.max() < 0.1


def test_no_head_is_aimed_past_the_window(small_tokenizer):
    model = primed(small_tokenizer, heads=6, local_attention=4)
    model.set_attn_implementation("eager")
    weights = model(torch.randint(5, 603, (1, 21)), output_attentions=True).attentions[0]
    assert (weights[0, :, 10].argmax(-1) - 10).tolist() == [-1, 1, -2, 2, -1, 1]


def test_positions_stay_distinct_in_a_deep_model(small_tokenizer):
    model = primed(small_tokenizer, num_hidden_layers=22, initializer_range=0.05)
    ids = torch.randint(5, 603, (1, 256)).masked_fill(torch.rand(256) < 0.25, small_tokenizer.mask_token_id)
    states = torch.nn.functional.normalize(model.model(ids).last_hidden_state[0])
    assert (states @ states.T).mean() < 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_primed_model_passes_the_probe(dtype, small_tokenizer):
    assert chosen(primed(small_tokenizer), small_tokenizer, dtype).tuning.path is ForwardPath.PACKED


def test_priming_lowers_the_loss_of_a_short_run(tiny):
    common = "model.type=modernbert", "model.config.hidden_size=64", "training={steps: 100, batch_size: 16}"
    common += "optimizer={name: muon, lr: 5e-3}", "masking.rate=0.3", "training={eval_every: 100, save_every: 0}"
    stock, ours = (train(tiny(init, *common, f"model.init={init}"))["eval_loss"] for init in ("stock", "primed"))
    assert ours < stock - 0.15


def test_a_primed_run_starts_with_like_words_near_each_other(tiny, small_tokenizer):
    def nearest(init):
        recipe = tiny(init, "model.type=modernbert", f"model.init={init}", "data.train=builtin:python-docs")
        with Ranks() as ranks:
            table = torch.nn.functional.normalize(set_up(recipe, ranks, Observer()).model.decoder.weight)
        return (table @ table[small_tokenizer.convert_tokens_to_ids("Ġthe")]).topk(6).indices

    article = small_tokenizer.convert_tokens_to_ids("Ġa")
    assert article in nearest("primed") and article not in nearest("stock")


def test_a_model_that_cannot_be_primed_is_refused(small_tokenizer, tmp_path):
    BertConfig().save_pretrained(tmp_path)
    for settings in ({"config_from": str(tmp_path)}, {"type": "modernbert", "config": {"attention_bias": False}}):
        with pytest.raises(MlmkitError, match="needs a modernbert with attention biases"):
            new_model(Model(init="primed", **settings), small_tokenizer, 64)


def test_another_type_is_refused_before_a_tokenizer_is_trained():
    with pytest.raises(MlmkitError, match=r"set model\.init=stock for bert"):
        load_recipe("fast", ["model.type=bert", "data.train=text.txt"])


def test_pretrained_weights_are_never_primed():
    continued = ["model.pretrained=some/model", "tokenizer.pretrained=some/model", "data.train=text.txt"]
    assert load_recipe("fast", continued).model.init == "stock"
    with pytest.raises(MlmkitError, match="init is for a model from scratch"):
        load_recipe(None, [*continued, "model.init=primed"])
