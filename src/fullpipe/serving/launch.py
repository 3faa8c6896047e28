"""Launching the ranks that generate or serve. What can be refused without torch is refused before any starts."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

from fullpipe.extras import require_extra
from fullpipe.launch.launcher import joined_world_size, launch
from fullpipe.progress import importing
from fullpipe.serving.http.address import bind_socket, resolve_address
from fullpipe.serving.options import GenerateOptions, ModelOptions, ServeOptions
from fullpipe.serving.prompts import Prompt


def run_generate(model: ModelOptions, options: GenerateOptions, prompts: list[Prompt]) -> None:
    launch(partial(_generate_on_rank, model, options, prompts), model.ranks)


def run_serve(model: ModelOptions, options: ServeOptions) -> None:
    require_extra("serve", "serving", "fastapi", "uvicorn", "llguidance")
    if joined_world_size() is None:
        bind_socket(options).close()
    elif os.environ["RANK"] == "0":  # only its machine listens, so only that needs the key
        resolve_address(options)
    launch(partial(_serve_on_rank, model, options), model.ranks, graceful=True)


def _generate_on_rank(model: ModelOptions, options: GenerateOptions, prompts: list[Prompt]) -> None:
    with _exclusive_stdout() as out:
        with importing(announce=False):
            from fullpipe.serving.offline import generate
        generate(model, options, prompts, out)


def _serve_on_rank(model: ModelOptions, options: ServeOptions) -> None:
    with importing(announce=False):
        from fullpipe.serving.server import serve
    serve(model, options)


@contextmanager
def _exclusive_stdout() -> Iterator[BinaryIO]:
    """Yields the real stdout, and redirects all other output to stderr, that of native libraries too."""
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        yield out
    finally:
        sys.stdout.flush()
        os.dup2(out.fileno(), 1)
        with suppress(OSError):  # a failed write has been dealt with
            out.close()
