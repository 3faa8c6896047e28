"""Silences other libraries' notices and progress bars, which every rank would repeat, and shows downloads instead."""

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
    """Yields keyword arguments with which `hf_hub_download` reports to fullpipe's progress display.

    They are empty while the hub draws its own bars. Nothing is shown for a file that is in the cache.
    """
    report: Callable[[float], None] | None = None
    bars: list[Any] = []  # Xet has one for the bytes that have arrived, and one for those that are written

    class Bar(tqdm):
        """A disabled tqdm bar, in which the hub counts bytes but which draws nothing itself."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            nonlocal report
            super().__init__(*args, **kwargs | {"disable": True})
            bars.append(self)
            if report is None:
                title_with_size = f"{title} ({format_bytes(self.total)})" if self.total else title
                report = phase.enter_context(progress(title_with_size, self.total))

        def update(self, n: float = 1) -> None:
            self.n += n
            assert report is not None
            report(max(bar.n for bar in bars))

    with ExitStack() as phase:
        yield {"tqdm_class": Bar} if are_progress_bars_disabled() else {}
