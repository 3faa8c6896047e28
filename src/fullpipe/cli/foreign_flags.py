"""What other trainers and servers call fullpipe's flags, so that an error can name the right one."""

from collections.abc import Collection
from itertools import zip_longest
from typing import Any

from typer.core import TyperCommand

from fullpipe.cli.errors import one_line_errors
from fullpipe.config import SELECTIVE
from fullpipe.declaring import flag
from fullpipe.errors import FullpipeError

_WHOLE_STEP = ", which counts the sequences of a whole step; --microbatches splits them to save memory"
# Our option, what to add about it, and its names in transformers, TRL, Axolotl, Megatron-LM and vLLM.
_FOREIGN_NAMES = (
    ("model", "", "model_name_or_path model_name model_path base_model"),
    ("revision", "", "model_revision"),
    ("data", "", "dataset dataset_name datasets train_file data_path"),
    ("eval_data", "", "eval_dataset validation_file valid_data_path"),
    ("holdout", "", "val_set_size val_size"),
    ("out", "", "output_dir output save"),
    ("lr", "", "learning_rate"),
    ("seq_len", "", "max_length max_seq_length max_seq_len sequence_len seq_length cutoff_len block_size"),
    ("batch_size", "", "global_batch_size"),
    ("batch_size", _WHOLE_STEP, "gradient_accumulation_steps per_device_train_batch_size micro_batch_size"),
    ("recompute", "", "gradient_checkpointing activation_checkpointing recompute_granularity"),
    ("recompute", " selective", "recompute_activations"),
    ("epochs", "", "num_train_epochs num_epochs"),
    ("steps", "", "max_steps train_iters"),
    ("warmup", "", "warmup_steps warmup_ratio lr_warmup_iters lr_warmup_fraction"),
    ("decay", "", "lr_scheduler_type lr_scheduler lr_decay_style"),
    ("decay_floor", ", which is a share of --lr", "min_lr"),
    ("optimizer", "", "optim"),
    ("betas", "", "adam_beta1 adam_beta2"),
    ("max_grad_norm", "", "clip_grad"),
    ("save_every", "", "save_steps save_interval save_strategy"),
    ("keep", "", "save_total_limit"),
    ("keep_best", "", "load_best_model_at_end"),
    ("eval_every", "", "eval_steps eval_interval eval_strategy"),
    ("resume", "", "resume_from_checkpoint"),
    ("force", "", "overwrite_output_dir"),
    ("dtype", "", "bf16 torch_dtype"),
    ("pack", "", "packing sample_packing"),
    ("chat_template", "", "chat_template_path"),
    ("compile", "", "torch_compile"),
    ("attention", "", "attn_implementation"),
    ("lora_rank", "", "lora_r use_peft"),
    ("lora_targets", "", "lora_target_modules target_modules"),
    ("modules_to_save", "", "lora_modules_to_save"),
    ("quantize", " nf4", "load_in_4bit quantization"),
    ("balance_loss", "", "router_aux_loss_coef moe_aux_loss_coeff"),
    ("report_to", " tensorboard", "tensorboard"),
    ("pp", "", "pipeline_parallel_size pipeline_model_parallel_size"),
    ("tp", "", "tensor_parallel_size tensor_model_parallel_size"),
    ("dp", "", "data_parallel_size"),
    ("ep", "", "expert_parallel_size expert_model_parallel_size"),
    ("name", "", "served_model_name"),
    ("max_new_tokens", "", "max_tokens"),
)
_EQUIVALENTS = {name: (equivalent, remark) for equivalent, remark, names in _FOREIGN_NAMES for name in names.split()}


def equivalent_flag(name: str, options: Collection[str]) -> str | None:
    """Returns fullpipe's flag, with any remark, for another tool's option `name`, if it is among `options`."""
    equivalent, remark = _EQUIVALENTS.get(name, (name, ""))
    return flag(equivalent) + remark if equivalent in options else None


class FlagHintingCommand(TyperCommand):
    """A command that answers another tool's flag with an error that names fullpipe's equivalent."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, _with_selective_as_blocks(args))
        except Exception as error:  # typer has its own copy of click's NoSuchOption in some releases only
            typed = getattr(error, "option_name", "")
            flags = {spelling for parameter in self.params for spelling in (*parameter.opts, *parameter.secondary_opts)}
            equivalent = equivalent_flag(_option_name(typed).removeprefix("no_"), set(map(_option_name, flags)))
            if equivalent and typed not in flags:
                with one_line_errors():
                    raise FullpipeError(f"fullpipe {self.name} has no {typed}; use {equivalent}.") from None
            raise


def _with_selective_as_blocks(args: list[str]) -> list[str]:
    """Spells `--recompute selective` as `--recompute-blocks selective`, since click's switches take no value."""
    words = [part for arg in args for part in (arg.split("=") if arg.lower() == f"--recompute={SELECTIVE}" else [arg])]
    pairs = zip_longest(words, words[1:], fillvalue="")
    spelled = [
        f"{word}-blocks" if (word, after.lower()) == ("--recompute", SELECTIVE) else word for word, after in pairs
    ]
    if spelled != words and any(word.startswith("--recompute-blocks") for word in words):
        with one_line_errors():
            raise FullpipeError(f"--recompute {SELECTIVE} contradicts --recompute-blocks; give one of the two.")
    return spelled


def _option_name(typed: str) -> str:
    return typed.lstrip("-").lower().replace("-", "_")
