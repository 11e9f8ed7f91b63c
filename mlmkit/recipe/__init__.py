"""The typed recipe: load, override, validate."""

from mlmkit.recipe.load import bundled_recipes, load_recipe
from mlmkit.recipe.schema import Recipe, Source

__all__ = ["Recipe", "Source", "bundled_recipes", "load_recipe"]
