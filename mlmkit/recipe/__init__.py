"""The typed recipe: load, override, validate."""

from mlmkit.recipe.schema import Recipe, Source

__all__ = ["Recipe", "Source"]
