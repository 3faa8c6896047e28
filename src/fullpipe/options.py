"""The options of a pipeline, each declared once. Arguments, flags, job keys and plan files all follow from these."""

# ruff: noqa: RUF009  `option` makes a field
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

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
    Option,
    Use,
    at_least,
    check_arguments,
    check_flags,
    declared_options,
    option,
    split_list,
    within,
)
from fullpipe.errors import FullpipeError
from fullpipe.limits import LIMITS, MAX_STEP_TOKENS
from fullpipe.schedule import PIPEDREAM_2BW
from fullpipe.schedule.families import ALL_NAMES
from fullpipe.schedule.families.custom import ScheduleLike, normalize_name
from fullpipe.schedule.families.limits import check_slices
from fullpipe.unsupported import Feature, Features

if TYPE_CHECKING:
    import torch

    from fullpipe.models.loading.origin import ModelLike
    from fullpipe.models.meta_model import LossFunction

OptimizerName = Literal["adamw", "adamw-8bit", "adafactor", "muon"]
OPTIMIZERS: tuple[str, ...] = get_args(OptimizerName)
DEFAULT_SEQ_LEN = 512  # for plain text, which any length holds, and the least that rows are packed into


class LoraSettings(NamedTuple):
    """All that sets a new adapter apart, but its rank."""

    alpha: float | None = None
    dropout: float | None = None
    targets: tuple[str, ...] = ()
    modules_to_save: tuple[str, ...] = ()

    @classmethod
    def of(cls, options: Any) -> "LoraSettings":
        """From a pipeline's options or the planner's job, to which alpha makes no difference."""
        alpha = getattr(options, "lora_alpha", None)
        return cls(alpha, options.lora_dropout, split_list(options.lora_targets), split_list(options.modules_to_save))

    @property
    def given(self) -> str | None:
        """The name of an option that is set."""
        return next((name for name, value in zip(LORA_SETTINGS, self, strict=True) if value not in (None, ())), None)


LORA_SETTINGS = ("lora_alpha", "lora_dropout", "lora_targets", "modules_to_save")
PLAIN_LORA = LoraSettings()
_NAMES = Check(
    lambda v: isinstance(v, str | list | tuple) and bool(split_list(v)), "names no layer; write it like q_proj"
)


@dataclass(frozen=True)
class PipelineOptions:
    """The arguments of `Pipeline`, in their order. A new one goes last."""

    model: "ModelLike"
    pp: int = option(1, "Pipeline ranks.", LAYOUT, at_least(1), also=EVERYWHERE)
    tp: int = option(
        1, "Ranks that split each stage's heads, MLPs and vocabulary.", LAYOUT, at_least(1), also=EVERYWHERE
    )
    dp: int = option(
        1,
        "Replicas of the pipeline, which divide each batch.",
        LAYOUT,
        at_least(1),
        also=PLANNED,
        doc="Replicas of the pipeline, each of which passes its own batch. The world size is pp × tp × dp.",
    )
    fsdp: bool = option(False, "Shard weights, gradients and optimizer state over the replicas.", LAYOUT, also=PLANNED)
    schedule: ScheduleLike = option(
        "auto",
        f"One of {', '.join(ALL_NAMES)}; or your own, as FILE.csv or FILE.py:FUNCTION.",
        LAYOUT,
        also=PLANNED,
        kind=str,
        doc='A name, a CSV file, a function of (pp, microbatches), or "file.py:function".',
    )
    microbatches: int | None = option(
        None,
        "Micro-batches in a replica's step.",
        LAYOUT,
        flag_check=at_least(1),
        also=PLANNED,
        default_text="a CSV's own, or 8",
    )
    chunks: int | None = option(
        None, "Stages on each rank.", LAYOUT, flag_check=at_least(1), also=PLANNED, default_text="the schedule's own"
    )
    partition: Sequence[int] | None = option(
        None, "Blocks in each stage, such as 18,12.", LAYOUT, also=EVERYWHERE, kind=str, default_text="balanced by cost"
    )
    _: KW_ONLY
    recompute: bool | int | Sequence[int] = option(
        False,
        "Recompute every block's activations in the backward.",
        TUNING,
        also=PLANNED,
        kind=bool,
        doc="True for all blocks, or how many of each stage's blocks run again in B to save memory.",
    )
    compile: bool | str = option(
        False,
        "Compile the blocks with torch.compile. The first steps take longer.",
        TUNING,
        also=("plan",),
        kind=bool,
        doc='Compile the blocks with torch.compile. True means the backend "inductor"; "aot_eager" only traces.',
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
    seed: int = option(
        0, "Seed of everything random.", GENERAL, flag_check=within(lambda v: 0 <= v < 2**32, f"0 to {2**32 - 1}")
    )
    memory_limit: float | None = option(
        None,
        "The most activations that a rank may hold, in whole-rank micro-batches.",
        TUNING,
        flag_check=Check(lambda v: v > 0, "leaves no room; use a number above 0"),
        also=PLANNED,
        default_text="the schedule's own",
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
    lora_rank: int | None = option(
        None,
        "Freeze the model and train a LoRA adapter of this rank.",
        LORA,
        flag_check=at_least(1),
        also=PLANNED,
    )
    microbatch_shape: tuple[int, int] | None = option(
        None,
        "The usual (rows, length) of a micro-batch. It lets the cuts, and the warning that a rank will not fit, count "
        "attention and activations. Batches of other shapes still run.",
    )
    timeout: float | None = option(
        None,
        "Seconds without progress after which a rank counts as hung.",
        LONG_RUNS,
        flag_check=within(lambda v: 0 < v < 1e8, "a number of seconds above 0, such as 600"),
        also=("serve",),
        default_text="1800",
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
    attention: str = option(
        "auto",
        "auto takes fullpipe's own attention where it is proved exact, and fullpipe insists on it; "
        "or one of transformers', such as sdpa, eager or flash_attention_2.",
        TUNING,
        Check(lambda v: isinstance(v, str) and bool(v.strip()), "names no attention; use auto, or one such as sdpa"),
        also=("serve",),
    )
    revision: str | None = option(
        None, "The branch, tag or commit of a model on the hub.", GENERAL, also=("serve", "plan"), default_text="main"
    )
    trust_remote_code: bool = option(
        False, "Run the Python code that comes with the model.", GENERAL, also=("serve", "plan")
    )
    labelled_share: float = option(
        1.0,
        "The usual share of a batch's tokens that have a label. The cuts price the head by it.",
        check=within(lambda v: 0 < v <= 1, "a share above 0 and up to 1, such as 0.4"),
    )
    document_length: float | None = option(
        None,
        "The length of the document that the average token of a packed row lies in. The cuts price attention by it.",
        check=at_least(1),
    )
    vocab_parallel: bool | None = option(
        False,
        "Spread the embedding and the head over the pipeline's ranks.",
        LAYOUT,
        also=PLANNED,
        default_text="where it pays",
        doc="Spread the embedding and the head over the pipeline's ranks, whose named_parameters() then each have some "
        "rows of them. None does so where it pays.",
    )
    slices: int = option(
        1, "Slices along the sequence in which each micro-batch passes the pipeline.", LAYOUT, at_least(1), also=PLANNED
    )
    num_labels: int | None = option(
        None, "Load a language model as a sequence classifier, with a new head for this many labels.", check=at_least(1)
    )
    quantize: str | None = option(
        None,
        "Hold the frozen linear layers in 4 bits. It needs LoRA, or no training.",
        LORA,
        Check(lambda v: v in ("nf4", "none"), "is no type that fullpipe quantises to; use nf4"),
        also=EVERYWHERE,
        kind=Literal["nf4", "none"],
        default_text="as the checkpoint is",
    )
    offload: bool = option(
        False, "Let activations wait in host memory, where their wait hides the trip.", TUNING, also=PLANNED
    )
    offload_optimizer: bool = option(
        False,
        "Keep the fp32 weights and the optimizer's state in host memory, and step there.",
        TUNING,
        also=PLANNED,
        doc="Keep the trained parameters() in host memory, and so their gradients and an optimizer's state.",
    )
    reshard: bool = option(
        False,
        "Under FSDP, gather and reduce block by block in each pass, as ZeRO-3 does: less memory, more traffic.",
        TUNING,
        also=PLANNED,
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
    ep: int = option(1, "Replicas over which each block's experts are spread.", LAYOUT, at_least(1), also=EVERYWHERE)
    sequence_parallel: bool = option(
        False,
        "Under tp, split the norms, the residuals and the stages' inputs along the sequence.",
        LAYOUT,
        also=PLANNED,
    )
    router_bias_rate: float | None = option(
        None,
        "After each step, move the routers' biases this far towards an even load. DeepSeek-V3 took 0.001.",
        METHOD,
        within(lambda v: 0 < v < math.inf, "a number above 0, such as 0.001"),
    )
    lora_alpha: float | None = option(
        None,
        "The adapter's output is scaled by this over its rank.",
        LORA,
        within(lambda v: 0 < v < math.inf, "a number above 0, such as 16"),
        default_text="twice the rank",
    )
    lora_dropout: float | None = option(
        None,
        "Dropout on the adapter's input.",
        LORA,
        within(lambda v: 0 <= v < 1, "a share from 0 to below 1, such as 0.05"),
        also=PLANNED,
    )
    lora_targets: str | Sequence[str] | None = option(
        None,
        "The layers to adapt, such as q_proj,v_proj.",
        LORA,
        _NAMES,
        also=PLANNED,
        kind=str,
        default_text="all-linear",
    )
    modules_to_save: str | Sequence[str] | None = option(
        None, "Layers to train whole beside the adapter, such as lm_head.", LORA, _NAMES, also=PLANNED, kind=str
    )
    trainable_tokens: Sequence[int] | None = option(
        None,
        "Ids of tokens whose rows of the embedding and the head an adapter trains too, such as a new stop token.",
        check=Check(
            lambda v: isinstance(v, list | tuple) and all(type(token) is int and token >= 0 for token in v),
            "is no list of token ids; write it like [2, 16]",
        ),
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedule", normalize_name(self.schedule))
        for name in ("quantize", "optimizer"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, value.strip().lower())

    def check(self) -> None:
        check_arguments(declared_options(PipelineOptions), vars(self))
        match self.microbatch_shape:
            case (int(rows), int(length)) if min(rows, length) > 0:  # any other is refused where it is priced
                if rows > LIMITS["batch_size"] or length > LIMITS["seq_len"] or rows * length > MAX_STEP_TOKENS:
                    raise FullpipeError(
                        f"microbatch_shape={self.microbatch_shape} is too large; use at most {LIMITS['batch_size']:,} "
                        f"rows, a length of {LIMITS['seq_len']:,}, and {MAX_STEP_TOKENS:,} tokens in all."
                    )
                check_slices(self.slices, length, f"slices={self.slices}")

    @property
    def ranks(self) -> int:
        return self.pp * self.tp * self.dp

    @property
    def features(self) -> Features:
        """With one replica FSDP has nothing to shard, and is off. So is vocabulary parallelism on one rank."""
        return {
            **{name: getattr(self, name) for name in get_args(Feature) if name in vars(self)},
            "tp": self.tp > 1 and self.tp,
            "fsdp": bool(self.fsdp) and self.dp > 1,
            "pipedream-2bw": getattr(self.schedule, "name", self.schedule) == PIPEDREAM_2BW,
            "vocab_parallel": bool(self.vocab_parallel) and self.pp > 1,
            "slices": self.slices != 1,
            "quantize": self.quantize == "nf4",
            "whole replicas": not self.fsdp,
            "offload": bool(self.offload),
            "offload_optimizer": bool(self.offload_optimizer),
            "reshard": bool(self.reshard),
            "ep": self.ep != 1 and self.ep,
            "sequence_parallel": bool(self.sequence_parallel),
            "whole layers": self.tp == 1,
            "an adapter": self.lora_rank is not None,
            "a LoRA setting": LoraSettings.of(self).given,
            **optimizer_features(self.optimizer, adapter=True),  # only the model can tell that it has none
            "another attention": self.attention.strip().lower() not in ("auto", "fullpipe") and self.attention,
            "inference": bool(self.inference),
        }


def optimizer_features(optimizer: str, adapter: bool) -> Features:
    """Muon leaves the embeddings to AdamW, and an adapter leaves them alone."""
    return {
        "an optimizer of whole matrices": optimizer != "adamw" and optimizer,
        "an optimizer of whole experts": optimizer in ("adamw-8bit", "adafactor") and not adapter and optimizer,
        "an optimizer of whole embeddings": optimizer in ("adamw-8bit", "adafactor") and not adapter and optimizer,
    }


@dataclass(frozen=True)
class CommandOptions(PipelineOptions):
    """A pipeline's options as a command's flags give them, before there is any torch or tokenizer."""

    model: str
    _: KW_ONLY
    dtype: str | None = None  # type: ignore[assignment]
    timeout: float = 1800.0
    vocab_parallel: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(declared_options(type(self)), vars(self))

    def for_pipeline(self, **changes: Any) -> PipelineOptions:
        return PipelineOptions(**{one.name: getattr(self, one.name) for one in fields(PipelineOptions)} | changes)


def options_used_by(use: Use) -> dict[str, Option]:
    return {name: one for name, one in declared_options(CommandOptions).items() if use in one.also}
