"""Trace a model's forward pass on fake CUDA tensors: `python -m tests.fake_cuda TYPE TOKENIZER`.

It gets a process to itself, because faking a device changes torch for good.
Autograd needs a real device, so the backward pass is not traced here.
"""

import gc
import os
import re
import sys
from functools import partial

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from transformers.initialization import no_init_weights

from mlmkit.model.fast import ForwardPath, Layout, MaskedLM, Tuning, encoder
from mlmkit.model.fast.compiling import compiled
from mlmkit.vocab import load_tokenizer
from tests.models import some_examples, tiny_model


def trace(kind, tokenizer):
    # Without these, autocast turns itself off.
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.cuda.is_bf16_supported = lambda: True
    template, counter = tiny_model(kind, tokenizer), CompileCounterWithBackend("eager")
    batch = Layout(True, tokenizer.pad_token_id, multiple=64)(some_examples(tokenizer))
    with FakeTensorMode(allow_non_fake_inputs=True):
        with torch.device("cuda"), no_init_weights():  # A truncated normal looks at the values that it draws.
            model = type(template)(template.config)
        encoder.compiled = partial(compiled, backend=counter, fullgraph=True)
        lm = MaskedLM(model, tokenizer.pad_token_id).train()
        lm.tune(Tuning(ForwardPath.PACKED, torch.bfloat16, compiled=True))
        loss = lm(batch.to(lm.device))
    kernels = sum(bool(re.search("_flash_attention_forward|window_attention", graph.code)) for graph in counter.graphs)
    return f"a {loss.dtype} loss on {loss.device}, through {kernels} graphs with a packed kernel"


if __name__ == "__main__":
    gc.disable()  # torch 2.11 crashes when it collects what the trace leaves.
    print(trace(sys.argv[1], load_tokenizer(sys.argv[2])), flush=True)
    os._exit(0)
