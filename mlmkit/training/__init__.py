"""The run: plan, loop, checkpoints, evaluation and export."""

from mlmkit.training.run import train
from mlmkit.training.tokenizer import recipe_tokenizer

__all__ = ["recipe_tokenizer", "train"]
