"""`mlmkit prepare`."""

from mlmkit.cli.arguments import RecipeArguments, read_recipe
from mlmkit.cli.console import is_main_process, output


def prepare(arguments: RecipeArguments = None) -> None:
    """Tokenise a recipe's corpus into the cache, as `train` would. It needs no GPU and no model."""
    recipe, switches = read_recipe(arguments)

    from mlmkit.cli.progress import shown_progress
    from mlmkit.recipe.phases import phase_recipes
    from mlmkit.run import recipe_tokenizer
    from mlmkit.run.setup import read_corpus
    from mlmkit.run.sizing import sized_for_this_machine
    from mlmkit.vocab import load_tokenizer

    with shown_progress() as observer:
        parent = recipe.training.branch_from
        recipe = sized_for_this_machine(recipe, switches.cpu, observer, may_prepare=not parent)
        tokenizer = load_tokenizer(parent) if parent else recipe_tokenizer(recipe)
        summaries = [str(read_corpus(phase, tokenizer, observer).summary) for phase in phase_recipes(recipe)]
    if is_main_process():
        output.print("\n".join(summaries))
