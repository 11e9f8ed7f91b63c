"""`mlmkit recipes`: list, show and copy the bundled recipes."""

import json
from pathlib import Path
from typing import Annotated

import typer

from mlmkit.cli.console import output, printable
from mlmkit.errors import MlmkitError

app = typer.Typer(help="List, show and copy the bundled recipes.")

Name = Annotated[str, typer.Argument(help="A bundled recipe.")]


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_recipes()


@app.command("list")
def list_recipes() -> None:
    """Each recipe's name and purpose."""
    from mlmkit.recipe import bundled_recipes

    for name in bundled_recipes():
        output.print(f"{name:19}{_text(name).splitlines()[0].removeprefix('# ')}")


@app.command()
def show(name: Name) -> None:
    """Print a recipe."""
    typer.echo(_text(name), nl=False)


@app.command()
def copy(name: Name, target: Annotated[Path, typer.Argument(help="A new file, or a folder.")] = Path()) -> None:
    """Copy a recipe, to edit it."""
    text = _text(name)
    if target.is_dir():
        target /= f"{name}.yaml"
    if target.exists():
        raise MlmkitError(f"{target} already exists; name another file")
    target.write_text(text, encoding="utf-8")
    output.print(f"Wrote {printable(str(target))}")


@app.command()
def schema() -> None:
    """Print the recipes' JSON Schema, for an editor."""
    from mlmkit.recipe.dump import json_schema

    typer.echo(json.dumps(json_schema(), indent=2))


def _text(name: str) -> str:
    from mlmkit.recipe import bundled_recipes

    if name not in (recipes := bundled_recipes()):
        raise MlmkitError(f"{name}: no such recipe; there are {', '.join(recipes)}")
    return recipes[name].read_text(encoding="utf-8")
