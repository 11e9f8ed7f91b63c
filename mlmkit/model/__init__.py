"""Stock transformers models, and the ways to run them without wasted work."""

from mlmkit.model.batch import Batch, Example, Layout
from mlmkit.model.forward import MaskedLM, Path
from mlmkit.model.probe import choose_path
from mlmkit.model.structure import evaluating, layers

__all__ = ["Batch", "Example", "Layout", "MaskedLM", "Path", "choose_path", "evaluating", "layers"]
