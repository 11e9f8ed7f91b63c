"""Several models on one text."""

from collections.abc import Sequence
from typing import Any

from mlmkit.corpus import prepare
from mlmkit.masking import Masker
from mlmkit.model import choose_path
from mlmkit.model.build import load_model
from mlmkit.model.fit import fit_tokenizer, position_limit
from mlmkit.model.memory import fitting_tokens
from mlmkit.recipe.schema import Data, Masking
from mlmkit.training.evaluation import Totals, evaluate
from mlmkit.training.feed import Feed
from mlmkit.training.ranks import Ranks
from mlmkit.vocab import load_tokenizer


def compare_models(names: Sequence[str], data: Data, masking: Masking) -> list[dict[str, Any]]:
    """Each model's metrics on all of `data.train`, in sequences that all of them can take.

    Models with the same `masks` number were given the same tokens and masks; only their figures compare exactly.
    """
    rows = []
    digests: dict[str, int] = {}
    with Ranks() as ranks:
        limits = filter(None, (position_limit(load_model(name)) for name in names))
        data = data.model_copy(update={"holdout": 0.0, "max_length": min([data.max_length, *limits])})
        for name in names:
            tokenizer, model = load_tokenizer(name), load_model(name)
            fit_tokenizer(model, name, tokenizer, is_own=True)
            lm = choose_path(model.to(ranks.device), tokenizer, ranks.precision("auto"), data.max_length)
            corpus = prepare(data, tokenizer, masking.unit)
            tokens = fitting_tokens(lm, tokenizer, data.max_length)
            feed = Feed(Masker(tokenizer, masking), lm.layout, tokens, ranks.index, ranks.count)
            totals = Totals(*ranks.sum(evaluate(lm, feed, corpus.train, masking.eval_rate)))
            metrics = {key.removeprefix("eval_"): value for key, value in totals.metrics().items()}
            masks = digests.setdefault(corpus.digest, len(digests) + 1)
            rows.append({"model": name, **metrics, "masked_tokens": int(totals.tokens), "masks": masks})
    return rows
