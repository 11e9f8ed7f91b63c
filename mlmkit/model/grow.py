"""Making room in a pretrained model for a tokenizer's new ids."""

import copy
import logging

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mlmkit.vocab.pipeline import pre_tokens
from mlmkit.words import vocabulary_size

log = logging.getLogger(__name__)


@torch.no_grad()
def grow_embeddings(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, original: PreTrainedTokenizerBase
) -> None:
    """Give each of `tokenizer`'s new ids the mean of the rows of the pieces that it replaces.

    `original` is the tokenizer that the model came with. An id is new if `original` lacks it, even where a
    padded embedding has a spare row for it, or if the model has no row for it.
    """
    rows = model.get_input_embeddings().weight.shape[0]
    trained = {number for number in original.get_vocab().values() if number < rows}
    new = {number: token for token, number in tokenizer.get_vocab().items() if number not in trained}
    if not new:
        return
    tables = _make_room(model, rows, max(rows, vocabulary_size(tokenizer)))

    added, unusable = tokenizer.get_added_vocab(), set(original.all_special_ids)
    pieces = {
        number: [
            piece
            for piece in _pieces(original, token, is_text=token in added)
            if piece in trained and piece not in unusable
        ]
        for number, token in new.items()
    }
    for table in tables:
        # A token that replaces nothing, such as a byte that was missing, starts as an average one.
        average = table[sorted(trained)].float().mean(0)
        for number, old in pieces.items():
            table[number] = table[old].float().mean(0) if old else average
    log.info("the model has %d new token rows, each the mean of the pieces that it replaces", len(new))


def _pieces(original: PreTrainedTokenizerBase, token: str, is_text: bool) -> list[int]:
    """An added token is text, while an entry of the model is already spelt as the model's pieces are."""
    if not original.is_fast:
        return original.encode(token, add_special_tokens=False)
    # The model is asked directly, in case `original` too has this token among its added ones.
    backend = original.backend_tokenizer
    parts = pre_tokens(backend, token) if is_text else [token]
    return [piece.id for part in parts for piece in backend.model.tokenize(part)]


def _make_room(model: PreTrainedModel, rows: int, size: int) -> list[torch.Tensor]:
    """Pad every tensor that has a row for each token to `size` rows, and return views with those rows first.

    `resize_token_embeddings` misses ESM's bias, and in most untied heads leaves two biases that no longer
    save and load. Here a weightless twin with one more token shows what depends on the vocabulary, and
    tensors grow in place, so that whatever was tied stays tied.
    """
    config = copy.deepcopy(model.config)
    config.get_text_config().vocab_size = rows + 1
    with torch.device("meta"):
        twin = type(model)(config)

    ours = model.state_dict(keep_vars=True)
    axes = {
        ours[name]: axis
        for name, tensor in twin.state_dict().items()
        for axis, length in enumerate(tensor.shape)
        if length != ours[name].shape[axis]
    }
    for tensor, axis in axes.items():
        spare = tensor.new_zeros(*tensor.shape[:axis], size - rows, *tensor.shape[axis + 1 :])
        tensor.data, tensor.grad = torch.cat([tensor, spare], axis), None
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in twin.named_modules():
        for key, value in vars(module).items():
            if type(value) is int and value == rows + 1 and getattr(modules.get(name), key, None) == rows:
                setattr(modules[name], key, size)
    model.config.get_text_config().vocab_size = size
    return [tensor.movedim(axis, 0) for tensor, axis in axes.items()]
