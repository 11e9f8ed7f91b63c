"""What a tokenizer's ids are: how many, and which are special."""

from typing import Any


def vocabulary_size(tokenizer: Any) -> int:
    """The highest id + 1. `len(tokenizer)` is less when the ids have holes."""
    return int(max(tokenizer.get_vocab().values())) + 1


def ids_in_roles(tokenizer: Any, *, besides: str) -> set[int]:
    """The ids of the named special tokens (`cls_token`, `sep_token`...) other than one."""
    roles = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
    return {getattr(tokenizer, f"{role}_id") for role in roles if role != besides} - {None}


def special_ids(tokenizer: Any) -> list[int]:
    """The tokens that belong to no word: padding, separators, the mask and the user's own.

    The unknown token stands for text, so it is not among them unless it has a second role.
    """
    marked = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    special = (marked | set(tokenizer.all_special_ids)) - {tokenizer.unk_token_id, None}
    return sorted(special | ids_in_roles(tokenizer, besides="unk_token"))
