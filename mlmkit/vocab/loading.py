"""Load, check and repair: three uses of one reading and one set of checks."""

import logging
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mlmkit.errors import MlmkitError, first_line
from mlmkit.vocab import checks
from mlmkit.vocab.checks.files import file_faults
from mlmkit.vocab.checks.usage import mend_python_only, model_faults, word_faults
from mlmkit.vocab.classes import is_python_only, named_class, python_tokenizer
from mlmkit.vocab.draft import Draft
from mlmkit.vocab.faults import Fault, UnreadableError
from mlmkit.vocab.files import Files, locate
from mlmkit.vocab.measuring import CorpusReport, measure_corpus
from mlmkit.vocab.pipeline import Json
from mlmkit.vocab.reading import read_draft
from mlmkit.vocab.saving import new_folder, save_tokenizer
from mlmkit.words import vocabulary_size

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    faults: list[Fault]
    corpus: CorpusReport | None = None


def load_tokenizer(name_or_path: str | Path) -> "PreTrainedTokenizerBase":
    """Load a hub name, a folder or a vocabulary file, checked and ready to train with.

    Faults whose cure changes no valid encoding are mended in memory and logged. Any other that repair can
    mend raises MlmkitError, with the command to run.
    """
    tokenizer, faults = _mended(locate(name_or_path))
    if stopping := [fault for fault in faults if fault.mended_by == "repair"]:
        found = "".join(f"\n  {fault}" for fault in stopping)
        raise MlmkitError(
            f"the tokenizer {name_or_path} would corrupt the training data:{found}\n"
            f"Repair it, then name the new folder as tokenizer.pretrained:\n  {repair_command(name_or_path)}"
        )
    for fault in faults:
        outcome = "Mended in memory" if fault.mended_by else "Not mended"
        log.warning("tokenizer %s: %s. %s: %s.", name_or_path, fault, outcome, fault.cure)
    tokenizer.name_or_path = str(name_or_path)
    return tokenizer


def mended_tokenizer(name_or_path: str | Path) -> "PreTrainedTokenizerBase":
    """What `repair_tokenizer` would write."""
    return _mended(locate(name_or_path))[0]


def check_tokenizer(
    name_or_path: str | Path, texts: Iterable[str] | None = None, model: str | Path | None = None
) -> Report:
    """Every fault of a tokenizer and, given `texts`, how well it suits them.

    Its ids are compared with the config of `model`, or else with a config.json that lies beside it.
    """
    files = locate(name_or_path)
    config = _model_config(model) if model else None
    try:
        tokenizer, faults = _mended(files, config)
    except UnreadableError as error:
        cure = "put that right, or fetch the files again"
        return Report([Fault("unreadable", str(error), "nothing can load this tokenizer", cure, None)])
    faults += word_faults(tokenizer)
    return Report(faults, None if texts is None else measure_corpus(tokenizer, texts, _as_shipped(files)))


def repair_tokenizer(name_or_path: str | Path, output: str | Path) -> list[Fault]:
    """Write a mended copy into a new folder. Returns the faults; those without `mended_by` remain."""
    with new_folder(output) as folder:
        tokenizer, faults = _mended(locate(name_or_path))
        save_tokenizer(tokenizer, folder)
        return [*faults, *word_faults(tokenizer)]


def repair_command(name_or_path: str | Path) -> str:
    output = f"{Path(name_or_path).resolve().stem}-repaired"
    return shlex.join(["mlmkit", "tokenizer", "repair", str(name_or_path), "--output", output])


def _mended(files: Files, model_config: Json | None = None) -> tuple["PreTrainedTokenizerBase", list[Fault]]:
    if name := _python_class(files):
        tokenizer = python_tokenizer(name, files.origin)
        size, faults = vocabulary_size(tokenizer), list(mend_python_only(tokenizer))
    else:
        draft = read_draft(files)
        size, faults = draft.next_id(), [*file_faults(files), *checks.mend(draft)]
        try:
            tokenizer = draft.build()
        except Exception as error:  # The tokenizers library raises nothing more specific.
            raise UnreadableError(f"{files.vocabulary} cannot be loaded: {first_line(error)}") from error
    return tokenizer, [*faults, *model_faults(tokenizer, size, model_config or files.config("config.json"))]


def _as_shipped(files: Files) -> Draft | None:
    """The tokenizer with only those faults mended that keep it from running."""
    if _python_class(files):
        return None
    draft = read_draft(files)
    for check in checks.TO_RUN:
        list(check(draft))
    return draft


def _python_class(files: Files) -> str | None:
    name = named_class(files.config("tokenizer_config.json"), files.config("config.json"))
    return name if name and is_python_only(name) else None


def _model_config(model: str | Path) -> Json:
    if config := locate(model).config("config.json"):
        return config
    raise MlmkitError(f"{model} has no config.json; give a model's hub name or folder")
