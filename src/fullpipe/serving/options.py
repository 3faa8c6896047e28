"""The flags of `fullpipe generate` and `fullpipe serve`."""

from dataclasses import MISSING, dataclass, field

from fullpipe.declaring import GENERAL, LAYOUT, SERVER, at_least, check_flags, declared_options, option, within
from fullpipe.errors import FullpipeError
from fullpipe.generation.requests import SamplingParams
from fullpipe.limits import MAX_IN_FLIGHT
from fullpipe.options import CommandOptions


@dataclass(frozen=True, kw_only=True)
class ModelOptions(CommandOptions):
    """The flags that say which model to load for inference, and how to lay it out."""

    adapter: str | None = option(None, "A LoRA adapter's hub name or folder, to put on the model.", GENERAL)
    microbatches: int | None = option(
        None,
        "Micro-batches in a step, which makes one token for each sequence.",
        LAYOUT,
        at_least(1),
        default_text="one for each pipeline rank",
    )
    cache_tokens: int | None = option(
        None,
        "Tokens that the KV cache holds, over all sequences.",
        LAYOUT,
        at_least(1),
        default_text="from the free memory; at most 32768 on a CPU",
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "dp", self.ep)  # the replicas that share experts answer together
        if (self.microbatches or 1) > MAX_IN_FLIGHT:
            raise FullpipeError(f"--microbatches {self.microbatches} is too large; use {MAX_IN_FLIGHT:,} or less.")
        super().__post_init__()


@dataclass(frozen=True)
class GenerateOptions:
    max_new_tokens: int
    sampling: SamplingParams
    stop: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()
    chat: bool = False

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise FullpipeError(f"--max-new-tokens {self.max_new_tokens} is too small; use 1 or more.")
        check_flags({}, vars(self))
        if "" in self.stop:
            raise FullpipeError("--stop '' would end every answer at once; give some text.")
        if (least := min(self.stop_tokens, default=0)) < 0:
            raise FullpipeError(f"--stop-token {least} is no token id; use 0 or more.")
        if not self.sampling.temperature and (self.sampling.top_k or self.sampling.top_p < 1):
            raise FullpipeError("--top-k and --top-p do nothing at temperature 0; add --temperature, such as 0.8.")


@dataclass(frozen=True)
class ServeOptions:
    name: str = option(MISSING, "What clients call the model.", SERVER, default_text="--model")
    host: str = option("127.0.0.1", "The address to listen on.", SERVER)
    port: int = option(
        8000, "0 picks a free port.", SERVER, within(lambda v: 0 <= v < 1 << 16, "1 to 65535, or 0 for a free one")
    )
    api_key: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = option(False, "Serve on an address that others can reach, with no API key.", SERVER)
    max_requests: int = option(
        256, "The answers that may run or wait, shared fairly between clients; more get 429.", SERVER, at_least(1)
    )
    max_body_bytes: int = option(4 << 20, "The largest request; a larger one gets 413.", SERVER, at_least(1))
    max_new_tokens: int | None = option(
        None,
        "The most tokens in an answer to a chat that sets no limit.",
        SERVER,
        at_least(1),
        default_text="the model's, else 512",
    )

    def __post_init__(self) -> None:
        check_flags(declared_options(ServeOptions), vars(self))
        if not self.host.strip():
            raise FullpipeError("--host is empty; use 127.0.0.1 for this machine alone, or 0.0.0.0 for all addresses.")
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise FullpipeError("the API key is empty or cannot go in a header; use ASCII characters and no spaces.")
