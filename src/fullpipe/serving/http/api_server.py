"""The API server's process, which ends when rank 0 says so or is gone."""

import asyncio
import gc
import os
import resource
import socket
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

import uvicorn
from transformers import PreTrainedTokenizerBase

from fullpipe.data.tokenizer import load_tokenizer
from fullpipe.models.library_output import quiet_libraries
from fullpipe.serving.http.app import make_app
from fullpipe.serving.http.engine_client import EngineClient
from fullpipe.serving.messages import EngineInfo
from fullpipe.serving.options import ServeOptions

_FLUSH_SECONDS = 2
_SWITCH_SECONDS = 0.0002


def main(connection_fd: int, listener_fd: int) -> None:
    """Runs the API server's process, given the file descriptors of its connection to rank 0 and of its socket."""
    quiet_libraries()
    connection, listener = Connection(connection_fd), socket.socket(fileno=listener_fd)
    try:
        options, tokenizer_source = connection.recv()
        tokenizer = load_tokenizer(tokenizer_source)
        info = connection.recv()
    except (EOFError, OSError):
        return
    _tune_process()
    with ThreadPoolExecutor(1) as thread:  # off the main thread, uvicorn leaves the signals alone
        thread.submit(asyncio.run, serve(connection, listener, info, tokenizer, options)).result()
    os._exit(0)  # without waiting for a prompt that is still being tokenized


def _tune_process() -> None:
    # The event loop gives up the interpreter lock at each system call, and must get it back soon from a busy thread.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # a full collection would otherwise walk all of torch and transformers
    with suppress(ValueError, OSError):  # each connection is a file, and the usual soft limit is 1024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def serve(
    connection: Connection,
    listener: socket.socket,
    info: EngineInfo,
    tokenizer: PreTrainedTokenizerBase,
    options: ServeOptions,
) -> None:
    engine = EngineClient(connection, info, options)
    config = uvicorn.Config(
        make_app(engine, tokenizer, options),
        log_level="error",
        lifespan="on",
        ws="none",
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        # By default uvicorn trusts loopback, where any local client or tunnel could claim a new address each time.
        proxy_headers="FORWARDED_ALLOW_IPS" in os.environ,
    )
    server = uvicorn.Server(config)
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if ":" in host else host
    if note := describe_defaults(info.generation_defaults, options.max_new_tokens):
        print(note, file=sys.stderr, flush=True)
    print(f"serving {options.name} at http://{host}:{port}/v1", flush=True)
    serving, ended = asyncio.create_task(server.serve([listener])), asyncio.create_task(engine.ended.wait())
    await asyncio.wait((serving, ended), return_when=asyncio.FIRST_COMPLETED)
    server.should_exit = True
    await serving


def describe_defaults(defaults: Mapping[str, float], max_new_tokens_flag: int | None) -> str | None:
    """Returns the start-up line that lists the sampling defaults taken from the model, or None if there are none."""
    used = [f"{key}={value}" for key, value in defaults.items() if key != "max_new_tokens" or not max_new_tokens_flag]
    return f"defaults from generation_config.json, which a request can override: {', '.join(used)}" if used else None
