"""transformers' SDPA attention for padded batches, without its look at the mask, which waits for the GPU."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PADDED = "mlmkit_padded"


def _mask(*, attention_mask: Tensor | None = None, **arguments: Any) -> Tensor | None:
    if attention_mask is not None:  # A batch has one only if it has padding.
        arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return sdpa_mask(attention_mask=attention_mask, **arguments)


AttentionInterface.register(PADDED, sdpa_attention_forward)
AttentionMaskInterface.register(PADDED, _mask)
