"""The loss of a stock transformers model, computed with as little work as the model allows."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from mlmkit.model.attention import FLASH, GROUPED
from mlmkit.model.batch import IGNORED, Batch, Layout
from mlmkit.model.dropout import CpuDropout
from mlmkit.model.head import FusedHead, loss_and_slope
from mlmkit.model.last_layer import LAST_LAYERS
from mlmkit.model.linear import PREFER_ONEDNN, OneDnnLinear
from mlmkit.model.padding import PADDED
from mlmkit.model.structure import final_projection, first_position, layers

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class Path(Enum):
    PACKED = "packed"
    """No padding, and logits only at the targets."""
    SPARSE = "sparse"
    """Padded, with logits only at the targets."""
    PLAIN = "plain"
    """The model's own padded forward: the reference for the others."""


class MaskedLM(nn.Module):
    """Trains `model`, already on its device, through a rewired copy that shares its weights.

    `model` itself stays as transformers built it, so it can be saved or compared against at any time.
    """

    def __init__(self, model: PreTrainedModel, path: Path, dtype: torch.dtype, pad_id: int) -> None:
        super().__init__()
        self.path, self.dtype, self.device = path, dtype, model.device
        on_gpu = self.device.type == "cuda"
        packed = path is Path.PACKED
        self.layout = Layout(packed, pad_id, first_position(model), multiple=64 if on_gpu else 8, pinned=on_gpu)
        self.network = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        self.head: FusedHead | None = None
        self._targets = torch.empty(0)
        if path is not Path.PLAIN:
            self._rewire(model)
        self._plain_layers = [layer.forward for layer in layers(self.network)]

    def _rewire(self, model: PreTrainedModel) -> None:
        on_gpu, packed, dtype = self.device.type == "cuda", self.layout.packed, self.dtype
        if name := final_projection(model):
            self.head = FusedHead(self.network.get_submodule(name), dtype)
            self.network.set_submodule(name, nn.Identity())
        if packed:
            self.network.config._attn_implementation = FLASH if on_gpu else GROUPED
        elif model._supports_attention_backend and model.config._attn_implementation == "sdpa":
            self.network.config._attn_implementation = PADDED
            self.layout = replace(self.layout, always_mask=False)
        if packed and (last_layer := LAST_LAYERS.get(model.config.model_type)):
            layer: Any = layers(self.network)[-1]
            layer.forward = MethodType(last_layer, layer)
        else:
            self.network.base_model.register_forward_hook(self._keep_targets)
        if self.device.type == "cpu":
            faster: dict[type, type] = {nn.Dropout: CpuDropout}
            if PREFER_ONEDNN and dtype == torch.float32:
                faster[nn.Linear] = OneDnnLinear
            for module in self.network.modules():
                module.__class__ = faster.get(type(module), type(module))
            table = self.network.get_input_embeddings()
            if self.head and type(table) is nn.Embedding and table.weight is self.head.decoder.weight:
                # The lookup's few rows are added into the head's gradient, not laid out in a table of zeros first.
                lookup = partial(F.embedding, weight=table.weight, padding_idx=table.padding_idx, sparse=True)
                table.forward = lookup  # type: ignore[method-assign]

    def forward(self, batch: Batch) -> Tensor:
        """The cross-entropy, summed over the batch's targets."""
        outputs = self._outputs(batch)
        if self.head:
            return self.head(outputs, batch.labels)
        return F.cross_entropy(outputs.float(), batch.labels, ignore_index=IGNORED, reduction="sum")

    @torch.no_grad()
    def predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """For each target, its cross-entropy and the most likely token."""
        outputs = self._outputs(batch)
        chunks: Iterable[Tensor] = self.head.logits(outputs) if self.head else [outputs]
        losses, guesses, done = [], [], 0
        for logits in chunks:
            labels = batch.labels[done : done + len(logits)]
            losses.append(F.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="none"))
            guesses.append(logits.argmax(-1))
            done += len(logits)
        return torch.cat(losses), torch.cat(guesses)

    def wrap_layers(self, checkpointed: bool, compiler: Compiler | None = None) -> None:
        """Set how the layers run, replacing any earlier setting.

        Args:
            checkpointed: Keep only each layer's input, and compute the rest again in the backward pass.
            compiler: Applied layer by layer. Identical layers then share one graph, which takes seconds and not
                minutes to build, and gradients reach DDP as each layer finishes.
        """
        compiler = compiler or (lambda function: function)
        for layer, plain in zip(layers(self.network), self._plain_layers, strict=True):
            # In this order, because `checkpoint` hides whatever it calls from a compiler around it.
            forward = compiler(plain)
            layer.forward = partial(checkpoint, forward, use_reentrant=False) if checkpointed else forward
        if self.head:
            self.head.loss_and_slope = compiler(loss_and_slope)

    def _outputs(self, batch: Batch) -> Tensor:
        """One row for each target: what the fused head takes, or logits if there is none."""
        self._targets = batch.targets
        packing = {}
        if self.path is Path.PACKED:
            packing = {
                "token_spans": batch.token_spans,
                "target_spans": batch.target_spans,
                "targets": batch.targets,
            }
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            outputs = self.network(**batch.inputs, **packing, return_dict=True).logits.flatten(0, 1)
        return outputs.index_select(0, batch.targets) if self.path is Path.PLAIN else outputs

    def _keep_targets(self, module: nn.Module, inputs: Any, output: Any) -> None:
        states = output["last_hidden_state"].flatten(0, 1)
        output["last_hidden_state"] = states.index_select(0, self._targets).unsqueeze(0)
