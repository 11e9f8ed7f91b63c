"""Which tokens make a word, told from their ids alone."""

from mlmkit.words.detector import Unit, WordBoundaryDetector
from mlmkit.words.segmenters import Segmenter
from mlmkit.words.vocabulary import vocabulary_size

__all__ = ["Segmenter", "Unit", "WordBoundaryDetector", "vocabulary_size"]
