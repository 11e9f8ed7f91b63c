"""Choose the fastest path that provably computes what the stock model does, on this model and device."""

import logging
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mlmkit.errors import MlmkitError, first_line
from mlmkit.model.batch import Example
from mlmkit.model.forward import MaskedLM, Path
from mlmkit.model.structure import evaluating
from mlmkit.words import vocabulary_size

log = logging.getLogger(__name__)

# Types whose tokens meet only in the attention function. Others may mix them in ways too far apart to probe.
PACKABLE = frozenset(
    {
        "albert",
        "bert",
        "camembert",
        "distilbert",
        "electra",
        "eurobert",
        "modernbert",
        "nomic_bert",
        "roberta",
        "xlm-roberta",
    }
)
_TOLERANCE = 1e-3


class _Outcome(NamedTuple):
    losses: list[Tensor]
    gradients: list[Tensor]


def choose_path(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    dtype: torch.dtype,
    max_length: int,
    packing: bool = True,
) -> MaskedLM:
    """Wrap `model` in the fastest path that passes the probe. Weights that the loss never uses are frozen."""

    def wrap(path: Path, dtype: torch.dtype = dtype) -> MaskedLM:
        return MaskedLM(model, path, dtype, tokenizer.pad_token_id)

    # One sequence outgrows a sliding window, so that a wrong window shows.
    window = getattr(model.config, "sliding_window", None) if model.config.model_type in PACKABLE else None
    longest = min(max_length, 24 + (window or 0))
    examples = random_examples(tokenizer, [longest, min(longest, 11), min(longest, 5)])
    examples[2] = Example.without_targets(examples[2].input_ids)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        exact = _run(wrap(Path.PLAIN, torch.float32), examples, weights)
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        raise MlmkitError(
            f"the {model.config.model_type} model cannot run as configured: {first_line(error)}"
        ) from error

    def errors(lm: MaskedLM) -> list[float]:
        return _errors(_run(lm, examples, weights), exact)

    lm = None
    if packing:
        if obstacle := _packing_obstacle(model, dtype):
            log.info("Using padded batches, grouped by length: %s.", obstacle)
        try:
            lm = wrap(Path.SPARSE if obstacle else Path.PACKED)
            # In half precision, a tuned path may stray from fp32 a few times as far as the stock model does.
            rounding = [0.0, 0.0] if dtype == torch.float32 else errors(wrap(Path.PLAIN))
            fault = _leak(lm, examples) or _disagreement(errors(lm), rounding)
        except Exception as error:  # Whatever the tuned path trips over, the plain one has just worked.
            fault = f"failed ({first_line(error)})"
        if fault:
            log.warning("Taking the plain padded path, because the tuned one %s.", fault)
            lm = None
    for weight, gradient in zip(weights, exact.gradients, strict=True):
        weight.requires_grad_(gradient is not None)
    return lm or wrap(Path.PLAIN)


def random_examples(tokenizer: PreTrainedTokenizerBase, lengths: list[int]) -> list[Example]:
    """Sequences of ordinary tokens, with every third one a target."""
    rng = np.random.default_rng(0)
    ordinary = np.setdiff1d(np.arange(min(vocabulary_size(tokenizer), 5000)), tokenizer.all_special_ids)
    examples = []
    for length in lengths:
        targets = np.arange(1, length, 3)
        labels = rng.choice(ordinary, len(targets))
        examples.append(Example(rng.choice(ordinary, length), targets, labels, np.ones(len(targets), bool)))
    return examples


def _packing_obstacle(model: PreTrainedModel, dtype: torch.dtype) -> str | None:
    if model.config.model_type not in PACKABLE:
        return f"{model.config.model_type} models cannot be packed"
    if model.device.type != "cuda":
        return None
    if (
        torch.cuda.get_device_capability(model.device) < (8, 0)
        or not torch.backends.cuda.is_flash_attention_available()
    ):
        return "this GPU has no flash attention"
    if dtype == torch.float32:
        return "flash attention needs bf16 or fp16"
    head_size = model.config.hidden_size // model.config.num_attention_heads
    return f"flash attention does not take heads of size {head_size}" if head_size % 8 or head_size > 256 else None


def _run(lm: MaskedLM, examples: list[Example], weights: list[nn.Parameter]) -> _Outcome:
    batch = lm.layout(examples).to(lm.device)
    with evaluating(lm):
        losses = lm.predict(batch)[0][: sum(len(example.targets) for example in examples)]
        gradients = torch.autograd.grad(lm(batch), weights, allow_unused=True)
    # Centred, because a fresh model's losses are all close to the same large number.
    return _Outcome([losses - losses.mean()], list(gradients))


def _errors(outcome: _Outcome, exact: _Outcome) -> list[float]:
    """The relative errors of the losses and of the gradients."""
    errors = []
    for ours, theirs in zip(outcome, exact, strict=True):
        pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if b is not None]
        errors.append(
            math.hypot(*(float(torch.dist(a, b)) for a, b in pairs)) / math.hypot(*(float(b.norm()) for _, b in pairs))
        )
    return errors


def _disagreement(errors: list[float], rounding: list[float]) -> str | None:
    for name, error, allowed in zip(_Outcome._fields, errors, rounding, strict=True):
        if not error <= _TOLERANCE + 4 * allowed:
            return f"gives {name} that differ from the stock model's by {error:.2%}"
    return None


def _leak(lm: MaskedLM, examples: list[Example]) -> str | None:
    """Shapes stay the same, so any change at all is a leak, even one far below half precision's noise."""
    first, neighbour, *rest = examples
    changed = first._replace(input_ids=np.full_like(first.input_ids, neighbour.input_ids[0]))
    theirs = slice(len(first.targets), len(first.targets) + len(neighbour.targets))
    with evaluating(lm):
        before, after = (
            lm.predict(lm.layout([e, neighbour, *rest]).to(lm.device))[0][theirs] for e in (first, changed)
        )
    return None if torch.equal(before, after) else "lets one document see another"
