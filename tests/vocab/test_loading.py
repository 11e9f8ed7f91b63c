import json
import shutil

import numpy as np
import pytest
import sentencepiece
from transformers import (
    AutoTokenizer,
    BertConfig,
    BertJapaneseTokenizer,
    BertweetTokenizer,
    DistilBertConfig,
    ModernBertConfig,
)
from transformers.utils import cached_file

from mlmkit.errors import MlmkitError
from mlmkit.vocab import TextEncoder, check_tokenizer, load_tokenizer, repair_tokenizer, save_tokenizer

TEXT = "Unbelievably,  Zoë (born 1987) paid €5 for 中文.\nThe miller"
BERT, ROBERTA, ALBERT = "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "albert/albert-base-v2"
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def rows(encoder, texts):
    ids, bounds = encoder.encode(texts)
    return [row.tolist() for row in np.split(ids, bounds[1:-1])]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (BERT, ["vocab.txt"]),
        (BERT, ["vocab.txt", "config.json"]),
        ("google-bert/bert-base-multilingual-cased", ["vocab.txt"]),
        (ROBERTA, ["tokenizer.json"]),
        (ROBERTA, ["vocab.json", "merges.txt"]),
    ],
)
def test_each_layout_encodes_as_the_hub_tokenizer(hub_tokenizer, tmp_path, name, files):
    for file in files:
        shutil.copy(cached_file(name, file), tmp_path)
    expected = hub_tokenizer(name)
    text = f"{TEXT} {expected.mask_token}."
    for path in (tmp_path, tmp_path / files[0]):
        assert load_tokenizer(path).encode(text) == expected.encode(text)


def test_a_sentencepiece_model_beside_a_config_is_read_by_its_class(hub_tokenizer, tmp_path):
    for file in ("spiece.model", "config.json"):
        shutil.copy(cached_file(ALBERT, file), tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.get_vocab() == hub_tokenizer(ALBERT).get_vocab()
    assert tokenizer.encode(TEXT) == AutoTokenizer.from_pretrained(tmp_path).encode(TEXT)


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_bare_sentencepiece_model_keeps_its_ids(tmp_path, sentences, kind):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_prefix=tmp_path / "own",
        model_type=kind,
        vocab_size=60,
        user_defined_symbols=["<topic>", ".", "€"],
        minloglevel=2,
    )
    expected = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "own.model"))
    tokenizer = load_tokenizer(tmp_path / "own.model")
    for text in (*sentences[:4], "  the   ｍill ж ", "the €mill."):
        assert tokenizer.encode(text) == [1, *expected.encode(text), 2]
    assert (tokenizer.mask_token_id, tokenizer.pad_token_id, tokenizer.encode("<topic>")) == (
        60,
        61,
        [1, 3, 2],
    )


def test_files_saved_on_windows(tmp_path):
    (tmp_path / "vocab.txt").write_bytes("\r\n".join([*SPECIALS, "\u2028", "the", "", ""]).encode("utf-8-sig"))
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.pad_token_id, tokenizer.encode("the"), len(tokenizer)) == (0, [2, 6, 3], 7)
    assert [fault.kind for fault in check_tokenizer(tmp_path).faults] == ["byte-order-mark"]


def test_tokens_added_by_an_old_release_keep_their_ids(write):
    folder = write(
        {
            "vocab.txt": [*SPECIALS, "the"],
            "config.json": {"model_type": "bert"},
            "added_tokens.json": {"<e>": 7, "mill": 6},
            "special_tokens_map.json": {"additional_special_tokens": ["<e>"]},
        }
    )
    tokenizer = load_tokenizer(folder)
    assert (tokenizer.encode("the Mill <e>"), tokenizer.extra_special_tokens) == ([2, 5, 6, 7, 3], ["<e>"])


def test_repairs_in_memory_are_logged(bpe, ship, caplog, monkeypatch):
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: caplog.handler.handle(record))
    load_tokenizer(ship(bpe(all_bytes=False)))
    assert "missing-bytes" in caplog.text


def test_what_is_no_tokenizer(tmp_path, write):
    with pytest.raises(MlmkitError, match="no such file or folder"):
        load_tokenizer(tmp_path / "absent")
    with pytest.raises(MlmkitError, match="holds no tokenizer"):
        load_tokenizer(write({"config.json": {"model_type": "bert"}}))
    with pytest.raises(MlmkitError, match="gives 'a' the id '0'"):
        load_tokenizer(write({"vocab.json": {"a": "0"}, "merges.txt": []}))
    with pytest.raises(MlmkitError, match=r"merges\.txt is missing"):
        load_tokenizer(write({"vocab.json": {"a": 0}}))


def test_remote_code_is_not_run(bpe, ship):
    folder = ship(bpe(), tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    (folder / "own.py").write_text("raise SystemExit")
    assert load_tokenizer(folder).mask_token_id == 4
    assert [fault.kind for fault in check_tokenizer(folder).faults] == ["remote-code"]


def test_repair_never_overwrites(bpe, ship):
    folder = ship(bpe())
    with pytest.raises(MlmkitError, match="not an empty folder"):
        repair_tokenizer(folder, folder)


@pytest.mark.parametrize("name", [BERT, ROBERTA, ALBERT, "answerdotai/ModernBERT-base"])
def test_saving_keeps_the_class_the_ids_and_the_fingerprint(hub_tokenizer, tmp_path, name):
    tokenizer, expected = load_tokenizer(name), hub_tokenizer(name)
    save_tokenizer(tokenizer, tmp_path)
    again = AutoTokenizer.from_pretrained(tmp_path)
    assert (type(again), again.model_max_length) == (type(expected), expected.model_max_length)
    assert again(TEXT, "two") == tokenizer(TEXT, "two") == expected(TEXT, "two")
    assert TextEncoder(again).fingerprint == TextEncoder(tokenizer).fingerprint


@pytest.mark.parametrize(("config", "segments"), [(BertConfig(), True), (DistilBertConfig(), False)])
def test_the_saved_tokenizer_gives_only_inputs_that_the_model_takes(hub_tokenizer, tmp_path, config, segments):
    config.save_pretrained(tmp_path)
    save_tokenizer(hub_tokenizer(BERT), tmp_path)
    assert ("token_type_ids" in AutoTokenizer.from_pretrained(tmp_path)("a")) == segments


def test_a_models_config_does_not_bring_its_own_class(bpe, ship, tmp_path):
    tokenizer = load_tokenizer(ship(bpe() | {"normalizer": {"type": "Lowercase"}}))
    save_tokenizer(tokenizer, tmp_path)
    BertConfig().save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).encode(TEXT) == tokenizer.encode(TEXT)


@pytest.mark.parametrize("name", [BERT, ROBERTA, "FacebookAI/xlm-roberta-base"])
def test_control_tokens_in_a_text_stay_text(hub_tokenizer, name):
    tokenizer = hub_tokenizer(name)
    encoder, literal = TextEncoder(tokenizer), " ".join(tokenizer.all_special_tokens)
    plain, empty, spelt = rows(encoder, [TEXT, "", literal])
    assert (encoder.prefix + plain + encoder.suffix, empty) == (tokenizer.encode(TEXT), [])
    assert not set(spelt) & set(tokenizer.all_special_ids)
    assert tokenizer.decode(spelt).replace(" ", "").lower() == literal.replace(" ", "").lower()
    assert tokenizer.mask_token_id in tokenizer.encode(literal)


def test_own_special_tokens_are_matched_and_stored_limits_ignored(bpe, ship):
    tokenizer = AutoTokenizer.from_pretrained(ship(bpe(specials=["<hashtag>"])))
    text = "the <hashtag> river " * 5
    expected = tokenizer.encode(text, add_special_tokens=False)
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=99)
    assert rows(TextEncoder(tokenizer), [text]) == [expected]
    assert (expected.count(5), tokenizer.backend_tokenizer.truncation["max_length"]) == (5, 4)


def test_the_fingerprint_follows_the_encoding(bpe, ship):
    spec = bpe()
    shorter = json.loads(json.dumps(spec))
    shorter["model"]["merges"].pop()
    specs = [spec, spec, spec | {"normalizer": {"type": "Lowercase"}}, shorter]
    prints = [TextEncoder(load_tokenizer(ship(one))).fingerprint for one in specs]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


@pytest.mark.parametrize("family", ["japanese", "tweets"])
def test_python_only_tokenizers(write, tmp_path, family):
    if family == "japanese":
        folder = write({"vocab.txt": [*SPECIALS, "東京", "に", "行く"]})
        options = {"word_tokenizer_type": "mecab", "mecab_kwargs": {"mecab_dic": "unidic_lite"}}
        made, text, expected = (
            BertJapaneseTokenizer(str(folder / "vocab.txt"), **options),
            "東京に行く",
            [5, 6, 7],
        )
    else:
        folder = write({"vocab.txt": ["lo@@ 9", "w 8", "lo 7"], "codes.txt": ["l o 5"]})
        made, text, expected = (
            BertweetTokenizer(str(folder / "vocab.txt"), str(folder / "codes.txt")),
            "low",
            [4, 5],
        )
    made.add_special_tokens({"extra_special_tokens": ["<own>"]})
    (tmp_path / "shipped").mkdir()
    save_tokenizer(made, tmp_path / "shipped")

    tokenizer = load_tokenizer(tmp_path / "shipped")
    encoder = TextEncoder(tokenizer)
    plain, marked = rows(encoder, [text, f"{tokenizer.mask_token} <own>"])
    assert (plain, encoder.prefix + plain + encoder.suffix) == (expected, made.encode(text))
    assert tokenizer.mask_token_id not in marked
    assert marked[-1] == made.convert_tokens_to_ids("<own>")
    shutil.rmtree(tmp_path / "shipped")  # As happens to the checkpoint that a run resumed from.
    ModernBertConfig().save_pretrained(tmp_path)
    save_tokenizer(tokenizer, tmp_path)
    assert TextEncoder(load_tokenizer(tmp_path)).fingerprint == encoder.fingerprint
