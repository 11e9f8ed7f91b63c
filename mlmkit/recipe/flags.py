"""The flags of transformers' `run_mlm.py` and `run_mlm_wwm.py`, as recipe keys."""

import difflib
import math
from dataclasses import dataclass, field
from typing import Any

from mlmkit.errors import MlmkitError
from mlmkit.recipe.load import parse_override

# Flags that are one recipe key under another name.
KEYS = {
    "model_name_or_path": "model.pretrained",
    "model_type": "model.type",
    "config_name": "model.config_from",
    "tokenizer_name": "tokenizer.pretrained",
    "max_seq_length": "data.max_length",
    "mlm_probability": "masking.rate",
    "output_dir": "output_dir",
    "seed": "seed",
    "learning_rate": "optimizer.lr",
    "adam_epsilon": "optimizer.eps",
    "weight_decay": "optimizer.weight_decay",
    "max_grad_norm": "optimizer.clip",
    "warmup_ratio": "optimizer.warmup",
    "warmup_steps": "optimizer.warmup",
    "num_train_epochs": "training.epochs",
    "gradient_checkpointing": "training.activation_checkpointing",
    "torch_compile": "training.compile",
    "logging_steps": "training.log_every",
    "save_steps": "training.save_every",
    "save_total_limit": "training.keep_checkpoints",
    "load_best_model_at_end": "training.keep_best",
    "run_name": "report.name",
}

# Flags that decide keys together, in the functions below.
COMBINED = """
    train_file validation_file train_ref_file validation_ref_file dataset_name dataset_config_name line_by_line
    validation_split_percentage config_overrides per_device_train_batch_size gradient_accumulation_steps max_steps
    adam_beta1 adam_beta2 lr_scheduler_type fp16 bf16 do_train do_eval eval_strategy eval_steps save_strategy
    report_to overwrite_output_dir resume_from_checkpoint
""".split()  # noqa: SIM905

# Flags that change nothing about the model that mlmkit trains.
NO_EFFECT = """
    cache_dir overwrite_cache preprocessing_num_workers pad_to_max_length streaming use_fast_tokenizer
    low_cpu_mem_usage keep_linebreaks per_device_eval_batch_size eval_accumulation_steps prediction_loss_only
    do_predict eval_on_start logging_dir logging_first_step logging_strategy logging_nan_inf_filter log_level
    log_level_replica log_on_each_node disable_tqdm save_safetensors save_on_each_node dataloader_num_workers
    dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataloader_drop_last
    remove_unused_columns group_by_length length_column_name local_rank ddp_backend ddp_timeout ddp_bucket_cap_mb
    ddp_find_unused_parameters ddp_broadcast_buffers fp16_opt_level fp16_backend half_precision_backend tf32
    fp16_full_eval bf16_full_eval skip_memory_metrics include_tokens_per_second include_num_input_tokens_seen
    average_tokens_across_devices auto_find_batch_size torch_compile_backend torch_compile_mode attn_implementation
""".split()  # noqa: SIM905

# Flags that have no effect at these values, and are refused at any other.
ONLY = {
    "optim": ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"),
    "metric_for_best_model": ("loss", "eval_loss"),
    "model_revision": ("main",),
    "label_smoothing_factor": ("0", "0.0"),
    "dtype": ("auto", "float32"),
    **dict.fromkeys(("greater_is_better", "trust_remote_code", "push_to_hub", "adafactor"), ("false",)),
    **dict.fromkeys(("save_only_model", "ignore_data_skip", "use_cpu"), ("false",)),
}

# Flags of the first two kinds that need no value.
SWITCHES = """
    gradient_checkpointing torch_compile load_best_model_at_end line_by_line fp16 bf16 do_train do_eval
    overwrite_output_dir resume_from_checkpoint
""".split()  # noqa: SIM905

SPELLINGS = {
    "evaluation_strategy": "eval_strategy",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "train_data_file": "train_file",
    "eval_data_file": "validation_file",
    "block_size": "max_seq_length",
    "torch_dtype": "dtype",
    "no_cuda": "use_cpu",
}

# What those scripts assume for a flag that is left out.
SCRIPT_DEFAULTS = {
    "seed": "42",
    "learning_rate": "5e-5",
    "adam_beta1": "0.9",
    "adam_beta2": "0.999",
    "adam_epsilon": "1e-8",
    "weight_decay": "0",
    "warmup_steps": "0",
    "num_train_epochs": "3",
    "per_device_train_batch_size": "8",
    "gradient_accumulation_steps": "1",
    "logging_steps": "500",
    "save_steps": "500",
    "save_total_limit": "1000000",
    "eval_strategy": "no",
    "line_by_line": "false",
}

_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
_ONLY_AT_THE_ENDS = 10**9

Flags = dict[str, str]


@dataclass
class Translation:
    overrides: dict[str, Any] = field(default_factory=dict)
    no_effect: list[str] = field(default_factory=list)
    overwrite: bool = False


def split_flags(arguments: list[str]) -> tuple[Flags, list[str]]:
    """The flags by their newest names, and the other arguments."""
    flags: Flags = {}
    others, rest = [], list(arguments)
    known = [*KEYS, *COMBINED, *NO_EFFECT, *ONLY, *SPELLINGS]
    while rest:
        argument = rest.pop(0)
        if not argument.startswith("--"):
            others.append(argument)
            continue
        name, equals, value = argument[2:].partition("=")
        name = name.replace("-", "_")
        if name not in known and name.removeprefix("no_") in known:
            name, value = name.removeprefix("no_"), "false"
        elif name not in known:
            hint = "".join(f" Did you mean --{near}?" for near in difflib.get_close_matches(name, known, 1, 0.85))
            raise MlmkitError(f"--{name} is not supported, and leaving it out could change the result.{hint}")
        elif not equals:
            value = _take_value(SPELLINGS.get(name, name), rest)
        flags[SPELLINGS.get(name, name)] = value
    return flags, others


def _take_value(name: str, rest: list[str]) -> str:
    values = []
    if name in (*KEYS, *COMBINED) and name not in SWITCHES:
        if not rest or rest[0].startswith("--"):
            raise MlmkitError(f"--{name} needs a value")
        values.append(rest.pop(0))
    # An optional value, or one more tracker, unless it is a `key=value` override.
    while rest and not rest[0].startswith("--") and "=" not in rest[0] and (not values or name == "report_to"):
        values.append(rest.pop(0))
    return " ".join(values) or "true"


def translate(given: Flags, script_defaults: bool) -> Translation:
    """Recipe keys for the flags. With `script_defaults`, also for those that were left out."""
    for name, allowed in ONLY.items():
        if given.get(name, allowed[0]).lower() not in allowed:
            raise MlmkitError(f"--{name} {given[name]} is not supported; mlmkit works as with --{name} {allowed[0]}")
    flags = (SCRIPT_DEFAULTS if script_defaults else {}) | given
    if "warmup_ratio" in flags and not _number(flags, "warmup_steps", 0):
        flags.pop("warmup_steps", None)
    if _on(flags, "do_eval") and not _on(flags, "do_train"):
        raise MlmkitError("--do_eval without --do_train only evaluates; use `mlmkit eval MODEL --data FILE`")
    if flags.get("resume_from_checkpoint", "true").lower() not in ("true", "false"):
        raise MlmkitError("--resume_from_checkpoint: leave it out, as a run resumes from its output_dir by itself")

    keys = {key: parse_override(f"{key}={flags[name]}")[1] for name, key in KEYS.items() if name in flags}
    for part in (_model, _data, _optimizer, _training):
        part(flags, keys)
    no_effect = [name for name in given if name in NO_EFFECT or name in ONLY]
    return Translation(keys, no_effect, _on(flags, "overwrite_output_dir"))


def _model(flags: Flags, keys: dict[str, Any]) -> None:
    if "model.pretrained" in keys:
        keys.pop("model.type", None)  # The scripts read it only when they start from scratch.
        if keys.pop("model.config_from", None) not in (None, keys["model.pretrained"]):
            raise MlmkitError("--config_name cannot replace a pretrained model's config; set model.config.KEY=VALUE")
    for setting in filter(None, flags.get("config_overrides", "").split(",")):
        keys.update([parse_override(f"model.config.{setting.strip()}")])


def _data(flags: Flags, keys: dict[str, Any]) -> None:
    for side in ("train", "validation"):
        if f"{side}_file" in flags:
            keys["data.document"] = "line"
            keys[f"data.{side}"] = {
                "path": flags[f"{side}_file"],
                "word_refs": flags.get(f"{side}_ref_file"),
            }
        elif f"{side}_ref_file" in flags:
            raise MlmkitError(f"--{side}_ref_file needs --{side}_file")
    if "dataset_name" in flags:
        keys["data.train"] = {"dataset": flags["dataset_name"], "subset": flags.get("dataset_config_name")}
    if "masking.rate" in keys:
        keys["masking.eval_rate"] = keys["masking.rate"]
    if "line_by_line" in flags:
        keys["data.join"] = not (_on(flags, "line_by_line") or "train_ref_file" in flags)
    if "validation_split_percentage" in flags:
        keys["data.holdout"] = _number(flags, "validation_split_percentage", 0) / 100


def _optimizer(flags: Flags, keys: dict[str, Any]) -> None:
    if betas := _pair(flags, "adam_beta1", "adam_beta2"):
        keys["optimizer.betas"] = betas
    if schedule := flags.get("lr_scheduler_type"):
        if schedule not in _SCHEDULES:
            raise MlmkitError(f"--lr_scheduler_type {schedule} is not supported; use one of {', '.join(_SCHEDULES)}")
        keys["optimizer.schedule"] = _SCHEDULES[schedule]
        if schedule == "constant":
            keys["optimizer.warmup"] = 0


def _training(flags: Flags, keys: dict[str, Any]) -> None:
    if factors := _pair(flags, "per_device_train_batch_size", "gradient_accumulation_steps"):
        keys["training.batch_size_per_rank"] = math.prod(factors)
    if (steps := _number(flags, "max_steps", -1)) > 0:
        keys |= {"training.steps": steps, "training.epochs": None}
    for precision in ("fp16", "bf16"):
        if _on(flags, precision):
            keys["training.precision"] = precision
    if "eval_strategy" in flags or "eval_steps" in flags:
        every = _number(flags, "eval_steps", _number(flags, "logging_steps", 500))
        never = _ONLY_AT_THE_ENDS if _on(flags, "do_eval") else 0
        keys["training.eval_every"] = _cadence(flags, "eval_strategy", every, never)
    if "save_strategy" in flags:
        keys["training.save_every"] = _cadence(flags, "save_strategy", _number(flags, "save_steps", 500), 0)
    if "report_to" in flags:
        keys["report.trackers"] = [name for name in flags["report_to"].replace(",", " ").split() if name != "none"]


def _pair(flags: Flags, *names: str) -> list[float]:
    """Two flags that make one key: both, or neither."""
    given = [_number(flags, name, 0) for name in names if name in flags]
    if len(given) == 1:
        raise MlmkitError(f"beside a recipe, give --{names[0]} and --{names[1]} together")
    return given


def _cadence(flags: Flags, name: str, steps: float, never: int) -> float | str:
    choices: dict[str, float | str] = {"steps": steps, "epoch": "epoch", "no": never}
    if (strategy := flags.get(name, "steps")) not in choices:
        raise MlmkitError(f"--{name} {strategy} is not supported; use one of {', '.join(choices)}")
    return choices[strategy]


def _on(flags: Flags, name: str) -> bool:
    value = flags.get(name, "false").lower()
    if value not in ("true", "yes", "1", "false", "no", "0"):
        raise MlmkitError(f"--{name} takes true or false, not {flags[name]}")
    return value in ("true", "yes", "1")


def _number(flags: Flags, name: str, default: float) -> float:
    try:
        return float(flags.get(name, default))
    except ValueError:
        raise MlmkitError(f"--{name} takes a number, not {flags[name]}") from None
