"""Small sound tokenizers, made with the tokenizers library alone, for the tests to damage."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SENTENCES = [
    "The river runs past the old mill, and the miller grinds the grain.",
    "General stores sell flour, bread and butter to the travellers.",
    "A traveller asked the miller about the weather in the mountains.",
    "Rain fell on the mountains; the river rose, and the bridge held.",
] * 5
ROLES = {
    "bos_token": "<s>", "cls_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "sep_token": "</s>",
    "unk_token": "<unk>", "mask_token": "<mask>",
}  # fmt: skip


@pytest.fixture(scope="session")
def sentences():
    return SENTENCES


@pytest.fixture(scope="session")
def bpe():
    """Trains a BPE tokenizer, byte-level by default, and returns the contents of its tokenizer.json."""

    def train(specials=(), all_bytes=True, byte_level=True):
        tokenizer = Tokenizer(models.BPE())
        if byte_level:
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            tokenizer.decoder = decoders.ByteLevel()
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
        mask = AddedToken("<mask>", lstrip=True, normalized=False)
        trainer = trainers.BpeTrainer(
            vocab_size=330 if all_bytes and byte_level else 110,
            special_tokens=["<s>", "<pad>", "</s>", "<unk>", mask, *specials],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if all_bytes and byte_level else [],
            show_progress=False,
        )
        tokenizer.train_from_iterator(SENTENCES, trainer)
        return json.loads(tokenizer.to_str())

    return train


@pytest.fixture
def write(tmp_path_factory):
    """Writes `{name: JSON value, or lines}` into a new folder."""

    def write(files):
        folder = tmp_path_factory.mktemp("tokenizer")
        for name, content in files.items():
            text = "\n".join(content) + "\n" if name.endswith(".txt") else json.dumps(content)
            (folder / name).write_text(text, encoding="utf-8")
        return folder

    return write


@pytest.fixture
def ship(write):
    """Writes a tokenizer.json, or with `split` its vocab.json and merges.txt, beside a config."""

    def ship(spec, split=False, **config):
        name = "RobertaTokenizer" if split else "PreTrainedTokenizerFast"
        merges = ["#version: 0.2", *map(" ".join, spec["model"].get("merges", []))]
        files = {"vocab.json": spec["model"]["vocab"], "merges.txt": merges} if split else {"tokenizer.json": spec}
        return write(files | {"tokenizer_config.json": ROLES | {"tokenizer_class": name} | config})

    return ship
