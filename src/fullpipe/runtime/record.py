"""The record that `Pipeline.fit` yields for a finished step."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StepRecord:
    """The statistics of one optimizer step. All but `seconds` are the same on every rank."""

    step: int
    loss: float
    grad_norm: float  # before clipping
    skipped: bool  # because the loss or a gradient was not finite
    lr: float
    tokens: int  # of all replicas, padding included; for an nn.Sequential, examples
    seconds: float
    bubble: float
    peak_memory: tuple[int, ...]  # bytes, by global rank, since the process started
    metrics: dict[str, float] = field(default_factory=dict, hash=False)  # the objective's own
    expert_imbalance: float | None = None  # the busiest expert's tokens over the mean, averaged over the blocks
    real_tokens: int = 0  # those of `tokens` that are no padding
    labelled_tokens: int = 0  # the targets that the loss is the mean over
    token_accuracy: float | None = None  # the share of them that the model ranks first, under its own loss
    busy_seconds: tuple[float, ...] = ()  # by global rank, within its ops
    shared_tokens: int = 0  # those of `real_tokens` that were not computed, since another row has them too

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds
