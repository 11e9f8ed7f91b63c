"""The typed recipe. Each description here is also the key's entry in the reference and the JSON Schema."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from mlmkit.recipe.data import Data
from mlmkit.recipe.data import Source as Source
from mlmkit.recipe.fields import (
    Beta,
    Cadence,
    Count,
    Duration,
    Fraction,
    PathText,
    Positive,
    Section,
    StepsOrShare,
    Strings,
    listed,
)
from mlmkit.recipe.masking import Masking
from mlmkit.recipe.masking import Spans as Spans

RECIPE_VERSION = 1

TokenizerKind = Literal["wordpiece", "byte-bpe", "unigram"]

LENGTH_KEYS = ("epochs", "steps", "tokens", "duration")
BATCH_KEYS = ("batch_size", "batch_tokens", "batch_size_per_rank")
SCHEDULE_KEYS = ("lr", "schedule", "warmup", "decay")
_SHAPE_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")

# By section: a key that an override or an extending recipe sets, and the inherited keys that it replaces.
ALTERNATIVES: dict[str, dict[str, tuple[str, ...]]] = {
    "model": {
        "pretrained": ("type", "config_from", "config", "init", "auto_size"),
        "type": ("pretrained",),
        "config_from": ("pretrained", "auto_size"),
    },
    "tokenizer": {"pretrained": ("train",), "train": ("pretrained", "extend")},
    **{side: {"path": ("dataset",), "dataset": ("path",)} for side in ("data.train", "data.validation")},
    "masking.spans": {"geometric": ("weights",), "weights": ("geometric",)},
    "training": dict.fromkeys(LENGTH_KEYS, LENGTH_KEYS) | dict.fromkeys(BATCH_KEYS, BATCH_KEYS),
}


class Model(Section):
    pretrained: PathText | None = None
    """A hub name or a folder to continue from."""
    type: str | None = None
    """A transformers masked-LM type to start from scratch, such as `bert` or `modernbert`."""
    config_from: PathText | None = None
    """From scratch: a hub name, a folder or a `config.json` whose architecture to take."""
    config: dict[str, Any] = {}
    """Values for the transformers config, such as `hidden_size`."""
    init: Literal["stock", "primed"] = "stock"
    """From scratch: `primed` starts a ModernBERT with counted embeddings, and its attention aimed at the neighbours."""
    auto_size: bool = False
    """With `type`: choose the shape, vocabulary, sequence length, batch and learning rate that you leave open."""
    new_head: bool = False
    """Accept a pretrained model that has no masked-LM head, and train one from random weights."""
    rope_theta: Positive | None = None
    """A rotary model's RoPE base; in ModernBERT, that of the global layers. Default: the model's own."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        self._at_most_one("pretrained", "type")
        self._at_most_one("pretrained", "config_from")
        if not (self.pretrained or self.type or self.config_from):
            raise ValueError("give model.pretrained to continue a model, or model.type to start one")
        if self.pretrained and self.init != "stock":
            raise ValueError("model.init is for a model from scratch; leave it out with model.pretrained")
        if self.auto_size and (self.pretrained or self.config_from):
            raise ValueError("model.auto_size chooses a new model's shape; leave it out with pretrained or config_from")
        for key in _SHAPE_KEYS if self.auto_size else ():
            if not (isinstance(size := self.config.get(key, 1), int | float) and 1 <= size < 2**20):
                raise ValueError(f"model.config.{key} must be a whole number from 1 to a million")
        if self.init == "primed" and self.type not in (None, "modernbert"):
            raise ValueError(f"model.init=primed is for modernbert; set model.init=stock for {self.type}")
        return self


class TokenizerTraining(Section):
    kind: TokenizerKind | None = None
    """The algorithm. Default: `byte-bpe`, or that of `like`."""
    vocab_size: Count = 32768
    """Entries in the vocabulary, special tokens included."""
    like: str | None = None
    """A tokenizer whose pipeline to keep while learning a new vocabulary."""
    special_tokens: Strings = []
    """Your own tokens that always stay whole, such as `<hashtag>`."""
    lowercase: bool = False
    """Lowercase the text."""
    strip_accents: bool = False
    """Remove accents and other combining marks."""
    sample_characters: Count = 1_000_000_000
    """Learn from at most this much text, drawn from the whole corpus."""


class TokenizerExtension(Section):
    count: Count | None = None
    """Add this many words: those that save the most tokens in the training text."""
    words: Strings = []
    """Add these words."""
    words_file: Path | None = None
    """Add the words in this UTF-8 file, one a line."""
    sample_characters: Count = 50_000_000
    """Choose the `count` words from at most this much text, drawn from the whole corpus."""

    @model_validator(mode="after")
    def _something_to_add(self) -> Self:
        if not (self.count or self.words or self.words_file):
            raise ValueError("say what to add: give count, words or words_file")
        return self


class Tokenizer(Section):
    pretrained: PathText | None = None
    """A hub name, a folder or a vocabulary file. Default: the model's."""
    train: TokenizerTraining | None = None
    """Train a tokenizer on `data.train`."""
    extend: TokenizerExtension | None = None
    """Add domain words to the pretrained tokenizer."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        self._at_most_one("pretrained", "train")
        self._at_most_one("train", "extend")
        return self


class Optimizer(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """`muon` takes the hidden matrices, and leaves the rest to AdamW."""
    lr: Annotated[float, Field(ge=0)] | None = None
    """The peak learning rate. Default: 5e-5 for a continued model, 5e-4 from scratch."""
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    """AdamW's β1 and β2."""
    eps: Positive = 1e-6
    """AdamW's ε."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """Decay of the matrices. Norms and biases have none."""
    clip: Annotated[float, Field(ge=0)] = 1.0
    """The limit on the gradient's norm; 0 for none."""
    schedule: Literal["linear", "cosine", "wsd", "constant"] = "linear"
    """What follows the warm-up. `wsd` holds the peak, then falls as 1 − √."""
    warmup: StepsOrShare = 0.06
    """A share of the run if below 1, otherwise steps."""
    decay: StepsOrShare = 0.2
    """The falling part of `wsd`: a share of the run if below 1, otherwise steps."""
    new_weights_warmup: StepsOrShare | None = None
    """How long a continued model's new weights train alone first. Default: a tenth of the run, up to 1,000 steps."""


class Training(Section):
    epochs: Positive | None = None
    """The length of the run in passes over the corpus. Default for a continued model: 3."""
    steps: Count | None = None
    """The length in updates."""
    tokens: Count | None = None
    """The length in tokens."""
    duration: Duration | None = None
    """The length in training time, such as `10m` or `1h30m`."""
    batch_size: Count | None = None
    """Sequences an update, over all ranks. Default: up to 32 (256 from scratch), fewer in a short run."""
    batch_tokens: Count | None = None
    """Tokens an update on average, over all ranks."""
    batch_size_per_rank: Count | None = None
    """Sequences an update for each rank of the first launch."""
    batch_ramp: StepsOrShare = 0
    """Grow the batch from an eighth of its size: over a share of the run if below 1, otherwise steps."""
    micro_batch_tokens: Count | None = None
    """What one device takes at a time. Default: what fits its memory."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 where the hardware has it, fp16 on other GPUs and fp32 on other CPUs."""
    packing: bool = True
    """`false` takes the plain padded forward."""
    compile: bool | Literal["auto"] = "auto"
    """Use `torch.compile`. `auto`: on a GPU, when the run is long enough to repay it."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass to save memory."""
    sharding: Literal["none", "full", "hybrid"] | None = None
    """Divide weights, gradients and optimizer state among all ranks, or each node's. Default: as the launch says."""
    log_every: Count | Fraction = 10
    """Steps between lines of `metrics.jsonl`, or a share of the run if below 1."""
    eval_every: Cadence = 200
    """Steps between evaluations, a share of the run, or `epoch`. There is also one at each end, unless this is 0."""
    save_every: Cadence = 200
    """Steps between checkpoints, a share of the run, or `epoch`. 0 leaves those every 30 minutes and at the end."""
    keep_checkpoints: Annotated[int, Field(ge=1)] = 2
    """How many of the latest checkpoints to keep. Each phase's last, and `wsd`'s before its decay, are kept too."""
    keep_best: bool = False
    """Export the weights with the lowest held-out loss, not the last."""
    patience: Count | None = None
    """End the run after this many evaluations in a row without a new lowest loss."""
    branch_from: PathText | None = None
    """A checkpoint whose weights, optimizer, step and place in the data this run starts with."""

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        self._at_most_one(*LENGTH_KEYS)
        self._at_most_one(*BATCH_KEYS)
        if not self.eval_every and (self.keep_best or self.patience):
            raise ValueError("keep_best and patience need evaluations, but eval_every is 0")
        return self


class Evaluation(Section):
    tasks: Annotated[list[PathText], BeforeValidator(listed, json_schema_input_type=list[str] | str)] = []
    """Task folders or hub data sets, on which to score the starting model and the final one."""
    seeds: Count = 3
    """Fine-tunes of each model on each task."""
    examples: Count | None = None
    """Fine-tune on at most this many of a task's rows."""


class Report(Section):
    samples: Annotated[int, Field(ge=0, le=100)] | None = None
    """Filled-in held-out sentences to show and to store with the results. Default: 5 of the built-in text, else 0."""
    trackers: Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], BeforeValidator(listed)] = []
    """Where else to send the metrics."""
    name: str | None = None
    """The run's name in trackers. Default: the name of `output_dir`."""


@dataclass(frozen=True)
class Inherited:
    """What a loaded recipe took from defaults and from a bundled recipe. It is no part of a recipe's equality."""

    source: str | None = field(default=None, compare=False)
    values: dict[str, Any] | None = field(default=None, compare=False)


class Recipe(Section):
    """Everything that decides a run."""

    version: Literal[1] = 1
    """The recipe format's version."""
    output_dir: Path | None = None
    """Where the model goes. Default: a folder under `runs/` named after the model and the data."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the initial weights, the order of the data, the masks and the dropout."""
    model: Model
    tokenizer: Tokenizer = Tokenizer()
    data: Data
    masking: Masking = Masking()
    optimizer: Optimizer = Optimizer()
    training: Training = Training()
    evaluation: Evaluation = Evaluation()
    report: Report = Report()
    phases: Annotated[list[dict[str, Any]], BeforeValidator(lambda phases: phases or []), Field(max_length=100)] = []
    """Stages that run one after another, each with its own overrides of this recipe."""

    _inherited: Inherited = PrivateAttr(Inherited())

    @model_validator(mode="before")
    @classmethod
    def _text_of_first_phase(cls, values: Any) -> Any:
        match values:
            case {"data": {"train": _}}:
                return values
            case {"phases": [{"data": {"train": train}}, *_]} if isinstance(values.get("data", {}), dict):
                return values | {"data": values.get("data", {}) | {"train": train}}
        return values

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.model.pretrained:
            return self
        if not (self.tokenizer.pretrained or self.tokenizer.train):
            raise ValueError("a model from scratch needs tokenizer.pretrained or tokenizer.train")
        if not self.phases and all(getattr(self.training, key) is None for key in LENGTH_KEYS):
            raise ValueError("a run from scratch must state training.epochs, steps, tokens or duration")
        return self
