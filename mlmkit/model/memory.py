"""How many tokens a device can take at a time."""

import ctypes
import os
import platform

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mlmkit.model.forward import MaskedLM
from mlmkit.model.probe import random_examples
from mlmkit.model.structure import layers

# Beyond these, larger micro-batches are no faster.
_MOST_TOKENS = {"cuda": 65_536, "cpu": 4096}
_LEAST_CPU_BYTES = 2**27
_HEAD_BYTES = 2**30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def fitting_tokens(
    lm: MaskedLM, tokenizer: PreTrainedTokenizerBase, max_length: int, checkpointed: bool = False
) -> int:
    """The micro-batch size, from what autograd keeps for each token. Call it before `wrap_layers`."""
    length = min(max_length, 512)
    # The difference leaves out what a batch of any size keeps, such as half-precision copies of the weights.
    one, two = (_saved_bytes(lm, tokenizer, [length] * count) for count in (1, 2))
    per_token = (two - one) / length
    if not (lm.layout.packed and lm.device.type == "cuda"):
        per_token *= max_length / length  # At worst it is all attention scores, which grow with the length.
    if checkpointed:
        # One layer at a time is alive in full. The others keep their input, a small part of that.
        per_token *= min(1, 1 / max(1, len(layers(lm.network))) + 1 / 8)

    weight_bytes = sum(weight.nbytes for weight in lm.parameters())
    if lm.device.type == "cuda":
        torch.cuda.empty_cache()
        # Gradients, two moments, DDP's buckets and half-precision weights; the margin is for the backward pass.
        budget = 0.6 * (torch.cuda.mem_get_info(lm.device)[0] - 5 * weight_bytes - _HEAD_BYTES)
    else:
        # Not from the free memory, which varies: a resumed run must add its gradients up in the same order.
        budget = max(_LEAST_CPU_BYTES, 4 * weight_bytes)
    most = _MOST_TOKENS[lm.device.type]
    return max(1, int(min(most, budget / per_token)) // max_length) * max_length


def _saved_bytes(lm: MaskedLM, tokenizer: PreTrainedTokenizerBase, lengths: list[int]) -> int:
    storages = {}

    def note(tensor: Tensor) -> None:
        # Held, so that no other tensor takes its address.
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        lm.train()(lm.layout(random_examples(tokenizer, lengths)).to(lm.device))
    total = sum(storage.nbytes() for storage in storages.values())
    storages.clear()
    return total


def tune_cpu_memory() -> None:
    """Process-wide settings for training on the CPU. Call it before the first forward pass."""
    # oneDNN and torch's wrapper each cache kernels for 1,024 shapes, which takes a gigabyte when shapes vary.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    # Memory that goes back to the kernel has to be mapped and zeroed again in the next step, so glibc keeps it.
    # Only vocabulary-sized tensors go back, as they would fragment the heap; huge pages make those cheap.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**26)
