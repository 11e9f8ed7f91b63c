"""Load, check, repair, train and extend tokenizers."""

from mlmkit.vocab.checks.usage import model_faults
from mlmkit.vocab.encoder import TextEncoder
from mlmkit.vocab.faults import Fault
from mlmkit.vocab.loading import Report, check_tokenizer, load_tokenizer, repair_tokenizer
from mlmkit.vocab.measuring import CorpusReport, measure_corpus
from mlmkit.vocab.saving import save_tokenizer
from mlmkit.vocab.training import train_tokenizer

__all__ = [
    "CorpusReport",
    "Fault",
    "Report",
    "TextEncoder",
    "check_tokenizer",
    "load_tokenizer",
    "measure_corpus",
    "model_faults",
    "repair_tokenizer",
    "save_tokenizer",
    "train_tokenizer",
]
