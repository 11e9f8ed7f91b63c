"""Which words to hide, for the trainer and for the library collator."""

from mlmkit.masking.collator import WholeWordMaskCollator
from mlmkit.masking.masker import Masker

__all__ = ["Masker", "WholeWordMaskCollator"]
