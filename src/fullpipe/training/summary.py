"""What a run prints before its first step: the model and layout, the data, and each choice with its flag."""

from dataclasses import replace

from fullpipe.data.corpus import Corpus
from fullpipe.declaring import flag, to_argv
from fullpipe.formatting import format_bytes, pluralize
from fullpipe.models.balance import balance_coefficient, has_balance_loss
from fullpipe.models.loading.source import is_config_only
from fullpipe.models.randomness import dropout_watcher
from fullpipe.pipeline import Pipeline
from fullpipe.report.plan_text import schedule_notes
from fullpipe.training.data.inputs import TrainingData
from fullpipe.training.data.statistics import prefix_share
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.disk_space import SavedBytes
from fullpipe.training.state import TrainState


def describe_layout(options: TrainOptions, pipe: Pipeline) -> str:
    """Returns a run's device, dtype, parallelism, schedule and partition as one phrase."""
    mesh_note, batch_note = schedule_notes(pipe.schedule)
    mesh = options.parallelism_summary + mesh_note
    batch = pluralize(min(pipe.schedule.microbatches, options.rows_per_replica), "micro-batch")
    batch += (" a replica" if options.dp > 1 else "") + batch_note
    return (
        f"{pipe.device.type} in {options.dtype}: {mesh}, schedule {pipe.schedule.name}, {batch}, "
        f"blocks per stage {list(pipe.partition)}"
    )


def summary_lines(
    options: TrainOptions, pipe: Pipeline, inputs: TrainingData, progress: TrainState, saved: SavedBytes
) -> list[str]:
    """Returns the lines that a run prints before its first step. `options` have every default resolved."""
    corpus, objective = inputs.corpus, f", by {options.objective}," * bool(options.preferences)
    bits = " in 4 bits" * (pipe.pipeline_config.model.quantize == "nf4")
    lines = [f"{options.model}{bits}{_describe_method(options, inputs)}{objective} on {describe_layout(options, pipe)}"]
    passes = progress.end_position / len(corpus)
    lines += [*inputs.notes, f"{progress.steps:,} steps of {options.batch_size} make {passes:.2f} passes"]
    if options.warmup > progress.steps:
        lines.append(f"the run ends within --warmup {options.warmup:.0f}, so the learning rate never reaches --lr")
    lines += corpus.describe_mix(range(progress.end_position), options.seed)
    lines += _prefix_lines(options, pipe, corpus)
    return lines + _balance_loss_lines(options, pipe) + _default_lines(options, pipe, inputs, saved)


def describe_prefixes(share: float) -> str:
    return f"about {share:.0%} of a step's tokens repeat a prefix of another row"


def _prefix_lines(options: TrainOptions, pipe: Pipeline, corpus: Corpus) -> list[str]:
    """Returns a line on the tokens that rows have in common, and whether they are computed once, if there are any."""
    config = pipe.pipeline_config
    has_dropout = not options.share_prefixes and dropout_watcher(pipe.module)()
    share = config.data.prefix_share
    if not config.schedule.share_prefixes or has_dropout or "plan" in options.given:  # then that is not the data's
        share = prefix_share(replace(options, share_prefixes=None), corpus, options.dp)
    if not share:
        return []
    if not config.schedule.share_prefixes:
        reason = "under --no-share-prefixes" if options.share_prefixes is False else "with this model and attention"
        return [f"{describe_prefixes(share)}, and {reason} are computed for each"]
    if has_dropout and not options.preferences:
        return [f"{describe_prefixes(share)}; --share-prefixes would compute them once, with one dropout mask for all"]
    return [f"{describe_prefixes(share)}, and are computed once"]


def _balance_loss_lines(options: TrainOptions, pipe: Pipeline) -> list[str]:
    """Returns a line on whether a mixture of experts is trained with its balance loss, if it has one."""
    if not has_balance_loss(model := pipe.module):
        return []
    coefficient = balance_coefficient(model)
    if coefficient and getattr(pipe.config.get_text_config(), "output_router_logits", False):
        return [f"the loss includes the experts' balance loss, at --balance-loss {coefficient:g}"]
    if options.balance_loss is not None or not coefficient:
        return ["no balance loss, at --balance-loss 0"]
    return [
        f"no balance loss, as the config has no output_router_logits; --balance-loss {coefficient:g} adds it, "
        "as TRL's trainers do"
    ]


def _describe_method(options: TrainOptions, inputs: TrainingData) -> str:
    """Returns a phrase for training with an adapter or from scratch, or nothing for full fine-tuning."""
    if inputs.adapter:
        return f" with LoRA of rank {options.lora_rank}" if options.lora_rank else " (an adapter)"
    return " from scratch (a config without weights)" if is_config_only(options.model) else ""


def _default_lines(options: TrainOptions, pipe: Pipeline, inputs: TrainingData, saved: SavedBytes) -> list[str]:
    """Returns a line for each setting whose default depends on the job, and one for those kept on resuming."""
    reasons = {
        "seq_len": "the plan's" if "plan" in options.given else inputs.length_reason,
        "lr": f"the default for {options.objective} {'with LoRA' if inputs.adapter else 'of a whole model'}",
        "dtype": f"the default on this {'GPU' if pipe.device.type == 'cuda' else 'CPU'}",
        **({"save_every": ""} if options.save_every else {}),
        **({"save_minutes": "the default"} if options.save_minutes or not options.save_every else {}),
    }
    reasons |= dict.fromkeys(reasons.keys() & options.given, "as given")
    reasons |= dict.fromkeys(reasons.keys() & options.kept, "kept from the run")
    if options.save_every or options.save_minutes:
        reasons[next(reversed(reasons))] += (
            f"; a checkpoint takes {format_bytes(saved.checkpoint)}, and {options.keep} are kept"
        )
    lines = [f"{_as_flag(options, name):<20}{reason}" for name, reason in reasons.items()]
    others = sorted(options.kept - reasons.keys() - ({"compile"} if pipe.device.type == "cpu" else set()))
    return lines + [f"also kept from the run: {' '.join(_as_flag(options, name) for name in others)}"] * bool(others)


def _as_flag(options: TrainOptions, name: str) -> str:
    value = getattr(options, name)
    return " ".join(to_argv(name, f"{value:g}" if isinstance(value, float) else value)) or flag(f"no_{name}")
