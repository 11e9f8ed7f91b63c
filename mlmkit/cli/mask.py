"""`mlmkit mask`: show the words of some text, and which of them would be hidden."""

import functools
import json
import os
import re
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.text import Text

from mlmkit.cli.console import output, printable
from mlmkit.errors import MlmkitError

if TYPE_CHECKING:
    from mlmkit.ragged import Bools, Ints
    from mlmkit.recipe import Recipe
    from mlmkit.sources import Document
    from mlmkit.words import Terms

_COLOURS = ("cyan", "yellow")
_PHRASES_SHOWN = 20
# A space beside punctuation or a Chinese character may be the tokenizer's own, as in BERT's `don ' t`.
_PADDING = re.compile(r"(?<=[\W_\u3040-\u9fff]) | (?=[\W_\u3040-\u9fff])")


def mask(
    subject: Annotated[
        str,
        typer.Argument(metavar="TEXT|FILE|RECIPE", help="Text or a file, with --tokenizer; or a recipe."),
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="Recipe keys, such as masking.spans.geometric=0.2."),
    ] = None,
    tokenizer_name: Annotated[
        str | None, typer.Option("--tokenizer", "-t", help="A hub name, a folder or a vocabulary file.")
    ] = None,
    unit: Annotated[Literal["word", "marker", "token"] | None, typer.Option(help="What is hidden as one.")] = None,
    rate: Annotated[float | None, typer.Option(help="The share of words to hide.")] = None,
    seed: Annotated[int | None, typer.Option(help="Draw other masks.")] = None,
    documents: Annotated[int, typer.Option("--documents", "-n", min=1, help="How many to show.")] = 5,
) -> None:
    """Show the words of a text, with the masked ones in ⟦brackets⟧, and the realised rate."""
    import numpy as np

    from mlmkit.masking import Masker
    from mlmkit.run import recipe_tokenizer
    from mlmkit.run.sizing import sized_for_this_machine

    options = {"masking.unit": unit, "masking.rate": rate, "seed": seed}
    changes = [f"{key}={value}" for key, value in options.items() if value is not None] + (overrides or [])
    recipe, shown = _recipe_and_documents(subject, tokenizer_name, changes, documents)
    recipe = sized_for_this_machine(recipe, may_prepare=False)
    tokenizer = recipe_tokenizer(recipe)
    terms, phrases = _terms_and_phrases(recipe, tokenizer)
    ids, starts, bounds = _words(recipe, tokenizer, shown)
    starts = terms.apply(ids, starts, bounds) if terms else starts
    rng = np.random.default_rng(recipe.seed)
    _, is_target = Masker(tokenizer, recipe.masking).mask(ids, starts, bounds, rng)

    for begin, end in pairwise(bounds):
        output.print(render_words(tokenizer, ids[begin:end], starts[begin:end], is_target[begin:end]), end="\n\n")
    output.print(
        f"Masked {is_target[starts].sum():,} of {starts.sum():,} words ({is_target[starts].mean():.1%}) and "
        f"{is_target.sum():,} of {len(ids):,} tokens ({is_target.mean():.1%}); "
        f"the rate asked for is {recipe.masking.rate:.1%}."
    )
    if phrases:
        learned = phrases.read_text(encoding="utf-8").split("\n")[:-1]
        first = "".join(f"\n  {phrase}" for phrase in learned[:_PHRASES_SHOWN])
        output.print(printable(f"\n{len(learned):,} learned phrases are in {phrases}{first}"))


def _terms_and_phrases(recipe: "Recipe", tokenizer: Any) -> tuple["Terms | None", Path | None]:
    """What training hides as one besides words, and the file of the phrases among it. They need the prepared corpus."""
    from mlmkit.cli.progress import shown_progress
    from mlmkit.corpus import prepare
    from mlmkit.words import Terms, read_terms

    masking = recipe.masking
    if not masking.phrases:
        return None if masking.terms is None else Terms(tokenizer, read_terms(masking.terms)), None
    with shown_progress() as observer:
        corpus = prepare(recipe.data, tokenizer, masking, observer.preparing, observer.read)
    return corpus.train.terms, corpus.phrases


def _words(recipe: "Recipe", tokenizer: Any, documents: list["Document"]) -> tuple["Ints", "Bools", "Ints"]:
    """The ids, word starts and bounds that preparing gives these documents."""
    import numpy as np

    from mlmkit.corpus.encoding import DocumentEncoder
    from mlmkit.ragged import row_bounds

    encoder = DocumentEncoder(tokenizer, recipe.masking, join=False)
    # One at a time, since they may come from sources with and without word_refs.
    encoded = [encoder.encode([document]) for document in documents]
    bounds = row_bounds([len(each.ids) for each in encoded])
    if not bounds[-1]:
        raise MlmkitError("there is no text to mask")
    ids = np.concatenate([each.ids for each in encoded], dtype=np.int64)
    return ids, np.concatenate([each.starts for each in encoded]), bounds


def _recipe_and_documents(
    subject: str, tokenizer: str | None, changes: list[str], documents: int
) -> tuple["Recipe", list["Document"]]:
    """Text and files get a recipe too, so that the same keys apply to them."""
    from mlmkit.recipe import bundled_recipes, load_recipe
    from mlmkit.recipe.phases import phase_recipes
    from mlmkit.sources import Document, read_documents

    is_file = os.path.isfile(subject)  # noqa: PTH113 (pathlib raises on text that is too long for a name)
    is_yaml = subject.endswith((".yaml", ".yml")) and (is_file or not tokenizer)
    if is_yaml or (subject in bundled_recipes() and not tokenizer):
        chosen = [f"tokenizer.pretrained={json.dumps(tokenizer, ensure_ascii=False)}"] if tokenizer else []
        recipe = phase_recipes(load_recipe(subject, chosen + changes))[0]
    elif tokenizer:
        stand_ins = {"model.pretrained": tokenizer, "data.train": subject if is_file else "text"}
        quoted = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in stand_ins.items()]
        recipe = load_recipe(None, quoted + changes)
        if not is_file:
            if recipe.masking.phrases:
                raise MlmkitError("masking.phrases are learned from a corpus; give a file or a recipe, not text")
            return recipe, [Document(subject.encode(errors="replace").decode(), key="")]
    else:
        raise MlmkitError(
            "to mask text or a file, name a tokenizer, as in --tokenizer google-bert/bert-base-uncased; "
            f"or give a recipe: a .yaml file or one of {', '.join(bundled_recipes())}"
        )
    return recipe, list(islice(chain.from_iterable(map(read_documents, recipe.data.train)), documents))


def render_words(tokenizer: Any, ids: "Ints", starts: "Bools", is_target: "Bools") -> Text:
    """One row's words in alternating colours, with the masked ones in ⟦brackets⟧. Takes the unmasked ids.

    Every space is a word boundary and every boundary is a space, so it reads the same without colour.
    A space inside a term shows as ␣.
    """
    pieces = _visible_pieces(tokenizer)
    begins = [place for place in range(len(ids)) if starts[place] or place == 0]
    words = []
    for number, (begin, end) in enumerate(pairwise([*begins, len(ids)])):
        spelled = b"".join(pieces[index] for index in ids[begin:end]).decode(errors="backslashreplace")
        word = "␣".join(printable(_PADDING.sub("", spelled).replace("\n", "↵")).split()) or "␣"
        colour = _COLOURS[number % 2]
        words.append(Text(f"⟦{word}⟧", f"reverse {colour}") if is_target[begin] else Text(word, colour))
    return Text(" ").join(words)


@functools.lru_cache(1)
def _visible_pieces(tokenizer: Any) -> list[bytes]:
    from mlmkit.words.spelling import spell_vocabulary
    from mlmkit.words.vocabulary import special_ids

    pieces = spell_vocabulary(tokenizer)
    for index in {*special_ids(tokenizer), *tokenizer.all_special_ids}:
        pieces[index] = tokenizer.convert_ids_to_tokens(index).encode()
    return pieces
