"""The planner's input, a `Job`, and its output, `Plan`s. Sizes are in bytes, times in seconds."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, cast

from fullpipe.config import ParallelConfig, PipelineConfig
from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.options import options_used_by
from fullpipe.schedule import Costs, Schedule, Timeline

Balance = Literal["time", "memory"]

# The options that the planner chooses unless they are pinned.
SEARCHED = tuple(name for name, option in options_used_by("plan").items() if option.searched)
_DEFAULTS = PipelineConfig().flat()


@dataclass(frozen=True)
class Job:
    """A workload to plan for, with a partly filled config: a searched option counts only if it is in `pinned`.

    Under inference, a step makes one token for each of `batch_size` sequences that hold `seq_len` tokens.
    """

    model: str
    gpus: int
    seq_len: int
    batch_size: int
    config: PipelineConfig
    pinned: frozenset[str] = frozenset()
    group_size: int = 1  # rows that stay in one micro-batch
    balance: Balance = "time"  # what the cuts minimise

    @classmethod
    def of(cls, model: str, gpus: int, seq_len: int, batch_size: int, **options: Any) -> "Job":
        """Builds a job from flat options, as `with_options` takes them. `dtype` is a name, and defaults to bf16."""
        job_fields = {name: options.pop(name) for name in ("group_size", "balance") if name in options}
        job = cls(model, gpus, seq_len, batch_size, PipelineConfig.of(dtype="bf16", labelled_share=1.0), **job_fields)
        return job.with_options(**options)

    def with_options(self, **options: Any) -> "Job":
        """Returns a copy with these options set. A searched option is pinned by a value, and freed by None."""
        searched = options.keys() & SEARCHED
        freed = {name: _DEFAULTS[name] for name in searched if options[name] is None}
        config = self.config.override(**options | freed)
        return replace(self, config=config, pinned=self.pinned.union(searched).difference(freed))

    def pin(self, name: str) -> Any:
        """Returns the value at which a searched option is pinned, or None if it is left to the search."""
        return self.config.get(name) if name in self.pinned else None

    @property
    def schedule(self) -> str:
        """The name or file of the pinned schedule, or "auto"."""
        return str(self.config.schedule.schedule)

    @property
    def dtype(self) -> str:
        """The name of the compute dtype, "bf16" or "fp32"."""
        return str(self.config.model.dtype)

    @property
    def inference(self) -> bool:
        return self.config.model.inference

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * (1 if self.inference else self.seq_len)


class Memory(NamedTuple):
    """The bytes that one device holds at its peak, by kind."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int
    buffers: int  # messages under way, and an op's own scratch


@dataclass(frozen=True)
class Plan:
    """A job's resolved config, with its predicted time, memory and traffic."""

    job: Job
    config: PipelineConfig  # resolved, but with `recompute` in its shortest form
    microbatch_size: int  # rows
    capacity: int  # of one device
    memory: tuple[Memory, ...]  # per pipeline rank
    time: dict[str, float]  # where the step goes, by cause, for the average device
    mfu: float
    boundary_bytes: int  # one micro-batch across one cut
    traffic: dict[str, int]  # what the busiest device sends in a step along "tp", "pp" and "dp"
    timeline: Timeline
    costs: Costs
    host_memory: tuple[int, ...] = ()  # what each pipeline rank has offloaded, at most

    @property
    def parallel(self) -> ParallelConfig:
        return self.config.parallel

    @property
    def schedule(self) -> Schedule:
        return cast(Schedule, self.config.schedule.schedule)

    @property
    def partition(self) -> tuple[int, ...]:
        return tuple(self.config.schedule.partition or ())

    @property
    def chunks(self) -> int:
        return self.schedule.stages // self.parallel.pp

    @property
    def step_seconds(self) -> float:
        return sum(self.time.values())

    @property
    def tokens_per_second(self) -> float:
        return self.job.tokens_per_step / self.step_seconds

    @property
    def bubble(self) -> float:
        """The idle share of the pipeline's own time, in steady state."""
        idle = self.time.get("pipeline bubble", 0.0)
        return idle / (idle + self.timeline.busy)

    @property
    def memory_kinds(self) -> list[str]:
        """The labels of `Memory`'s fields. Under inference the KV cache takes the place of activations."""
        return ["cache" if self.job.inference and kind == "activations" else kind for kind in Memory._fields]

    @property
    def peak_memory(self) -> list[int]:
        """The peak bytes of each pipeline rank."""
        return [sum(rank) for rank in self.memory]

    @property
    def fullest_rank(self) -> int:
        return self.peak_memory.index(max(self.peak_memory))

    @property
    def fits(self) -> bool:
        return not self.overflow

    @property
    def overflow(self) -> int:
        """The bytes by which the fullest device exceeds its memory, or 0."""
        return max(0, max(self.peak_memory) - self.capacity)

    def sort_key(self) -> tuple[int, float]:
        """Returns a key that puts the plans that overflow least first, and among those the fastest."""
        return self.overflow, self.step_seconds


class Remedy(NamedTuple):
    """A change of flags that makes a job fit on its GPUs, and the plan that results."""

    flags: tuple[str, ...]  # to add, as they are typed
    dropped: tuple[str, ...]  # the user's pins that the plan does not keep
    plan: Plan


@dataclass(frozen=True)
class SearchResult:
    """The best plans for a job, and advice if none fits."""

    cluster: Cluster
    parameters: int
    plans: list[Plan]  # the best first. If it does not fit, none does, and it is the one that overflows least.
    other_partitions: dict[str, Plan] = field(default_factory=dict)  # the best plan cut in other ways, by label
    fewest: Plan | None = None  # if nothing fits: a plan on the fewest GPUs that do, if any number does
    unsliced: Plan | None = None  # if the best plan has slices: the best that was found without
    fewest_drops: tuple[str, ...] = ()  # the user's pins that `fewest` does not keep
    change: Remedy | None = None  # if nothing fits: the smallest that would, on the same GPUs
    chose_quantize: bool = False  # whether 4 bits were the search's choice
