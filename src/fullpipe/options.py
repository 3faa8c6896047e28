"""The flat faces of `PipelineConfig`: the arguments of `Pipeline`, and the flags of the commands."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Any

from fullpipe.config import (
    LISTING_ORDER,
    SECTION_OF,
    AdapterConfig,
    DataConfig,
    MemoryConfig,
    ModelConfig,
    ParallelConfig,
    PipelineConfig,
    ScheduleConfig,
    TrainingConfig,
)
from fullpipe.declaring import Option, Use, check_arguments, check_flags, declared_options
from fullpipe.errors import FullpipeError
from fullpipe.limits import LIMITS, MAX_STEP_TOKENS
from fullpipe.schedule.families.custom import normalize_name
from fullpipe.schedule.families.limits import check_slices
from fullpipe.unsupported import Features

if TYPE_CHECKING:
    from fullpipe.models.loading.origin import ModelLike

DEFAULT_SEQ_LEN = 512  # for plain text, which any length holds, and the least that rows are packed into


@dataclass(frozen=True)
class _ModelArgument:
    model: "ModelLike"


# A dataclass takes its bases' fields from the last base to the first, which gives the order of positional arguments.
@dataclass(frozen=True)
class PipelineOptions(
    DataConfig, TrainingConfig, AdapterConfig, ModelConfig, MemoryConfig, ScheduleConfig, ParallelConfig, _ModelArgument
):
    """The arguments of `Pipeline`: the model, and the fields of every section of `PipelineConfig`."""

    listing_order = LISTING_ORDER

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedule", normalize_name(self.schedule))
        for name in ("quantize", "optimizer"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, value.strip().lower())

    def check(self) -> None:
        """Raises FullpipeError if an argument has the wrong type or is out of range."""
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
    def config(self) -> PipelineConfig:
        """These options nested by subject, unresolved."""
        return PipelineConfig.of(**{name: getattr(self, name) for name in SECTION_OF})

    @property
    def features(self) -> Features:
        return self.config.features


@dataclass(frozen=True)
class CommandOptions(PipelineOptions):
    """A pipeline's options as a command's flags give them, before torch or a tokenizer is loaded."""

    model: str
    _: KW_ONLY
    dtype: str | None = None  # type: ignore[assignment]
    timeout: float = 1800.0
    vocab_parallel: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(declared_options(type(self)), vars(self))

    def for_pipeline(self, **changes: Any) -> PipelineOptions:
        """Returns only the arguments of `Pipeline`, with `changes` applied."""
        return PipelineOptions(**{field.name: getattr(self, field.name) for field in fields(PipelineOptions)} | changes)


def options_used_by(use: Use) -> dict[str, Option]:
    return {name: option for name, option in declared_options(CommandOptions).items() if use in option.also}
