"""Which tokens make a word, told from their ids alone."""

from mlmkit.words.detector import Unit, WordBoundaryDetector, reference_detector
from mlmkit.words.segmenters import Segmenter
from mlmkit.words.vocabulary import vocabulary_size

__all__ = ["Segmenter", "Unit", "WordBoundaryDetector", "reference_detector", "vocabulary_size"]
