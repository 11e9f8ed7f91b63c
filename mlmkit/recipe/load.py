"""From a YAML file and `key=value` overrides to a validated recipe."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic

from mlmkit.errors import MlmkitError
from mlmkit.recipe.keys import explain, holds_text
from mlmkit.recipe.schema import ALTERNATIVES, RECIPE_VERSION, Recipe
from mlmkit.recipe.syntax import parse_yaml

BUNDLED = Path(__file__).parent.parent / "recipes"
MAX_RECIPE_BYTES = 4_000_000

Values = dict[str, Any]


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}


def load_recipe(recipe: str | Path | None = None, *overrides: Iterable[str] | Mapping[str, Any]) -> Recipe:
    """Read a recipe and apply overrides to it.

    Args:
        recipe: A YAML file, a bundled recipe's name, or None to build one from the overrides alone.
        overrides: Lists such as `["optimizer.lr=5e-4"]`, or mappings from dotted keys to values. Later ones win.
    """
    values = {} if recipe is None else _read(find_recipe(recipe, Path()), ())
    for layer in overrides:
        values = _merge(values, _nested(layer.items() if isinstance(layer, Mapping) else map(parse_override, layer)))
    try:
        return Recipe.model_validate(values)
    except pydantic.ValidationError as error:
        raise MlmkitError(explain(error)) from None


def find_recipe(name: str | Path, folder: Path) -> Path:
    """The file of that name in `folder`, or else the bundled recipe."""
    path, bundled = folder / Path(name).expanduser(), bundled_recipes()
    if path.is_file():
        return path
    if str(name) in bundled:
        return bundled[str(name)]
    raise MlmkitError(f"{name}: no such recipe file, and the bundled recipes are {', '.join(bundled)}")


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise MlmkitError(f"{override}: write an override as key=value, such as optimizer.lr=5e-4")
    is_yaml = text in ("", "null") or text.startswith(("[", "{", '"', "'"))
    if not is_yaml and (holds_text(key) or not re.fullmatch(r"[\w.+-]+", text)):
        return key, text  # In a name, YAML would misread `1.10`, `*.txt`, ` #` and `: `.
    return key, parse_yaml(text, f"the value of {key}")


def _read(path: Path, children: tuple[Path, ...]) -> Values:
    if path.resolve() in children:
        raise MlmkitError(f"{path}: the recipe extends itself")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise MlmkitError(f"{path}: too large for a recipe. To train on it, write data.train={path}")
    parsed = parse_yaml(path.read_bytes(), path)
    if not isinstance(parsed, dict):
        raise MlmkitError(f"{path}: not a recipe, which has keys such as `model:` and `data:`")
    if isinstance(version := parsed.get("version"), int) and version > RECIPE_VERSION:
        raise MlmkitError(f"{path}: recipe format {version} needs a newer mlmkit")
    # A section whose lines are all commented out reads as null.
    values = _nested((str(key), value) for key, value in parsed.items() if value is not None)
    if (parent := values.pop("extends", None)) is None:
        return values
    return _merge(_read(find_recipe(str(parent), path.parent), (*children, path.resolve())), values)


def _nested(pairs: Iterable[tuple[str, Any]]) -> Values:
    values: Values = {}
    for dotted_key, value in pairs:
        for key in reversed(dotted_key.split(".")):
            value = {key: value}
        values = _merge(values, value, replace_alternatives=False)
    return values


def _merge(base: Values, changes: Values, *, replace_alternatives: bool = True, at: str = "") -> Values:
    """`changes` laid over `base`. Setting `training.steps` drops an inherited `training.epochs`."""
    merged = dict(base)
    if replace_alternatives:
        for chosen, dropped in ALTERNATIVES.get(at, {}).items():
            if changes.get(chosen) is not None and base.get(chosen) is None:
                merged = {key: value for key, value in merged.items() if key not in dropped}
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            inner = f"{at}.{key}".lstrip(".")
            value = _merge(merged[key], value, replace_alternatives=replace_alternatives, at=inner)
        merged[key] = value
    return merged
