"""Learning a new vocabulary."""

import json
import logging
import re
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer, models, trainers
from tokenizers.pre_tokenizers import ByteLevel

from mlmkit.errors import MlmkitError
from mlmkit.recipe.schema import TokenizerKind, TokenizerTraining
from mlmkit.vocab import checks
from mlmkit.vocab.checks.entries import byte_entries
from mlmkit.vocab.checks.specials import is_letter
from mlmkit.vocab.checks.usage import word_faults
from mlmkit.vocab.draft import EXTRA_SPECIALS, ROLES, Draft, has_pipeline
from mlmkit.vocab.faults import listing
from mlmkit.vocab.layouts import WORDPIECE
from mlmkit.vocab.loading import load_tokenizer
from mlmkit.vocab.pipeline import folding, renumber, skeleton, standard_frame, standard_pipeline

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_MODELS: dict[TokenizerKind, dict[str, Any]] = {
    "wordpiece": WORDPIECE,
    "byte-bpe": {"type": "BPE"},
    "unigram": {"type": "Unigram", "unk_token": "<unk>"},
}
# In the orders that BERT's and RoBERTa's configs assume.
_BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_ROBERTA_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")


def train_tokenizer(texts: Iterable[str], settings: TokenizerTraining) -> "PreTrainedTokenizerBase":
    """Learn a tokenizer in one pass over all of `texts`; `sample_texts` applies `sample_characters`."""
    return train_draft(texts, settings).build()


def train_draft(texts: Iterable[str], settings: TokenizerTraining) -> Draft:
    """`train_tokenizer` for a caller that only saves the result, and so need not wait for transformers."""
    draft = _like(settings.like, settings) if settings.like else _blank(settings)
    if unfit := [token for token in settings.special_tokens if is_letter(token) or not token.strip()]:
        raise MlmkitError(
            f"{listing(unfit)} cannot be special, since ordinary text would be cut at each; "
            "give whole tokens, such as <hashtag>"
        )
    own = [token for token in dict.fromkeys(settings.special_tokens) if token not in draft.added]
    for token in own:
        draft.make_special(token)
    draft.settings[EXTRA_SPECIALS] = [*draft.settings.get(EXTRA_SPECIALS, []), *own]

    learnt = _learn(draft, texts, settings.vocab_size)
    draft.vocab, draft.merges, draft.scores = learnt.vocab, learnt.merges, learnt.scores
    for token, entry in draft.added.items():
        entry["id"] = draft.vocab[token]
    renumber(draft.pipeline["post_processor"], draft.vocab)
    remaining = [fault for fault in checks.mend(draft) if not fault.mended_by]
    if settings.like:
        remaining += word_faults(draft.build())
    if remaining:
        raise MlmkitError(f"this pipeline gives a faulty tokenizer ({remaining[0]}); train one of a standard kind")
    if len(draft.vocab) < settings.vocab_size:
        log.warning("the text yields only %d of the %d entries asked for", len(draft.vocab), settings.vocab_size)
    return draft


def _blank(settings: TokenizerTraining) -> Draft:
    kind = settings.kind or "byte-bpe"
    draft = Draft({}, dict(_MODELS[kind]), standard_pipeline(kind, settings.lowercase, settings.strip_accents))
    for token in _BERT_SPECIALS if kind == "wordpiece" else _ROBERTA_SPECIALS:
        for role in (role for role, names in ROLES.items() if token in names):
            draft.assign(role, token)
    first, last = draft.roles["cls_token"], draft.roles["sep_token"]
    draft.pipeline["post_processor"] = standard_frame(first, last, draft.ids)
    return draft


def _like(name: str, settings: TokenizerTraining) -> Draft:
    tokenizer = load_tokenizer(name)
    draft = Draft.of(tokenizer) if has_pipeline(tokenizer) else None
    if draft is None or draft.model["type"] == "WordLevel":
        raise MlmkitError(f"{name} has no WordPiece, BPE or Unigram pipeline to reuse; give a kind instead")
    if settings.kind and _MODELS[settings.kind]["type"] != draft.model["type"]:
        raise MlmkitError(f"{name} is {draft.model['type']}, not {settings.kind}; leave the kind out")
    draft.vocab, draft.merges, draft.scores = {}, [], {}
    draft.added = {token: entry for token, entry in draft.added.items() if entry["special"]}
    draft.pipeline["normalizer"] = folding(draft.pipeline["normalizer"], settings.lowercase, settings.strip_accents)
    return draft


def _learn(draft: Draft, texts: Iterable[str], size: int) -> Draft:
    kind = draft.model["type"]
    alphabet = ByteLevel.alphabet() if draft.byte_level else []
    # The trainers have no other way to reserve an entry than to call it special.
    reserved = [*draft.added, *(token for token in byte_entries(draft) if token not in alphabet)]
    if size < (least := len(reserved) + len(alphabet)):
        raise _too_small(size, f"at least {least}")
    prefix, suffix = draft.affixes
    options: dict[str, Any] = {"vocab_size": size, "special_tokens": reserved, "initial_alphabet": alphabet}
    options |= {"continuing_subword_prefix": prefix} if prefix else {}
    options |= {"end_of_word_suffix": suffix} if suffix else {}
    options |= {"unk_token": draft.model["unk_token"]} if kind == "Unigram" else {}
    trainer = {
        "BPE": trainers.BpeTrainer,
        "WordPiece": trainers.WordPieceTrainer,
        "Unigram": trainers.UnigramTrainer,
    }

    backend: Tokenizer = skeleton(draft.pipeline)
    backend.model = getattr(models, kind)()
    # The trainers would spend entries on pieces of the special tokens, which encoding never uses.
    specials = re.compile("|".join(map(re.escape, sorted(draft.added, key=len, reverse=True))))
    texts = chain.from_iterable(map(specials.split, texts))
    first = next((text for text in texts if text.strip()), None)
    if first is None:
        raise MlmkitError("there is no text to learn a vocabulary from")
    try:
        backend.train_from_iterator(chain([first], texts), trainer[kind](show_progress=False, **options))
    except Exception as error:  # The tokenizers library raises nothing more specific.
        if "not large enough" in str(error):
            raise _too_small(size, "more") from error
        raise
    learnt = Draft.parse({"model": json.loads(backend.model.__getstate__())})
    if len(learnt.vocab) > size:
        raise _too_small(size, "more" if kind == "Unigram" else f"at least {len(learnt.vocab)}")
    return learnt


def _too_small(size: int, needed: str) -> MlmkitError:
    return MlmkitError(
        f"a vocabulary size of {size} is below the alphabet: the single characters and the special tokens "
        f"need {needed} entries; raise the vocabulary size"
    )
