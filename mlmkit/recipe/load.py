"""From a YAML file and `key=value` overrides to a validated recipe."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from mlmkit.errors import MlmkitError
from mlmkit.recipe.dump import flatten
from mlmkit.recipe.keys import explain, holds_text
from mlmkit.recipe.merging import Values, dotted, laid_over, leaves, with_values
from mlmkit.recipe.phases import phase_recipes, under_overrides
from mlmkit.recipe.schema import RECIPE_VERSION, Inherited, Recipe
from mlmkit.recipe.syntax import parse_yaml

BUNDLED = Path(__file__).parent.parent / "recipes"
MAX_RECIPE_BYTES = 4_000_000

Overrides = Iterable[str] | Mapping[str, Any]


class _Layer(NamedTuple):
    pairs: list[tuple[str, Any]]
    default_of: str | None = None
    """The bundled recipe or the script that these values come from. None if the user gave them."""


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}


def load_recipe(recipe: str | Path | Mapping[str, Any] | None = None, *overrides: Overrides) -> Recipe:
    """Read a recipe and apply overrides to it.

    Args:
        recipe: A YAML file, a bundled recipe's name, a mapping with a file's keys, or None to build one from the
            overrides alone.
        overrides: Lists such as `["optimizer.lr=5e-4"]`, or mappings from dotted keys to values. Later ones win.
    """
    if isinstance(recipe, Mapping):
        layers = _with_parents(recipe, Path(), ())
    else:
        layers = [] if recipe is None else _read(find_recipe(recipe, Path()), ())
    return _built([*layers, *map(_override_layer, overrides)])


def load_script_recipe(defaults: Values, *overrides: Overrides) -> Recipe:
    """The recipe of an old script's command line, where `defaults` stand for the flags that were left out."""
    return _built([_Layer(list(defaults.items()), "run_mlm.py"), *map(_override_layer, overrides)])


def given_keys(recipe: Recipe) -> set[str]:
    """The dotted keys whose values the user chose, and did not take from a default or a bundled recipe."""
    if (inherited := recipe._inherited.values) is None:
        return set(flatten(recipe, exclude_unset=True))
    return {key for key, value in flatten(recipe).items() if key not in inherited or inherited[key] != value}


def with_inherited(recipe: Recipe, changes: Values, removed: Iterable[str] = ()) -> Recipe:
    """`with_values`, where the changes count as inherited and not as the user's."""
    given, changed = given_keys(recipe), with_values(recipe, changes, removed)
    changed._inherited = Inherited(base_name(recipe), {k: v for k, v in flatten(changed).items() if k not in given})
    return changed


def base_name(recipe: Recipe) -> str | None:
    """The bundled recipe, or the old script, that the other values come from."""
    return recipe._inherited.source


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


def _override_layer(overrides: Overrides) -> _Layer:
    return _Layer(list(overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides)))


def _built(layers: list[_Layer]) -> Recipe:
    values: Values = {}
    given: set[str] = set()
    for pairs, default_of in layers:
        keys = list(dict.fromkeys(dotted(path) for path, value in leaves(pairs) if type(value) is not dict))
        values = laid_over(values, pairs)
        if "phases" not in keys:
            values = under_overrides(values, keys)
        given.update(() if default_of else keys)
    try:
        recipe = Recipe.model_validate(values)
    except pydantic.ValidationError as error:
        raise MlmkitError(explain(error)) from None
    phase_recipes(recipe)
    inherited = {key: value for key, value in flatten(recipe).items() if not any(_is_part(key, g) for g in given)}
    source = next((layer.default_of for layer in reversed(layers) if layer.default_of), None)
    recipe._inherited = Inherited(source, inherited)
    return recipe


def _is_part(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")


def _read(path: Path, children: tuple[Path, ...]) -> list[_Layer]:
    if path.resolve() in children:
        raise MlmkitError(f"{path}: the recipe extends itself")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise MlmkitError(f"{path}: too large for a recipe. To train on it, write data.train={path}")
    parsed = parse_yaml(path.read_bytes(), path)
    if not isinstance(parsed, dict):
        raise MlmkitError(f"{path}: not a recipe, which has keys such as `model:` and `data:`")
    if isinstance(version := parsed.get("version"), int) and version > RECIPE_VERSION:
        raise MlmkitError(f"{path}: recipe format {version} needs a newer mlmkit")
    is_stored_by_0_2 = "evaluation" not in parsed and path.name == "recipe.yaml" and path.with_name("run.json").exists()
    if is_stored_by_0_2 and isinstance(data := parsed.get("data"), dict) and data.get("validation"):
        data.pop("holdout", None)  # It was written out, but had no effect beside `validation`.
    name = path.stem if path.resolve().parent == BUNDLED.resolve() else None
    return _with_parents(parsed, path.parent, (*children, path.resolve()), name)


def _with_parents(
    values: Mapping[str, Any], folder: Path, children: tuple[Path, ...], bundled: str | None = None
) -> list[_Layer]:
    # A section whose lines are all commented out reads as null.
    pairs = [(key, value) for key, value in values.items() if value is not None and key != "extends"]
    parent = values.get("extends")
    return [*([] if parent is None else _read(find_recipe(str(parent), folder), children)), _Layer(pairs, bundled)]
