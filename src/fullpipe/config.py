"""The frozen configuration of a pipeline, nested by subject. Imports no torch.

Each option is declared once, as a field of one section. `Pipeline`'s arguments, the commands' flags, the keys of job
files and the contents of plan files are all derived from these fields.
"""

# ruff: noqa: RUF009  `option` makes a field
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import TYPE_CHECKING, Any, Final, Literal, get_args

from fullpipe.declaring import (
    DATA,
    EVERYWHERE,
    GENERAL,
    LAYOUT,
    LONG_RUNS,
    LORA,
    METHOD,
    OPTIMIZER,
    PLANNED,
    TUNING,
    Check,
    at_least,
    option,
    split_list,
    within,
)
from fullpipe.schedule import PIPEDREAM_2BW
from fullpipe.schedule.families import ALL_NAMES
from fullpipe.schedule.families.custom import ScheduleLike
from fullpipe.unsupported import Feature, Features

if TYPE_CHECKING:
    import torch

    from fullpipe.models.meta_model import LossFunction

OptimizerName = Literal["adamw", "adamw-8bit", "adafactor", "muon"]
OPTIMIZERS: tuple[str, ...] = get_args(OptimizerName)
SELECTIVE: Final = "selective"
LORA_SETTINGS = ("lora_alpha", "lora_dropout", "lora_targets", "modules_to_save")  # they shape a new adapter
_NAMES = Check(
    lambda v: isinstance(v, str | list | tuple) and bool(split_list(v)), "names no layer; write it like q_proj"
)

# The order in which signatures, help texts, JSON and printed commands list the options. Any other option follows.
LISTING_ORDER = split_list(
    """pp tp dp fsdp schedule microbatches chunks partition recompute compile dtype seed memory_limit loss_fn
    balance_loss lora_rank microbatch_shape timeout inference resize_embeddings attention revision trust_remote_code
    labelled_share document_length vocab_parallel slices num_labels quantize offload offload_optimizer reshard
    optimizer ep sequence_parallel router_bias_rate lora_alpha lora_dropout lora_targets modules_to_save
    trainable_tokens share_prefixes prefix_share"""
)

# These two declare an option that the planner chooses and a plan file stores.
_layout = partial(option, panel=LAYOUT, also=PLANNED, searched=True)
_tuning = partial(option, panel=TUNING, also=PLANNED, searched=True)
_adapter = partial(option, panel=LORA, also=PLANNED)


@dataclass(frozen=True)
class ParallelConfig:
    """The number of ranks along each axis, and what is sharded over them."""

    pp: int = _layout(1, "Pipeline ranks.", check=at_least(1), also=EVERYWHERE)
    tp: int = _layout(
        1, "Ranks that split each stage's heads, MLPs and vocabulary.", check=at_least(1), also=EVERYWHERE
    )
    dp: int = _layout(
        1,
        "Replicas of the pipeline, which divide each batch.",
        check=at_least(1),
        doc="Replicas of the pipeline, each of which passes its own batch. The world size is pp × tp × dp.",
    )
    fsdp: bool = _layout(False, "Shard weights, gradients and optimizer state over the replicas.")
    _: KW_ONLY
    reshard: bool = _tuning(
        False, "Under FSDP, gather and reduce block by block in each pass, as ZeRO-3 does: less memory, more traffic."
    )
    ep: int = _layout(1, "Replicas over which each block's experts are spread.", check=at_least(1), also=EVERYWHERE)
    sequence_parallel: bool = _layout(
        False, "Under tp, split the norms, the residuals and the stages' inputs along the sequence."
    )
    vocab_parallel: bool | None = _layout(
        False,
        "Spread the embedding and the head over the pipeline's ranks.",
        default_text="where it pays",
        doc="Spread the embedding and the head over the pipeline's ranks, whose named_parameters() then each have some "
        "rows of them. None does so where it pays.",
    )

    @property
    def ranks(self) -> int:
        """The world size."""
        return self.pp * self.tp * self.dp

    @property
    def has_lockstep(self) -> bool:
        """Whether ops hold collectives among the replicas."""
        return self.reshard or self.ep > 1

    @property
    def has_collectives_within_step(self) -> bool:
        """Whether replicas meet in collectives during a step, and not only at its end."""
        return self.fsdp or self.ep > 1

    def replicas(self, of_experts: bool) -> int:
        """Returns how many data-parallel ranks hold a copy or a shard of a dense or an expert weight."""
        return self.dp // self.ep if of_experts else self.dp


@dataclass(frozen=True)
class ScheduleConfig:
    """How the model is cut into stages and a batch into micro-batches, and in which order they run."""

    schedule: ScheduleLike = _layout(
        "auto",
        f"One of {', '.join(ALL_NAMES)}; or your own, as FILE.csv or FILE.py:FUNCTION.",
        kind=str,
        doc='A name, a CSV file, a function of (pp, microbatches), or "file.py:function".',
    )
    microbatches: int | None = _layout(
        None, "Micro-batches in a replica's step.", flag_check=at_least(1), default_text="a CSV's own, or 8"
    )
    chunks: int | None = _layout(
        None, "Stages on each rank.", flag_check=at_least(1), default_text="the schedule's own"
    )
    partition: Sequence[int] | None = _layout(
        None, "Blocks in each stage, such as 18,12.", also=EVERYWHERE, kind=str, default_text="balanced by cost"
    )
    _: KW_ONLY
    memory_limit: float | None = _tuning(
        None,
        "The most activations that a rank may hold, where 1 is one micro-batch's on all of its stages.",
        flag_check=Check(lambda v: v > 0, "leaves no room; use a number above 0"),
        default_text="the schedule's own",
    )
    slices: int = _layout(
        1, "Slices along the sequence in which each micro-batch passes the pipeline.", check=at_least(1)
    )
    share_prefixes: bool | None = option(
        None,
        "Compute a prefix that several rows of a step start with only once.",
        TUNING,
        Check(lambda v: isinstance(v, bool), "is no switch; use True, False or None"),
        also=("plan",),
        default_text="where that is exact and pays",
        doc="Compute a prefix that several rows of a step start with only once. None does so wherever that is exact "
        "and pays, and never with dropout. True refuses a model for which it is not exact.",
    )

    @property
    def is_pipedream(self) -> bool:
        """Whether the schedule is PipeDream-2BW, which keeps two versions of the weights."""
        return getattr(self.schedule, "name", self.schedule) == PIPEDREAM_2BW


@dataclass(frozen=True, kw_only=True)
class MemoryConfig:
    """Activation checkpointing, and offload to host memory."""

    recompute: bool | int | str | Sequence[int | str] = _tuning(
        False,
        "Recompute every block's activations in the backward. --recompute selective repeats no matmul.",
        kind=bool,
        doc='Activation checkpointing: True for all blocks, how many of each stage\'s, or "selective" to repeat no '
        'matmul and no attention. A list has a count or "selective" for each stage.',
    )
    offload: bool = _tuning(False, "Let activations wait in host memory, where their wait hides the trip.")
    offload_optimizer: bool = _tuning(
        False,
        "Keep the fp32 weights and the optimizer's state in host memory, and step there.",
        doc="Keep the trained parameters() in host memory, and so their gradients and an optimizer's state.",
    )

    @property
    def is_selective(self) -> bool:
        """Whether any stage recomputes selectively."""
        return SELECTIVE in (self.recompute if isinstance(self.recompute, list | tuple) else [self.recompute])


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """How the model is loaded and what it computes with."""

    revision: str | None = option(
        None, "The branch, tag or commit of a model on the hub.", GENERAL, also=("serve", "plan"), default_text="main"
    )
    trust_remote_code: bool = option(
        False, "Run the Python code that comes with the model.", GENERAL, also=("serve", "plan")
    )
    dtype: "torch.dtype | None" = option(
        None,
        "The type to compute in. Trained weights and their gradients stay fp32.",
        METHOD,
        also=EVERYWHERE,
        kind=Literal["fp32", "bf16"],
        default_text="bf16 on GPUs that have it, else fp32",
        doc="The type to compute in; under bf16, weights and gradients stay fp32. None is bf16 on GPUs that have it "
        "and fp32 elsewhere, but keeps the weights of a model object as they are.",
    )
    quantize: str | None = option(
        None,
        "Hold the frozen linear layers in 4 bits. It needs LoRA, or no training.",
        LORA,
        Check(lambda v: v in ("nf4", "none"), "is no type that fullpipe quantises to; use nf4"),
        also=EVERYWHERE,
        searched=True,
        kind=Literal["nf4", "none"],
        default_text="as the checkpoint is",
    )
    attention: str = option(
        "auto",
        "auto takes fullpipe's own attention where it is proved exact, and fullpipe insists on it; "
        "or one of transformers', such as sdpa, eager or flash_attention_2.",
        TUNING,
        Check(lambda v: isinstance(v, str) and bool(v.strip()), "names no attention; use auto, or one such as sdpa"),
        also=("serve",),
    )
    compile: bool | str | None = _tuning(
        None,
        "Fuse the blocks' kernels with torch.compile. The first step takes longer.",
        also=("plan",),
        kind=bool,
        default_text="on a GPU",
        doc="Fuse the blocks' kernels with torch.compile. None does so for training on a GPU, if they pass a trial "
        'there. True means the backend "inductor"; "aot_eager" only traces.',
    )
    inference: bool = option(
        False, "Only evaluate and generate. Weights are frozen and kept in `dtype` alone, and cut by forward cost."
    )
    resize_embeddings: int | None = option(
        None,
        "Give the tokenizer's new tokens rows in the embedding and the head.",
        DATA,
        kind=bool,
        doc="Grow the embedding and the head to this many tokens, if they have fewer.",
    )
    num_labels: int | None = option(
        None, "Load a language model as a sequence classifier, with a new head for this many labels.", check=at_least(1)
    )


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """The LoRA adapter to add and train."""

    lora_rank: int | None = _adapter(
        None, "Freeze the model and train a LoRA adapter of this rank.", flag_check=at_least(1)
    )
    lora_alpha: float | None = option(
        None,
        "The adapter's output is scaled by this over its rank.",
        LORA,
        within(lambda v: 0 < v < math.inf, "a number above 0, such as 16"),
        default_text="twice the rank",
    )
    lora_dropout: float | None = _adapter(
        None,
        "Dropout on the adapter's input.",
        check=within(lambda v: 0 <= v < 1, "a share from 0 to below 1, such as 0.05"),
    )
    lora_targets: str | Sequence[str] | None = _adapter(
        None, "The layers to adapt, such as q_proj,v_proj.", check=_NAMES, kind=str, default_text="all-linear"
    )
    modules_to_save: str | Sequence[str] | None = _adapter(
        None, "Layers to train whole beside the adapter, such as lm_head.", check=_NAMES, kind=str
    )
    trainable_tokens: Sequence[int] | None = option(
        None,
        "Ids of tokens whose rows of the embedding and the head an adapter trains too, such as a new stop token.",
        check=Check(
            lambda v: isinstance(v, list | tuple) and all(type(token) is int and token >= 0 for token in v),
            "is no list of token ids; write it like [2, 16]",
        ),
    )

    @property
    def first_lora_setting(self) -> str | None:
        """The name of the first option that is set among those that only a new adapter can take."""
        return next((name for name in LORA_SETTINGS if getattr(self, name) not in (None, "", (), [])), None)


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The loss, the optimizer, the seed and the watchdog's timeout."""

    seed: int = option(
        0, "Seed of everything random.", GENERAL, flag_check=within(lambda v: 0 <= v < 2**32, f"0 to {2**32 - 1}")
    )
    loss_fn: "LossFunction | None" = option(
        None, "From (logits, labels), or an nn.Sequential's (outputs, targets), to a micro-batch's mean loss."
    )
    balance_loss: float | None = option(
        None,
        "Coefficient of the experts' balance loss.",
        METHOD,
        flag_check=within(lambda v: 0 <= v < math.inf, "0 or more, such as 0.01"),
        default_text="the config's own",
    )
    router_bias_rate: float | None = option(
        None,
        "After each step, move the routers' biases this far towards an even load. DeepSeek-V3 took 0.001.",
        METHOD,
        within(lambda v: 0 < v < math.inf, "a number above 0, such as 0.001"),
    )
    optimizer: str = option(
        "adamw",
        "adamw-8bit keeps a quarter of AdamW's state, muon half, and adafactor almost none.",
        OPTIMIZER,
        Check(lambda v: v in OPTIMIZERS, f"is not known; use one of {', '.join(OPTIMIZERS)}"),
        also=PLANNED,
        kind=OptimizerName,
        doc=f"Which of {', '.join(OPTIMIZERS)} you will step with. The cuts count its state, and a layout in which it "
        "would give other numbers is refused.",
    )
    timeout: float | None = option(
        None,
        "Seconds without progress after which a rank counts as hung.",
        LONG_RUNS,
        flag_check=within(lambda v: 0 < v < 1e8, "a number of seconds above 0, such as 600"),
        also=("serve",),
        default_text="1800",
    )


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """What a typical micro-batch looks like. Only the cost model reads it."""

    microbatch_shape: tuple[int, int] | None = option(
        None,
        "The usual (rows, length) of a micro-batch. It lets the cuts, and the warning that a rank will not fit, count "
        "attention and activations. Batches of other shapes still run.",
    )
    labelled_share: float | None = option(
        None,
        "The usual share of a batch's tokens that have a label. The cuts price the head by it. None takes a half, "
        "which is never far from the best cut.",
        check=within(lambda v: 0 < v <= 1, "a share above 0 and up to 1, such as 0.4"),
    )
    document_length: float | None = option(
        None,
        "The length of the document that the average token of a packed row lies in. The cuts price attention by it.",
        check=at_least(1),
    )
    prefix_share: float = option(
        0.0,
        "The usual share of a batch's tokens that repeat another row's prefix. The cuts price the blocks by it, "
        "and keep memory for the keys and values of such prefixes.",
        check=within(lambda v: 0 <= v < 1, "a share from 0 to below 1, such as 0.6"),
    )

    @property
    def head_share(self) -> float:
        """The share of a batch's tokens that pass the head: those that have a label and are computed."""
        return min(self.labelled_share or 1.0, 1 - self.prefix_share)


@dataclass(frozen=True)
class PipelineConfig:
    """All options of a pipeline except the model itself.

    The runtime gets a *resolved* config, `Layout.config`, in which nothing is left to choose: `schedule` is a
    `Schedule`, `partition` and `recompute` have an entry for each stage, and `vocab_parallel` is True or False.
    """

    parallel: ParallelConfig = ParallelConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    memory: MemoryConfig = MemoryConfig()
    model: ModelConfig = ModelConfig()
    lora: AdapterConfig = AdapterConfig()
    training: TrainingConfig = TrainingConfig()
    data: DataConfig = DataConfig()

    @classmethod
    def of(cls, **options: Any) -> "PipelineConfig":
        """Builds a config from flat option names, as `Pipeline` takes them."""
        return cls().override(**options)

    def override(self, **options: Any) -> "PipelineConfig":
        """Returns a copy in which the options with these flat names are replaced."""
        changes: dict[str, dict[str, Any]] = {}
        for name, value in options.items():
            changes.setdefault(SECTION_OF[name], {})[name] = value
        sections = {section: replace(getattr(self, section), **values) for section, values in changes.items()}
        return replace(self, **sections)

    def get(self, name: str) -> Any:
        return getattr(getattr(self, SECTION_OF[name]), name)

    def flat(self) -> dict[str, Any]:
        """Returns the value of every option by its flat name."""
        return {name: value for section in vars(self).values() for name, value in vars(section).items()}

    def normalized(self) -> "PipelineConfig":
        """Returns a copy in which the switches that have no ranks to shard over are off."""
        parallel = self.parallel
        fsdp = bool(parallel.fsdp) and parallel.dp > 1
        return self.override(
            fsdp=fsdp,
            reshard=bool(parallel.reshard) and fsdp,
            sequence_parallel=bool(parallel.sequence_parallel) and parallel.tp > 1,
            vocab_parallel=bool(parallel.vocab_parallel) and parallel.pp > 1,
            offload=bool(self.memory.offload),
            offload_optimizer=bool(self.memory.offload_optimizer),
        )

    @property
    def recomputed_blocks(self) -> frozenset[int]:
        """The indices of the blocks that are fully recomputed. The config must be resolved."""
        return frozenset(block for blocks, n in self._recomputation if n != SELECTIVE for block in blocks[:n])

    @property
    def selective_blocks(self) -> frozenset[int]:
        """The indices of the blocks that are selectively recomputed. The config must be resolved."""
        return frozenset(block for blocks, n in self._recomputation if n == SELECTIVE for block in blocks)

    @property
    def _recomputation(self) -> list[tuple[range, Any]]:
        partition, counts = self.schedule.partition, self.memory.recompute
        assert partition is not None and isinstance(counts, tuple)
        return list(zip(starmap(range, pairwise(accumulate(partition, initial=0))), counts, strict=True))

    @property
    def features(self) -> Features:
        """The features in use, for `check_features`. One that is named like an option has that option's value."""
        parallel, attention = self.parallel, self.model.attention
        values = self.normalized().flat()
        return {
            **{name: values[name] for name in get_args(Feature) if name in values},
            "tp": parallel.tp > 1 and parallel.tp,
            "ep": parallel.ep != 1 and parallel.ep,
            "slices": self.schedule.slices != 1,
            "quantize": self.model.quantize == "nf4",
            "inference": bool(self.model.inference),
            # These two are refused without their axis, rather than switched off.
            "reshard": bool(parallel.reshard),
            "sequence_parallel": bool(parallel.sequence_parallel),
            "no fsdp": not parallel.fsdp,
            "no tp": parallel.tp == 1,
            "pipedream-2bw": self.schedule.is_pipedream,
            "an adapter": self.lora.lora_rank is not None,
            "a LoRA setting": self.lora.first_lora_setting,
            "another attention": attention.strip().lower() not in ("auto", "fullpipe") and attention,
            **optimizer_features(self.training.optimizer, only_adapters=True),  # only the model can tell otherwise
        }


# For each option's flat name, the field of `PipelineConfig` that holds it.
SECTION_OF = {field.name: name for name, section in vars(PipelineConfig()).items() for field in fields(section)}


def optimizer_features(optimizer: str, only_adapters: bool) -> Features:
    """Returns which weights the optimizer needs unsharded, for `check_features`.

    Muon leaves embeddings and experts to AdamW, and with `only_adapters` neither is trained at all.
    """
    needs_whole_tensors = optimizer in ("adamw-8bit", "adafactor") and not only_adapters
    return {
        "an optimizer of whole matrices": optimizer != "adamw" and optimizer,
        "an optimizer of whole experts": needs_whole_tensors and optimizer,
        "an optimizer of whole embeddings": needs_whole_tensors and optimizer,
    }
