"""Load, check, repair, train and extend tokenizers."""

from mlmkit.vocab.encoder import TextEncoder
from mlmkit.vocab.extending import extend_tokenizer
from mlmkit.vocab.faults import Fault
from mlmkit.vocab.loading import (
    Report,
    check_tokenizer,
    load_tokenizer,
    mended_tokenizer,
    repair_command,
    repair_tokenizer,
)
from mlmkit.vocab.measuring import CorpusReport, measure_corpus
from mlmkit.vocab.saving import new_folder, save_tokenizer
from mlmkit.vocab.training import train_draft, train_tokenizer

__all__ = [
    "CorpusReport",
    "Fault",
    "Report",
    "TextEncoder",
    "check_tokenizer",
    "extend_tokenizer",
    "load_tokenizer",
    "measure_corpus",
    "mended_tokenizer",
    "new_folder",
    "repair_command",
    "repair_tokenizer",
    "save_tokenizer",
    "train_draft",
    "train_tokenizer",
]
