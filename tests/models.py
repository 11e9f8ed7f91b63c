"""Tiny models of each architecture, and the stock forward pass to hold them against."""

import torch

from mlmkit.model import Example
from mlmkit.model.build import new_model
from mlmkit.model.probe import PACKABLE, random_examples
from mlmkit.recipe.schema import Model
from tests.runs import TINY

PACKED = sorted(PACKABLE)
LENGTHS = [40, 23, 23, 9, 2]


def tiny_model(kind, tokenizer, **changes):
    # Large weights make attention sharp, so that a wrong mask or position moves the loss.
    config = TINY | {"initializer_range": 0.2}
    if kind == "distilbert":
        config["hidden_dim"] = config.pop("intermediate_size")
    config |= {"modernbert": {"local_attention": 8, "num_hidden_layers": 3}}.get(kind, {})
    torch.manual_seed(0)
    return new_model(Model(type=kind, config=config | changes), tokenizer, 64).eval()


def some_examples(tokenizer, lengths=LENGTHS):
    examples = random_examples(tokenizer, lengths)
    examples[-2] = Example.without_targets(examples[-2].input_ids)
    return examples


def stock_loss(model, examples, pad_id):
    """The mean loss by transformers alone."""
    shape = len(examples), max(len(example.input_ids) for example in examples)
    ids, mask, labels = torch.full(shape, pad_id), torch.zeros(shape, dtype=torch.long), torch.full(shape, -100)
    for row, example in enumerate(examples):
        ids[row, : len(example.input_ids)] = torch.from_numpy(example.input_ids)
        mask[row, : len(example.input_ids)] = 1
        labels[row, example.targets] = torch.from_numpy(example.labels)
    ids, mask, labels = (tensor.to(model.device) for tensor in (ids, mask, labels))
    return model(input_ids=ids, attention_mask=mask, labels=labels).loss


def our_loss(lm, examples):
    return lm(lm.layout(examples).to(lm.device)) / sum(len(example.targets) for example in examples)


def with_gradients(loss, model):
    """The loss and all its gradients as one vector."""
    gradients = torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad], materialize_grads=True)
    return torch.cat([loss.detach()[None], *(gradient.flatten() for gradient in gradients)])
