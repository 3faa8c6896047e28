"""The real API server and grammar matcher, around an engine that follows a script."""

import asyncio
import json
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Pipe

import numpy as np
import openai

from fullpipe.generation.requests import TokenOutput
from fullpipe.generation.scheduler import SchedulerStats
from fullpipe.serving.http import api_server
from fullpipe.serving.messages import EngineInfo, OutputMessage, StopMessage
from fullpipe.serving.options import ServeOptions
from tests.serving.models import user
from tests.training.tiny import byte_tokenizer

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def hermes_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.chat_template = TEMPLATE
    return tokenizer


class Scripted:
    """Says `text`, or under a grammar whatever that allows."""

    def __init__(self, model_type="llama", tokenizer=None):
        self.tokenizer = hermes_tokenizer() if tokenizer is None else tokenizer
        self.text, self.prompts, self.cancelled = "", [], threading.Event()
        self.end = self.tokenizer.eos_token_id
        (self.link, far_end), listener = Pipe(), socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        ready = EngineInfo(10**6, 10**6, frozenset([self.end]), len(self.tokenizer), model_type)
        serving = api_server.serve(far_end, listener, ready, self.tokenizer, ServeOptions("tiny"))
        self.thread = threading.Thread(target=asyncio.run, args=[serving], daemon=True)
        for thread in (self.thread, threading.Thread(target=self.answer, daemon=True)):
            thread.start()
        self.client = openai.OpenAI(
            base_url="http://{}:{}/v1".format(*self.address), api_key="none", max_retries=0, timeout=30
        )

    def close(self):
        self.link.send(StopMessage())
        self.thread.join(10)

    def answer(self):
        samplers = {}  # for each request that follows a grammar
        with suppress(EOFError, OSError):
            while updates := self.link.recv():
                for request in updates.requests:
                    self.prompts.append(self.tokenizer.decode(request.prompt))
                    if request.grammar_mask is None:
                        self.say(request)
                    else:
                        samplers[request.id] = self.allowed(request)
                        next(samplers[request.id])
                for id, mask in updates.masks:
                    samplers[id].send(mask)
                if updates.cancelled:
                    self.cancelled.set()

    def say(self, request):
        ending = [TokenOutput(request.id, self.end, "stop")] * bool(request.stop_tokens)
        tokens = [TokenOutput(request.id, one, None) for one in self.tokenizer.encode(self.text)]
        self.link.send(OutputMessage([*tokens, *ending], SchedulerStats()))

    def allowed(self, request):
        """A generator that is sent each mask, and draws one of the tokens in it."""
        mask, random = request.grammar_mask, np.random.default_rng(0)
        while True:
            token = int(random.choice(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0]))
            self.link.send(
                OutputMessage(
                    [TokenOutput(request.id, token, "stop" if token in request.stop_tokens else None)], SchedulerStats()
                )
            )
            mask = yield

    def chat(self, text="", **options):
        """The message, which must be the same whole and streamed."""
        self.text, ask = text, {"model": "tiny", "messages": user("hi")} | options
        whole = self.client.chat.completions.create(**ask).choices[0]
        with self.client.chat.completions.stream(**ask) as stream:
            for _ in stream:
                streamed = stream.current_completion_snapshot.choices[0]
        assert (streamed.message.content or None, streamed.finish_reason) == (
            whole.message.content or None,
            whole.finish_reason,
        )
        assert calls(streamed.message) == calls(whole.message)
        return whole


def calls(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
