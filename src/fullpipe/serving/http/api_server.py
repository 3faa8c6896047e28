"""The life of the HTTP process, which ends when rank 0 says so or is gone."""

import asyncio
import gc
import os
import resource
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

import uvicorn
from transformers import PreTrainedTokenizerBase

from fullpipe.data.tokenizer import load_tokenizer
from fullpipe.models.library_output import quiet_libraries
from fullpipe.serving.http import defaults
from fullpipe.serving.http.address import base_url
from fullpipe.serving.http.app import make_app
from fullpipe.serving.http.engine_client import EngineClient
from fullpipe.serving.messages import EngineInfo
from fullpipe.serving.options import ServeOptions

_FLUSH_SECONDS = 2
_SWITCH_SECONDS = 0.0002


def main(link_fd: int, listener_fd: int) -> None:
    quiet_libraries()
    link, listener = Connection(link_fd), socket.socket(fileno=listener_fd)
    try:
        start = link.recv()
        tokenizer = load_tokenizer(start.tokenizer_home)
        ready = link.recv()
    except (EOFError, OSError):
        return
    _tune_process()
    with ThreadPoolExecutor(1) as thread:  # off the main thread, uvicorn leaves the signals alone
        thread.submit(asyncio.run, serve(link, listener, ready, tokenizer, start.options)).result()
    os._exit(0)  # without waiting for a prompt that is still being tokenised


def _tune_process() -> None:
    # The event loop gives up the interpreter lock at each system call, and must get it back soon from a busy thread.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # a full collection would otherwise walk all of torch and transformers
    with suppress(ValueError, OSError):  # each connection is a file, and the usual soft limit is 1024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def serve(
    link: Connection,
    listener: socket.socket,
    ready: EngineInfo,
    tokenizer: PreTrainedTokenizerBase,
    options: ServeOptions,
) -> None:
    engine = EngineClient(link, ready, options)
    app = make_app(engine, tokenizer, options)
    config = uvicorn.Config(
        app,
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
    if note := defaults.describe_defaults(ready.generation_defaults, options.max_new_tokens):
        print(note, file=sys.stderr, flush=True)
    print(f"serving {options.name} at {base_url(host, port)}", flush=True)
    engine.start_receiving()
    serving, ended = asyncio.create_task(server.serve([listener])), asyncio.create_task(engine.ended.wait())
    await asyncio.wait((serving, ended), return_when=asyncio.FIRST_COMPLETED)
    server.should_exit = True
    await serving
