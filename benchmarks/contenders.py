"""transformers' Trainer set up from an mlmkit recipe, so that both get one model, corpus and batch size."""

import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice

os.environ.setdefault("TQDM_DISABLE", "1")

import numpy as np
import torch
import transformers
from transformers import DataCollatorForLanguageModeling, PrinterCallback, Trainer, TrainingArguments

from mlmkit.corpus import prepare
from mlmkit.model.build import load_model, new_model
from mlmkit.model.fast.linear import has_bf16
from mlmkit.run import recipe_tokenizer

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")


def in_new_process(function, *arguments):
    """So that no contender inherits another's memory, allocator settings or compiled code."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def ingredients(recipe):
    """The tokenizer, the corpus, and the model as transformers initialises or loads it."""
    tokenizer = recipe_tokenizer(recipe)
    torch.manual_seed(recipe.seed)
    name = recipe.model.pretrained
    model = load_model(name) if name else new_model(recipe.model, tokenizer, recipe.data.max_length)
    return tokenizer, prepare(recipe.data, tokenizer, recipe.masking), model


def examples(data, indices):
    """Rows with offsets that leave a gap between words, which is how transformers' collator finds them."""
    rows = data.read(indices)
    begins = np.arange(len(rows.ids)) + np.cumsum(rows.starts)
    offsets = np.stack([begins, begins + 1], 1)
    return [
        {"input_ids": rows.ids[start:end].tolist(), "offset_mapping": offsets[start:end].tolist()}
        for start, end in zip(rows.bounds, rows.bounds[1:], strict=False)
    ]


def topped_up(row, length):
    """A row that was cut between words, made exactly `length` long with one-token words of its own."""
    (*ids, last), (*offsets, (begin, _)) = row["input_ids"], row["offset_mapping"]
    spare = length - len(ids) - 1
    offsets += [[begin + 2 * n, begin + 2 * n + 1] for n in range(spare + 1)]
    return {"input_ids": [*ids, *islice(cycle(ids[1:]), spare), last], "offset_mapping": offsets}


class PaddedPerBatch:
    """transformers' whole-word collator, behind the padding that it cannot do itself."""

    def __init__(self, tokenizer, rate):
        self.pad_id = tokenizer.pad_token_id
        with warnings.catch_warnings(action="ignore"):
            self.collate = DataCollatorForLanguageModeling(tokenizer, whole_word_mask=True, mlm_probability=rate)

    def __call__(self, rows):
        width = max(len(row["input_ids"]) for row in rows)
        return self.collate([self._padded(row, width - len(row["input_ids"])) for row in rows])

    def _padded(self, row, spare):
        length = len(row["input_ids"])
        return {
            "input_ids": row["input_ids"] + [self.pad_id] * spare,
            "offset_mapping": row["offset_mapping"] + [[0, 0]] * spare,
            "attention_mask": [1] * length + [0] * spare,
            "special_tokens_mask": [1] + [0] * (length - 2) + [1] * (spare + 1),
        }


def make_trainer(recipe, model, rows, collator, callback, accumulation=1, **arguments):
    if GPU:  # A spawned process would spawn its loader's workers too, and each would import everything again.
        multiprocessing.set_start_method("fork", force=True)
    transformers.logging.set_verbosity_error()
    # cuDNN builds a plan for each new shape, which would slow the Trainer's padded batches and flatter mlmkit.
    torch.backends.cuda.enable_cudnn_sdp(recipe.data.join)
    optimizer = recipe.optimizer
    settings = TrainingArguments(
        recipe.output_dir,
        per_device_train_batch_size=recipe.training.batch_size // accumulation,
        gradient_accumulation_steps=accumulation,
        learning_rate=optimizer.lr or 5e-4,
        adam_beta2=optimizer.betas[1],
        adam_epsilon=optimizer.eps,
        weight_decay=optimizer.weight_decay,
        seed=recipe.seed,
        bf16=has_bf16(DEVICE),
        fp16=GPU and not has_bf16(DEVICE),
        use_cpu=not GPU,
        dataloader_num_workers=4 if GPU else 0,
        dataloader_pin_memory=GPU,
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
        **arguments,
    )
    settings._n_gpu = min(1, settings.n_gpu)  # It would spread over all the GPUs that it sees.
    trainer = Trainer(model, settings, collator, rows, callbacks=[callback])
    trainer.remove_callback(PrinterCallback)
    return trainer
