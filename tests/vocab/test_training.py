import pytest
from transformers import AutoTokenizer

from mlmkit.errors import MlmkitError
from mlmkit.recipe.schema import TokenizerTraining
from mlmkit.vocab import check_tokenizer, save_tokenizer, train_tokenizer

KINDS = ["wordpiece", "byte-bpe", "unigram"]
MARKED = "Café がぎ 한국"


@pytest.fixture
def trained(sentences, tmp_path):
    """Trains from a generator, asserts that the saved result is sound, and loads it with AutoTokenizer."""

    def train(**settings):
        texts = (text for text in [*sentences, MARKED, "@USER saw <hashtag> and <mask>"])
        save_tokenizer(train_tokenizer(texts, TokenizerTraining(**{"vocab_size": 320} | settings)), tmp_path)
        assert check_tokenizer(tmp_path).faults == []
        return AutoTokenizer.from_pretrained(tmp_path)

    return train


def round_trip(tokenizer, text):
    return tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True)


@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_stay_whole_and_marks_are_kept(trained, kind):
    tokenizer = trained(kind=kind, lowercase=True, special_tokens=["<hashtag>", "@USER"])
    assert {5, 6, tokenizer.mask_token_id} <= set(tokenizer.encode(f"the <hashtag>@USER {tokenizer.mask_token}"))
    assert round_trip(tokenizer, MARKED) == MARKED.lower()
    assert not any("hash" in token for token in tokenizer.get_vocab().keys() - {"<hashtag>"})
    assert len(tokenizer) <= 320


@pytest.mark.parametrize("kind", KINDS)
def test_accents_go_when_asked(trained, kind):
    assert round_trip(trained(kind=kind, strip_accents=True), "Café がぎ") == "Cafe かき"


def test_byte_level_spells_text_that_it_never_saw(trained):
    tokenizer = trained()
    assert (len(tokenizer), round_trip(tokenizer, "Žofia\t€5 🙂")) == (320, "Žofia\t€5 🙂")


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "albert/albert-base-v2",
        "answerdotai/ModernBERT-base",
    ],
)
def test_like_keeps_the_pipeline_and_remaps_special_ids(trained, hub_tokenizer, name):
    old, new = hub_tokenizer(name), trained(like=name, special_tokens=["@USER"])
    assert type(new) is type(old)
    assert len(new) <= 320
    assert new.special_tokens_map == old.special_tokens_map
    ids = new.encode(f"The {new.mask_token}")
    assert (ids[0], ids[-2:]) == (new.cls_token_id, [new.mask_token_id, new.sep_token_id])
    assert round_trip(new, "The Café") == round_trip(old, "The Café")
    assert new.tokenize("@USER") == ["@USER"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"kind": kind, "vocab_size": size}, "below the alphabet") for kind in KINDS for size in (3, 20)),
        ({"special_tokens": ["m"]}, "'m' cannot be special"),
        ({"kind": "unigram", "like": "FacebookAI/roberta-base"}, "is BPE, not unigram"),
    ],
)
def test_bad_settings(trained, settings, message):
    with pytest.raises(MlmkitError, match=message):
        trained(**settings)


def test_no_text():
    with pytest.raises(MlmkitError, match="no text"):
        train_tokenizer(["", " "], TokenizerTraining())


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_in_reading_comes_through(sentences, kind):
    def texts():
        yield from sentences
        raise MlmkitError("line 21 is broken")

    with pytest.raises(MlmkitError, match="line 21"):
        train_tokenizer(texts(), TokenizerTraining(kind=kind))
