"""What the planner is asked, and what it answers. Sizes are in bytes, times in seconds."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.schedule import Costs, Schedule, Timeline

Balance = Literal["time", "memory"]


@dataclass(frozen=True)
class Job:
    model: str
    gpus: int
    seq_len: int
    batch_size: int
    dtype: str = "bf16"
    lora_rank: int | None = None
    inference: bool = False  # then a step makes one token for each of `batch_size` sequences that hold `seq_len`
    revision: str | None = None
    trust_remote_code: bool = False  # for the printed command; it is never read back from a file
    labelled_share: float = 1.0
    document_length: float | None = None
    optimizer: str = "adamw"
    lora_dropout: float | None = None
    lora_targets: str | None = None
    modules_to_save: str | None = None
    attention: str = "auto"
    group_size: int = 1  # rows that stay in one micro-batch

    @property
    def tokens(self) -> int:
        """In a step."""
        return self.batch_size * (1 if self.inference else self.seq_len)


@dataclass(frozen=True)
class Pins:
    """The choices that the user has made. None leaves one to the search."""

    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    fsdp: bool | None = None
    schedule: str = "auto"
    microbatches: int | None = None
    chunks: int | None = None
    partition: tuple[int, ...] | None = None
    recompute: bool | int | tuple[int, ...] | None = None
    memory_limit: float | None = None
    balance: Balance = "time"
    vocab_parallel: bool | None = None
    compile: bool | None = None
    slices: int | None = None
    quantize: str | None = None
    offload: bool | None = None
    offload_optimizer: bool | None = None
    reshard: bool | None = None
    ep: int | None = None
    sequence_parallel: bool | None = None


class Memory(NamedTuple):
    """What one device holds at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int
    buffers: int  # messages under way, and an op's own scratch


@dataclass(frozen=True)
class Plan:
    job: Job
    tp: int
    pp: int
    dp: int
    fsdp: bool
    schedule: Schedule
    microbatch_size: int  # rows
    partition: tuple[int, ...]
    recompute: bool | int | tuple[int, ...]  # as `Pipeline` takes it
    memory_limit: float | None  # the limit that the order was searched under, if not the schedule's own
    capacity: int  # of one device
    memory: tuple[Memory, ...]  # per pipeline rank
    time: dict[str, float]  # where the step goes, by cause, for the average device
    mfu: float
    boundary_bytes: int  # one micro-batch across one cut
    traffic: dict[str, int]  # what the busiest device sends in a step along "tp", "pp" and "dp"
    timeline: Timeline
    costs: Costs
    vocab_parallel: bool = False
    compile: bool = False
    slices: int = 1
    quantize: str | None = None
    offload: bool = False
    offload_optimizer: bool = False
    reshard: bool = False
    ep: int = 1
    sequence_parallel: bool = False
    host_memory: tuple[int, ...] = ()  # what each pipeline rank has offloaded, at most

    @property
    def chunks(self) -> int:
        return self.schedule.stages // self.pp

    @property
    def step_seconds(self) -> float:
        return sum(self.time.values())

    @property
    def tokens_per_second(self) -> float:
        return self.job.tokens / self.step_seconds

    @property
    def bubble(self) -> float:
        """The idle share of the pipeline's own time, in steady state."""
        idle = self.time.get("pipeline bubble", 0.0)
        return idle / (idle + self.timeline.busy)

    @property
    def memory_kinds(self) -> list[str]:
        """The names of `Memory`'s fields."""
        return ["cache" if self.job.inference and kind == "activations" else kind for kind in Memory._fields]

    @property
    def peak_memory(self) -> list[int]:
        return [sum(rank) for rank in self.memory]

    @property
    def fits(self) -> bool:
        return max(self.peak_memory) <= self.capacity


class Remedy(NamedTuple):
    """What makes a job fit."""

    flags: tuple[str, ...]  # to add, as they are typed
    dropped: tuple[str, ...]  # the user's pins that the plan does not keep
    plan: Plan


@dataclass(frozen=True)
class SearchResult:
    cluster: Cluster
    parameters: int
    plans: list[Plan]  # the best first. If it does not fit, none does, and it is the one that overflows least.
    other_partitions: dict[str, Plan] = field(
        default_factory=dict
    )  # the best plan's layout under other partitions, by label
    fewest: Plan | None = None  # if nothing fits: a plan on the fewest GPUs that do, if any number does
    unsliced: Plan | None = None  # if the best plan has slices: the best that was found without
    fewest_drops: tuple[str, ...] = ()  # the user's pins that `fewest` does not keep
    change: Remedy | None = None  # if nothing fits: the smallest that would, on the same GPUs
    chose_quantize: bool = False  # whether 4 bits were the search's choice
