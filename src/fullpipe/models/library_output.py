"""Turn off other libraries' notices and progress bars, which every rank of a command would repeat."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers
from huggingface_hub.utils import are_progress_bars_disabled, tqdm  # type: ignore[attr-defined]

from fullpipe.formatting import format_bytes
from fullpipe.progress import progress


def quiet_libraries() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in ("huggingface_hub", "bitsandbytes.backends.cpu"):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextmanager
def download_progress(title: str) -> Iterator[dict[str, Any]]:
    """Yield further arguments for `hf_hub_download`. Nothing is shown for a file that is in the cache."""
    reached: Callable[[float], None] | None = None
    bars: list[Any] = []  # Xet has one for the bytes that have arrived, and one for those that are written

    class Bar(tqdm):
        """The hub counts bytes in it. It is turned off, so it draws nothing itself."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            nonlocal reached
            super().__init__(*args, **kwargs | {"disable": True})
            bars.append(self)
            if reached is None:
                named = f"{title} ({format_bytes(self.total)})" if self.total else title
                reached = phase.enter_context(progress(named, self.total))

        def update(self, n: float = 1) -> None:
            self.n += n
            assert reached is not None
            reached(max(bar.n for bar in bars))

    with ExitStack() as phase:
        yield {"tqdm_class": Bar} if are_progress_bars_disabled() else {}
