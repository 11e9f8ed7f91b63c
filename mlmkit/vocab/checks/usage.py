"""Checks of a loaded tokenizer against what will use it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from mlmkit.errors import MlmkitError
from mlmkit.vocab.checks.entries import id_holes
from mlmkit.vocab.checks.specials import NEEDED_ROLES, missing_role
from mlmkit.vocab.draft import ROLES
from mlmkit.vocab.faults import Fault, inseparable_words
from mlmkit.vocab.pipeline import Json
from mlmkit.words import WordBoundaryDetector, vocabulary_size

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A config's bos and eos may mean the tokens that the tokenizer calls cls and sep.
_STANDS_FOR = {"bos_token": "cls_token", "eos_token": "sep_token"}


def word_faults(tokenizer: "PreTrainedTokenizerBase") -> Iterator[Fault]:
    try:
        WordBoundaryDetector(tokenizer)
    except MlmkitError:
        yield inseparable_words("the tokens keep no mark of where words begin or end")


def model_faults(tokenizer: "PreTrainedTokenizerBase", size: int, config: Json) -> Iterator[Fault]:
    """Where the tokenizer, which had `size` ids before any repair, does not fit this config.json's model."""
    rows = config.get("vocab_size")
    if rows and size > rows:
        yield Fault(
            "ids-exceed-embedding",
            f"the highest id is {size - 1}, but the model's embedding has {rows} rows",
            "the model crashes on the first text that uses a higher one",
            "if tokens were added to this model's tokenizer, `mlmkit train` grows it; otherwise use its own",
            None,
        )
    for role in ROLES:
        own = [getattr(tokenizer, f"{name}_id") for name in (role, _STANDS_FOR.get(role, role))]
        own, stated = [number for number in own if number is not None], config.get(f"{role}_id")
        if own and isinstance(stated, int) and stated not in own:
            yield Fault(
                "config-disagrees",
                f"the model's config has {role}_id {stated}, but the tokenizer's is {own[0]}",
                "the model takes another token for that one",
                f"use the model's own tokenizer, or set {role}_id to {own[0]} in its config",
                None,
            )


def mend_python_only(tokenizer: "PreTrainedTokenizerBase") -> Iterator[Fault]:
    """What can be checked of a tokenizer whose steps are Python code."""
    for role in NEEDED_ROLES:
        if not getattr(tokenizer, role):
            vocab = tokenizer.get_vocab()
            token = next((name for name in ROLES[role] if name in vocab), ROLES[role][0])
            tokenizer.add_special_tokens({role: token})
            yield missing_role(role, token, tokenizer.convert_tokens_to_ids(token))
    if vocabulary_size(tokenizer) > len(tokenizer):
        cure = "give the earlier copy of each repeated line a name of its own"
        yield id_holes(set(tokenizer.get_vocab().values()), cure, None)
