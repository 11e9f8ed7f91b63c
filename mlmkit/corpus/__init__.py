"""Text tokenised once into shards on disk, and served as each step's sequences."""

from mlmkit.corpus.cache import cache_folder
from mlmkit.corpus.preparation import Corpus, prepare
from mlmkit.corpus.sequences import Rows, Sequences
from mlmkit.corpus.summary import Summary

__all__ = ["Corpus", "Rows", "Sequences", "Summary", "cache_folder", "prepare"]
