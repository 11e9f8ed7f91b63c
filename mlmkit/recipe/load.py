"""From a YAML file and `key=value` overrides to a validated recipe."""

import difflib
import re
import typing
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml

from mlmkit.errors import MlmkitError
from mlmkit.recipe.schema import ALTERNATIVES, RECIPE_VERSION, Recipe

BUNDLED = Path(__file__).parent.parent / "recipes"
MAX_RECIPE_BYTES = 4_000_000
MAX_RECIPE_VALUES = 1_000_000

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
        raise MlmkitError(_explain(error)) from None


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
    if not text.startswith(("[", "{", '"', "'")) and not re.fullmatch(r"[\w.+-]+", text):
        return key, text  # A glob or a path, in which YAML would read `*`, ` #` and `: ` as syntax.
    return key, _parse(text, f"the value of {key}")


class _Loader(yaml.SafeLoader):
    """YAML without its traps: `5e-4` is a number, `no`, `010` and dates are text, a key cannot repeat."""

    yaml_implicit_resolvers: Any = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def _parse(text: str | bytes, origin: object) -> Any:
    try:
        parsed = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MlmkitError(f"{origin}{line}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise MlmkitError(f"{origin}, byte {error.position}: {error.reason}; save it as UTF-8 text") from None
    except RecursionError:
        raise MlmkitError(f"{origin}: nested too deeply") from None
    # A few aliases can stand for billions of values, or for themselves.
    values = [parsed]
    for value in values:
        values.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
        if len(values) > MAX_RECIPE_VALUES:
            raise MlmkitError(f"{origin}: its aliases expand to over {MAX_RECIPE_VALUES:,} values")
    return parsed


def _read(path: Path, children: tuple[Path, ...]) -> Values:
    if path.resolve() in children:
        raise MlmkitError(f"{path}: the recipe extends itself")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise MlmkitError(f"{path}: too large for a recipe. To train on it, write data.train={path}")
    parsed = _parse(path.read_bytes(), path)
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
            if changes.get(chosen) is not None:
                merged = {key: value for key, value in merged.items() if key not in dropped}
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            inner = f"{at}.{key}".lstrip(".")
            value = _merge(merged[key], value, replace_alternatives=replace_alternatives, at=inner)
        merged[key] = value
    return merged


def _explain(error: pydantic.ValidationError) -> str:
    # A misspelt key also makes the right one go missing, so it is reported first.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    known = _dotted_keys(Recipe)
    names = [part for part in problem["loc"] if isinstance(part, str)]
    if problem["type"] == "extra_forbidden":
        return f"{'.'.join(names)}: no such key; did you mean {_nearest('.'.join(names), known)}?"
    while names and ".".join(names) not in known:
        names.pop()  # pydantic appends the member of a union that it tried.
    key = ".".join(names) or "recipe"
    if problem["type"] == "missing":
        needed = {"model": "model.pretrained or model.type", "data": "data.train"}.get(key, key)
        return f"the recipe needs {needed}"
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        message = f"expected a section with keys such as {next(k for k in known if k.startswith(key + '.'))}"
    given = "" if isinstance(problem["input"], dict) else f" (got {problem['input']!r:.80})"
    return f"{key}: {message[0].lower()}{message[1:]}{given}"


def _nearest(key: str, known: list[str]) -> str:
    def likeness(candidate: str) -> float:
        whole = difflib.SequenceMatcher(None, key, candidate).ratio()
        return whole + difflib.SequenceMatcher(None, key.split(".")[-1], candidate.split(".")[-1]).ratio()

    return "optimizer.lr" if key.endswith("learning_rate") else max(known, key=likeness)


def _dotted_keys(annotation: Any) -> list[str]:
    if not (isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel)):
        return [key for argument in typing.get_args(annotation) for key in _dotted_keys(argument)]
    keys = []
    for name, field in annotation.model_fields.items():
        keys += [name, *(f"{name}.{key}" for key in _dotted_keys(field.annotation))]
    return keys
