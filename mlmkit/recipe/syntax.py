"""YAML without its traps: `5e-4` is a number, `no`, `010` and dates are text, and a key cannot repeat."""

import re
from collections.abc import Hashable
from typing import Any

import yaml

from mlmkit.errors import MlmkitError, first_line

MAX_VALUES = 1_000_000

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: Any = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either this loader or a standard one would take for something else."""


for _tag, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(text: str | bytes, origin: object) -> Any:
    try:
        parsed = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MlmkitError(f"{origin}{line}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise MlmkitError(f"{origin}, byte {error.position}: {error.reason}; save it as UTF-8 text") from None
    except (ValueError, LookupError, RecursionError) as error:
        raise MlmkitError(f"{origin}: {first_line(error)}") from None
    # A few aliases can stand for billions of values, or for themselves.
    values = [parsed]
    for value in values:
        values.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
        if len(values) > MAX_VALUES:
            raise MlmkitError(f"{origin}: its aliases expand to over {MAX_VALUES:,} values")
    return parsed


def write_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
