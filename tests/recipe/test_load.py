import pytest

from mlmkit import MlmkitError, load_recipe
from mlmkit.recipe.dump import to_yaml

BASE = "model:\n  pretrained: some/model\ndata:\n  train: é.txt\noptimizer:\n  lr: 5e-4\ntraining:\n  epochs: 2\n"


@pytest.fixture
def written(tmp_path):
    def write(text=BASE, name="recipe.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def test_numbers_are_numbers_and_text_is_text(written):
    overrides = [
        "training.tokens=1e6",
        "data.validation=*.txt",
        "data.column=no",
        "output_dir=2027-01-02",
        "seed=1_000",
    ]
    recipe = load_recipe(written(), overrides)
    assert (recipe.optimizer.lr, recipe.training.tokens, recipe.seed) == (5e-4, 10**6, 1000)
    assert (recipe.data.validation[0].path, recipe.data.train[0].column) == ("*.txt", "no")
    assert str(recipe.output_dir) == "2027-01-02"


@pytest.mark.parametrize("name", ["007", "12", "1.10", "1e3", "2027_01", "a #1", "a: b"])
def test_a_name_that_looks_like_something_else_is_kept_as_written(name, written):
    recipe = load_recipe(written(), [f"output_dir={name}", f"data.train={name}", f"model.pretrained={name}"])
    assert str(recipe.output_dir) == recipe.data.train[0].path == recipe.model.pretrained == name


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (BASE, "utf-8-sig"),
        (BASE, "utf-16"),
        (BASE.replace("\n", "\r\n"), "utf-8"),
        (BASE + "masking:\n  # rate: 0.3\n", "utf-8"),
    ],
)
def test_a_recipe_as_editors_save_it_is_the_same_recipe(text, encoding, written):
    assert load_recipe(written(text, "other.yaml", encoding)) == load_recipe(written())


def test_an_override_replaces_the_inherited_alternative(written):
    assert load_recipe(written(), ["training.steps=5"]).training.epochs is None
    with pytest.raises(MlmkitError, match="only one of steps and tokens"):
        load_recipe(written(), ["training.steps=5", "training.tokens=5"])


def test_another_pretrained_model_keeps_the_recipes_config(written):
    recipe = load_recipe(written(), ["model.config.dropout=0"], ["model.pretrained=other"])
    assert recipe.model.config == {"dropout": 0}


def test_a_recipe_extends_a_file_beside_it_or_a_bundled_one(written):
    written()
    child = load_recipe(written("extends: recipe.yaml\noptimizer.warmup: 7\ntraining: {steps: 9}", "child.yaml"))
    assert (child.optimizer.lr, child.optimizer.warmup, child.training.steps, child.training.epochs) == (
        5e-4,
        7,
        9,
        None,
    )
    assert load_recipe(written("extends: bert-base\ndata: {train: x}", "big.yaml")).training.steps == 10**6


def test_a_dumped_recipe_loads_back(written):
    recipe = load_recipe(
        written(), ["masking.protect=['no', '1e3', '~', '<x>']", "optimizer.eps=1e-8", "data.column=0"]
    )
    assert load_recipe(written(to_yaml(recipe), "dumped.yaml")) == recipe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.batchsize=3", "training.batchsize: no such key; did you mean training.batch_size?"),
        ("trainig.steps=3", "did you mean training?"),
        ("lr=3e-4", "did you mean optimizer.lr?"),
        ("training.learning_rate=3e-4", "did you mean optimizer.lr?"),
        ("masking.rate=15", "masking.rate: input should be less than or equal to 1 (got 15)"),
        ("optimizer.lr=fast", "optimizer.lr: input should be a valid number"),
        ("optimizer.lr=nan", "optimizer.lr: input should be a finite number"),
        ("optimizer.lr=true", "optimizer.lr: input should be a number"),
        ("optimizer.warmup=1.5", "a share below 1 or a whole number"),
        ("training.duration=soon", "such as 90s"),
        ("training=3", "expected a section with keys such as training.epochs"),
        ("model.type=bert", "needs tokenizer.pretrained or tokenizer.train"),
        ("tokenizer.train.vocab_size=99", "a new tokenizer cannot fit pretrained weights"),
        ("data.train=[a", "the value of data.train"),
        ("steps", "write an override as key=value"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(override, message, written):
    with pytest.raises(MlmkitError) as caught:
        load_recipe(written(), [override])
    assert message in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "optimizer:\n  eps: 1e-8\n", "line 9: optimizer is given twice"),
        (BASE.replace("  lr", "\tlr"), "line 6"),
        (BASE + "seed: !!python/object/apply:os.getpid []\n", "could not determine a constructor"),
        (BASE + "seed: !!int many\n", "many"),
        (BASE + "version: 2\n", "needs a newer mlmkit"),
        ("extends: recipe.yaml", "extends itself"),
        ("a: &a [*a]", "aliases expand"),
        ("Just some prose.", "not a recipe"),
        ("model: {type: bert}\ntokenizer: {pretrained: x}\ndata: {train: x}", "must state training.epochs"),
    ],
)
def test_a_broken_file_is_named(text, message, written):
    with pytest.raises(MlmkitError, match=message):
        load_recipe(written(text))


def test_another_encoding_is_named(written):
    with pytest.raises(MlmkitError, match="save it as UTF-8"):
        load_recipe(written(encoding="cp1252"))
