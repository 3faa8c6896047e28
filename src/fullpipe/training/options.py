"""The options of a training job."""

# ruff: noqa: RUF009  `option` makes a field
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from fullpipe.declaring import (
    DATA,
    EVALUATION,
    GENERAL,
    LAYOUT,
    LONG_RUNS,
    METHOD,
    OPTIMIZER,
    at_least,
    flag,
    option,
    split_list,
    to_argv,
    within,
)
from fullpipe.errors import FullpipeError
from fullpipe.extras import require_extra
from fullpipe.limits import LIMITS, MAX_STEP_TOKENS
from fullpipe.options import DEFAULT_SEQ_LEN, CommandOptions
from fullpipe.settings import did_you_mean
from fullpipe.unsupported import Features, check_features

DEFAULT_BETA, DEFAULT_BETAS = 0.1, (0.9, 0.999)
DEFAULT_SAVE_MINUTES = 15.0
# For a whole model and for LoRA. The first are the defaults of TRL 1.20's trainers. Its guide to PEFT advises ten
# times as much for an adapter.
_LEARNING_RATES = {"sft": (2e-5, 2e-4), "dpo": (1e-6, 1e-5), "kto": (1e-6, 1e-5), "reward": (1e-4, 1e-3)}
TRACKERS = ("tensorboard", "wandb", "trackio", "mlflow")

# Pairs of options of which a job has at most one.
MUTUALLY_EXCLUSIVE = (("steps", "epochs"), ("eval_data", "holdout"), ("resume", "force"))


@dataclass(frozen=True)
class _RequiredOptions:
    model: str
    data: tuple[str, ...] = option(
        MISSING,
        "A file or folder of text, JSON, CSV or Parquet, or a hub name. May be repeated.",
        GENERAL,
        kind=list[str],
    )
    out: Path = option(MISSING, "Where to write model/, checkpoints/, metrics.jsonl and report.html.", GENERAL)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(CommandOptions, _RequiredOptions):
    """The flags of `fullpipe train`. Checks that need the model are left to `Pipeline`."""

    batch_size: int = option(
        8, "Sequences in a step, over all replicas; pairs under dpo and reward.", DATA, at_least(1)
    )
    # A sequence needs a second token to have anything to predict.
    seq_len: int | None = option(
        None, "Tokens in a sequence.", DATA, at_least(2), default_text="what holds the longest row"
    )
    data_weights: str | None = option(
        None, "Each --data's share of the sequences, such as 3,1.", DATA, default_text="by their sizes"
    )
    pack: bool = option(True, "Fill each sequence with several rows, or else pad.", DATA)
    chat_template: str | None = option(
        None, "A Jinja file, or a model to take the template from.", DATA, default_text="the model's own"
    )
    resize_embeddings: bool = False
    preview: bool = option(False, "Print a few rows as the model will see them, and train nothing.", DATA)
    cache: Path | None = option(None, "A folder for tokenised data.", DATA, default_text="the user's cache")
    eval_data: tuple[str, ...] = option(
        (), "Data to evaluate on, in any form that --data takes.", EVALUATION, kind=list[str]
    )
    holdout: float = option(
        0.0,
        "The share of --data to evaluate on, and not to train on.",
        EVALUATION,
        within(lambda v: 0 <= v < 1, "a share of the data below 1, such as 0.01"),
    )
    eval_every: int | None = option(
        None, "Steps between evaluations.", EVALUATION, at_least(1), default_text="only after the last"
    )
    eval_on_start: bool = option(False, "Also evaluate before the first step.", EVALUATION)
    keep_best: bool = option(False, "Keep a checkpoint of the lowest held-out loss, for export --best.", EVALUATION)
    report_to: str | None = option(None, f"Also log to some of {', '.join(TRACKERS)}.", EVALUATION, kind=list[str])

    steps: int | None = option(None, "Optimizer steps.", OPTIMIZER, at_least(1))
    epochs: float | None = option(
        None,
        "Passes over the data.",
        OPTIMIZER,
        within(lambda v: 0 < v < 1e9, "a number above 0, such as 3 or 0.5"),
        default_text="1, without --steps",
    )
    lr: float | None = option(
        None,
        "The highest learning rate.",
        OPTIMIZER,
        within(lambda v: 0 <= v < math.inf, "a finite number from 0 up, such as 2e-5"),
        default_text="by --objective, and ten times that with LoRA",
    )
    warmup: float = option(
        0,
        "Steps over which the learning rate rises to --lr; below 1, their share of the run.",
        OPTIMIZER,
        within(lambda v: 0 <= v < 1 or (v > 0 and v % 1 == 0), "a whole number of steps, or a share such as 0.03"),
    )
    decay: Literal["constant", "linear", "cosine"] = option(
        "constant", "How the learning rate falls after the warm-up.", OPTIMIZER
    )
    decay_floor: float = option(
        0.0,
        "The share of --lr that the decay ends at.",
        OPTIMIZER,
        within(lambda v: 0 <= v <= 1, "a share of --lr from 0 to 1, such as 0.1"),
    )
    weight_decay: float = option(
        0.0,
        "Decoupled weight decay. Norms and biases have none.",
        OPTIMIZER,
        within(lambda v: 0 <= v < math.inf, "0 or more, such as 0.1"),
    )
    betas: str | None = option(
        None,
        "How slowly AdamW's two moments forget, such as 0.9,0.95. Not Muon's momentum.",
        OPTIMIZER,
        default_text="0.9,0.999",
    )
    max_grad_norm: float = option(
        1.0,
        "Clip the gradient to this norm; 0 turns clipping off.",
        OPTIMIZER,
        within(lambda v: v >= 0, "a number above 0, or 0 for no clipping"),
    )

    save_every: int | None = option(None, "Steps between checkpoints.", LONG_RUNS, at_least(1))
    save_minutes: float | None = option(
        None,
        "Minutes between checkpoints; 0 saves none by time.",
        LONG_RUNS,
        within(lambda v: 0 <= v < math.inf, "a number of minutes, or 0 for none"),
        default_text=f"{DEFAULT_SAVE_MINUTES:g}, without --save-every",
    )
    save_dtype: Literal["fp32", "bf16", "fp16"] | None = option(
        None, "The type of the saved weights.", LONG_RUNS, default_text="the source's under bf16"
    )
    keep: int = option(2, "How many checkpoints to keep.", LONG_RUNS, at_least(1))
    resume: bool = option(
        False, "Go on from the newest whole checkpoint in --out, or start afresh if there is none.", LONG_RUNS
    )
    force: bool = option(False, "Replace the run that is in --out.", LONG_RUNS)

    objective: Literal["sft", "dpo", "kto", "reward"] = option(
        "sft", "sft learns the next token; dpo and kto learn from preferences; reward trains a reward model.", METHOD
    )
    beta: float | None = option(
        None,
        "How strongly dpo and kto keep the model near the one that it started as.",
        METHOD,
        within(lambda v: 0 < v < math.inf, "a number above 0, such as 0.1"),
        default_text=str(DEFAULT_BETA),
    )
    layout: Literal["auto"] | None = option(
        None, "auto lets the planner choose all that you do not give, for the devices here.", LAYOUT
    )

    command: str = ""  # the command line, which run.json records
    given: frozenset[str] = frozenset()  # the options that were not left to their defaults
    kept: frozenset[str] = frozenset()  # the options that --resume took over from the run
    job_ids: frozenset[str] = frozenset()  # lets a restart of this job recognise its run

    def __post_init__(self) -> None:
        super().__post_init__()
        method: Features = {"--objective kto": self.objective == "kto", "a classifier": self.objective == "reward"}
        method = {**method, "preferences": self.preferences, "lora_dropout": self.lora_dropout or None}
        if self.layout:  # the planner has yet to choose
            method = {**method, "no fsdp": False, "no tp": False}
        check_features({**self.features, **method})
        self._check_data()
        if self.dp % self.ep and not self.layout:
            raise FullpipeError(f"--ep {self.ep} shards the experts over replicas; add --dp {self.ep}, or a multiple.")
        if self.beta is not None and self.objective not in ("dpo", "kto"):
            raise FullpipeError(f"--beta {self.beta} has no effect under {self.objective}; add --objective dpo or kto.")
        if self.betas is not None and self.adam_betas and self.optimizer == "adafactor":
            raise FullpipeError(f"--betas {self.betas} has no effect under adafactor, which has none; leave it out.")
        trains_beside_adapter = self.objective == "reward" or self.resize_embeddings or self.modules_to_save
        if self.betas is not None and self.optimizer == "muon" and self.lora_rank and not trains_beside_adapter:
            raise FullpipeError(f"--betas {self.betas} is AdamW's, and Muon takes all of an adapter; leave it out.")
        if self.optimizer == "adamw-8bit":
            require_extra("quantize", "--optimizer adamw-8bit", "bitsandbytes")
        for first, second in MUTUALLY_EXCLUSIVE:
            if getattr(self, first) and getattr(self, second):
                raise FullpipeError(f"{flag(first)} and {flag(second)} contradict each other; give one of the two.")
        if self.decay_floor and self.decay == "constant":
            raise FullpipeError(
                f"--decay-floor {self.decay_floor} needs a decay; add --decay cosine or --decay linear."
            )

    def _check_data(self) -> None:
        for name in ("eval_every", "eval_on_start", "keep_best"):
            if (value := getattr(self, name)) and not (self.eval_data or self.holdout):
                typed = " ".join(to_argv(name, value))
                raise FullpipeError(f"{typed} has nothing to evaluate; add --eval-data or --holdout.")
        if self.keep_best and not self.eval_every:
            raise FullpipeError("--keep-best chooses among the evaluations of a run; add --eval-every.")
        if unknown := [name for name in self.trackers if name not in TRACKERS]:
            hint = did_you_mean(unknown[0], TRACKERS)
            raise FullpipeError(f"--report-to {unknown[0]} is not known{hint}; use some of {', '.join(TRACKERS)}.")
        if self.data_weights is not None and len(self.source_weights) != len(self.data):
            raise FullpipeError(
                f"--data-weights {self.data_weights} has {len(self.source_weights)} number(s) for "
                f"{len(self.data)} source(s); give one for each --data, in their order."
            )
        self.seq_len_without_data(None if self.seq_len else 2)

    @property
    def source_weights(self) -> list[Fraction]:
        """The --data-weights, normalised to add up to 1, or an empty list if none were given."""
        with suppress(ValueError):
            numbers = [float(word.removesuffix("%")) for word in split_list(self.data_weights)]
            if all(0 < number < math.inf for number in numbers):
                exact = [Fraction(str(number)) for number in numbers]
                return [weight / sum(exact) for weight in exact]
        raise FullpipeError(
            f"--data-weights {self.data_weights!r} is not a list of numbers above 0; write it like 3,1."
        )

    @property
    def trackers(self) -> list[str]:
        """The names in --report-to, in lower case and without repeats."""
        names = [name.lower() for name in split_list(self.report_to)]
        return [] if names == ["none"] else list(dict.fromkeys(names))

    def learning_rate(self, adapter: bool = False) -> float:
        """Returns --lr or its default. `adapter` says that --model is a LoRA adapter, which needs no --lora-rank."""
        return _LEARNING_RATES[self.objective][adapter or bool(self.lora_rank)] if self.lr is None else self.lr

    @property
    def checkpoint_minutes(self) -> float:
        """The time between checkpoints, or 0 if none is saved by time."""
        return (0.0 if self.save_every else DEFAULT_SAVE_MINUTES) if self.save_minutes is None else self.save_minutes

    def warmup_steps(self, steps: int) -> int:
        return math.ceil(Fraction(str(self.warmup)) * (steps if self.warmup < 1 else 1))

    def end_position(self, sequences: int, step: int = 0, position: int = 0) -> int:
        """Returns how many sequences the run will have consumed at its end, if it now is at `step` and `position`."""
        if self.steps:
            return position + (self.steps - step) * self.batch_size
        return max(1, round((self.epochs or 1) * sequences))

    @property
    def adam_betas(self) -> tuple[float, float]:
        if self.betas is None:
            return DEFAULT_BETAS
        with suppress(ValueError):
            first, second = map(float, split_list(self.betas))
            if 0 <= first < 1 and 0 <= second < 1:
                return first, second
        raise FullpipeError(f"--betas {self.betas!r} is not two numbers from 0 to below 1; write it like 0.9,0.95.")

    @property
    def rows_per_replica(self) -> int:
        """The largest number of rows that a data-parallel replica gets in a step."""
        return math.ceil(self.batch_size / self.dp)

    @property
    def preferences(self) -> Literal["dpo", "kto", "reward"] | None:
        """The objective if it learns from preference data, and None for sft."""
        return None if self.objective == "sft" else self.objective

    @property
    def parallelism_summary(self) -> str:
        """Text such as "pp=2, dp=2 with FSDP", which leaves out the kinds of parallelism that are not used."""
        tp = f", tp={self.tp}{' with sequence parallelism' * self.sequence_parallel}" if self.tp > 1 else ""
        tp += f", ep={self.ep}" * (self.ep > 1)
        dp = f", dp={self.dp}" if self.dp > 1 else ""
        fsdp = " with FSDP" + " block by block" * self.reshard
        return f"pp={self.pp}{tp}{dp}{fsdp if self.fsdp and dp else ''}"

    def max_seq_len(self, positions: int | None) -> int:
        """Returns the longest sequence length that the data may choose, given the model's maximum `positions`."""
        longest = min(positions or LIMITS["seq_len"], LIMITS["seq_len"], MAX_STEP_TOKENS // self.batch_size)
        return self.seq_len_without_data(positions) if self.seq_len else longest

    def seq_len_without_data(self, positions: int | None) -> int:
        """Returns --seq-len or its default, checked against the model's maximum `positions` and the step's size."""
        length = self.seq_len or min(DEFAULT_SEQ_LEN, positions or DEFAULT_SEQ_LEN)
        if positions and length > positions:
            raise FullpipeError(
                f"--seq-len {self.seq_len} is beyond this model's {positions} positions; use {positions} or less."
            )
        if self.batch_size * length > MAX_STEP_TOKENS:
            raise FullpipeError(
                f"--batch-size {self.batch_size} at --seq-len {length} makes {self.batch_size * length:,} tokens a "
                f"step, and the most is {MAX_STEP_TOKENS:,}; use --batch-size {MAX_STEP_TOKENS // length} or less."
            )
        return length


def migrate_tensorboard_option(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a job file's or a run's stored options with the former `tensorboard` switch as `report_to`."""
    options = {name: value for name, value in stored.items() if name != "tensorboard"}
    if stored.get("tensorboard"):
        others = [name for name in split_list(stored.get("report_to")) if name.lower() not in ("none", "tensorboard")]
        options["report_to"] = ",".join([*others, "tensorboard"])
    return options
