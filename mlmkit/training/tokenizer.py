"""The tokenizer that a recipe describes."""

import hashlib
import logging

from filelock import FileLock
from transformers import PreTrainedTokenizerBase

from mlmkit import atomic
from mlmkit.corpus import cache_folder
from mlmkit.recipe import Recipe
from mlmkit.recipe.schema import TokenizerTraining
from mlmkit.sources import fingerprint, sample_texts
from mlmkit.vocab import extend_tokenizer, load_tokenizer, save_tokenizer, train_tokenizer

log = logging.getLogger(__name__)


def recipe_tokenizer(recipe: Recipe) -> PreTrainedTokenizerBase:
    """Load, extend or train it."""
    settings = recipe.tokenizer
    if settings.train:
        return _trained(recipe, settings.train)
    tokenizer = load_tokenizer(str(settings.pretrained or recipe.model.pretrained))
    if settings.extend:
        return extend_tokenizer(
            tokenizer, sample_texts(recipe.data.train, settings.extend.sample_characters), settings.extend
        )
    return tokenizer


def _trained(recipe: Recipe, settings: TokenizerTraining) -> PreTrainedTokenizerBase:
    """Trained once and kept, because a second training can number the same tokens differently."""
    key = hashlib.sha256(f"{fingerprint(recipe.data.train)}{settings.model_dump_json()}".encode()).hexdigest()
    folder = cache_folder(recipe.data) / f"tokenizer-{key[:24]}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            log.info("Training a tokenizer of %s entries.", f"{settings.vocab_size:,}")
            tokenizer = train_tokenizer(sample_texts(recipe.data.train, settings.sample_characters), settings)
            with atomic.staged_folder(folder) as staging:
                save_tokenizer(tokenizer, staging)
    return load_tokenizer(folder)
