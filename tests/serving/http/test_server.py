"""`fullpipe serve`, run as a user runs it, under the official client."""

import asyncio
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import psutil
import pytest
import torch
from typer.testing import CliRunner

from fullpipe.cli import app
from fullpipe.serving import launch
from fullpipe.serving.http.address import resolve_address
from fullpipe.serving.options import ServeOptions
from tests.serving.models import POSITIONS, Tiny, user

# The client warns that completions are deprecated.
pytestmark = [pytest.mark.sweep, pytest.mark.timeout(180), pytest.mark.filterwarnings("ignore:deprecated")]

KEY, QUEUE, BODY_BYTES, TIMEOUT = "sesame", 80, 1_500_000, 4
LONG = {"model": "tiny", "prompt": "on", "max_tokens": POSITIONS - 2, "temperature": 0}


class Server:
    def __init__(self, process):
        self.process, line = process, process.stdout.readline()
        assert line.startswith("serving tiny at http://127.0.0.1:"), process.stderr.read()
        self.url = line.split()[-1]
        self.client = openai.OpenAI(base_url=self.url, api_key=KEY, max_retries=0, timeout=60)
        self.family = psutil.Process(process.pid).children(recursive=True)

    def connect(self, method, path, body=None, **headers):
        connection = HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, body, {"Authorization": f"Bearer {KEY}", **headers})
        return connection

    def raw(self, *request, **headers):
        with self.connect(*request, **headers).getresponse() as response:
            return response.status, json.load(response)

    def await_health(self, **wanted):
        deadline = time.monotonic() + 20
        while not wanted.items() <= (health := self.raw("GET", "/health")[1]).items():
            assert time.monotonic() < deadline, health
            time.sleep(0.02)

    def rank(self, number):
        ranks = (process for process in self.family if "http.api_server" not in process.cmdline()[-1])
        return next(process for process in ranks if process.environ().get("RANK") == str(number))

    def end(self):
        _, errors = self.process.communicate(timeout=40)
        deadline = time.monotonic() + 10
        while alive := [process for process in self.family if _command(process)]:
            assert time.monotonic() < deadline, alive
            time.sleep(0.05)
        return self.process.returncode, errors


def _command(process):
    """Empty for a process that has ended, whether or not it has been reaped."""
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


@contextmanager
def started(tiny, flags="--pp 2", launcher=()):
    flags += f" --name tiny --port 0 --max-requests {QUEUE} --max-body-bytes {BODY_BYTES} --max-new-tokens 9"
    command = [sys.executable, *launcher, "-m", "fullpipe", "serve", "--model", str(tiny.folder), *flags.split()]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "FULLPIPE_API_KEY": KEY}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            yield Server(run)
        finally:
            run.kill()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    tiny = Tiny(tmp_path_factory.mktemp("model"))
    tiny.tokenizer.add_special_tokens({"eos_token": "<end>"})  # for grammars. The model has no logit for it.
    tiny.tokenizer.save_pretrained(tiny.folder)
    return tiny


@pytest.fixture(scope="module")
def server(tiny):
    with started(tiny, f"--pp 2 --timeout {TIMEOUT}") as server:
        yield server


def test_completions_are_those_of_transformers(server, tiny):
    assert [model.id for model in server.client.models.list()] == ["tiny"] == [server.client.models.retrieve("tiny").id]
    prompts = ["a", "some_longer_prompt"]
    for given in (prompts, [tiny.tokenizer.encode(prompt) for prompt in prompts]):
        reply = server.client.completions.create(model="tiny", prompt=given, temperature=0)
        assert [(c.text, c.finish_reason) for c in reply.choices] == [(tiny.text(p, 16), "length") for p in prompts]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (19, 32, 51)


def test_a_chat_whole_and_streamed(server, tiny):
    chat, ask = server.client.chat.completions, {"model": "tiny", "messages": user("hi"), "temperature": 0}
    harmless = {"n": 1, "logprobs": False, "presence_penalty": 0, "tools": [], "user": "me", "stop": None}
    message = chat.create(**ask, **harmless).choices[0].message
    assert (message.role, message.content) == ("assistant", tiny.text(user("hi"), 9))
    ask["messages"] = [*user("hi"), message, *user([{"type": "text", "text": "more"}])]
    *chunks, last = chat.create(**ask, max_completion_tokens=5, stream=True, stream_options={"include_usage": True})
    history = [*user("hi"), {"role": "assistant", "content": message.content}, *user("more")]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == tiny.text(history, 5)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 5 + ["length"]
    assert (chunks[0].choices[0].delta.role, last.choices, last.usage.completion_tokens) == ("assistant", [], 5)


def test_a_stop_string_is_never_shown_and_ends_the_work(server, tiny):
    text = tiny.text("on", 12)
    chunks = list(server.client.completions.create(**LONG, stop=text[8:11], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(text[8:11])]
    assert chunks[-1].choices[0].finish_reason == "stop"
    server.await_health(requests=0, cached_tokens=0)


def test_a_seed_repeats_a_sample(server):
    def sample(**seed):
        return server.client.completions.create(model="tiny", prompt="a", temperature=2, **seed).choices[0].text

    assert sample(seed=-1) == sample(seed=-1) != sample(seed=2)
    assert sample() != sample()


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"n": 0}, 400, "n"),
        ({"best_of": 2}, 400, "best_of"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"frequency_penalty": 2.5}, 400, "frequency_penalty"),
        ({"logit_bias": {"5000": 1}}, 400, None),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}}, 400, "response_format"),
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"best_guess": True}, 400, "best_guess"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"max_tokens": "3"}, 400, "max_tokens"),
        ({"max_tokens": POSITIONS}, 400, "prompt"),
        ({"stop": [""]}, 400, "stop"),
        ({"prompt": ""}, 400, "prompt"),
        ({"prompt": None}, 400, "prompt"),
        ({"prompt": "\ud83d"}, 400, "prompt"),
        ({"prompt": [[1], [10**30]], "stream": True}, 400, "prompt"),
        ({"prompt": "a" * BODY_BYTES}, 413, None),
        ({"model": "other"}, 404, "model"),
    ],
)
def test_a_bad_request_gets_the_error_form(server, change, status, param):
    got, body = server.raw("POST", "/v1/completions", {"model": "tiny", "prompt": "a"} | change)
    assert (got, body["error"]["param"], body["error"]["type"]) == (status, param, "invalid_request_error")
    server.await_health(requests=0, cached_tokens=0)


def test_other_refusals(server):
    for body in (b"", b"{", b"[1]", b"\xff\xfe\xfd", b"[" * 100_000):
        assert server.raw("POST", "/v1/chat/completions", body)[1]["error"]["code"] == "invalid_json"
    for messages in ([], [{"role": "king", "content": "a"}], user([{"type": "image_url"}]), [{"role": "user"}]):
        with pytest.raises(openai.BadRequestError, match="messages"):
            server.client.chat.completions.create(model="tiny", messages=messages)
    assert server.raw("GET", "/v1/embeddings")[1]["error"]["message"].startswith("GET /v1/embeddings is not served")
    assert server.raw("POST", "/v1/completions", {"prompt": "a"}, Origin="null")[0] == 400
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="sesam").models.list()
    assert server.raw("POST", "/v1/completions", {"prompt": "a"}, Authorization="Bearer \xe9")[0] == 401
    for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
        assert server.raw("POST", path, {}, Authorization="")[0] == 401
    assert server.raw("GET", "/v1/models/tiny", Authorization="")[0] == 401
    assert server.raw("GET", "/health", Authorization="")[0] == 200


def test_a_huge_prompt_is_refused_before_it_is_all_tokenised(server):
    api_server = next(process for process in server.family if "http.api_server" in _command(process))
    before = sum(api_server.cpu_times()[:2])
    for path, body in (("", {"prompt": (text := "a " * (BODY_BYTES // 3))}), ("chat/", {"messages": user(text)})):
        assert server.raw("POST", f"/v1/{path}completions", body)[1]["error"]["code"] == "context_length_exceeded"
    assert sum(api_server.cpu_times()[:2]) - before < 0.6


def test_log_probabilities_are_those_of_transformers(server, tiny):
    ids = tiny.tokenizer.encode(prompt := "some_prompt_" * 30)  # longer than a turn reads
    new, ask = (
        tiny.tokens(prompt, 3),
        {"model": "tiny", "prompt": prompt, "temperature": 0, "logprobs": 2, "echo": True},
    )
    expected = tiny.model(torch.tensor([ids + new])).logits[0, :-1].log_softmax(-1)
    wanted = expected.gather(1, torch.tensor(ids[1:] + new)[:, None])[:, 0].tolist()
    for count in (3, 0):
        (choice,) = server.client.completions.create(**ask, max_tokens=count).choices
        found, length = choice.logprobs, len(ids) + count
        assert choice.text == "".join(found.tokens) == prompt + tiny.tokenizer.decode(new[:count])
        assert found.token_logprobs[0] is None and found.text_offset == list(range(length))
        assert found.token_logprobs[1:] == pytest.approx(wanted[: length - 1], abs=1e-3)
        best = expected.amax(1).tolist()[: length - 1]
        assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(best, abs=1e-3)


def test_n_answers_with_their_tokens_whole_and_streamed(server, tiny):
    ask = {"model": "tiny", "messages": user("hi" * 30), "n": 3, "seed": 1, "logprobs": True, "top_logprobs": 2}
    ask["extra_body"] = {"return_token_ids": True, "min_p": 0.01, "ignore_eos": True, "chat_template_kwargs": {"a": 1}}
    reply, chunks = (server.client.chat.completions.create(**ask, stream=stream) for stream in (False, True))
    streamed = [choice for chunk in chunks for choice in chunk.choices if choice.logprobs]
    assert len({choice.message.content for choice in reply.choices}) == 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(reply.prompt_token_ids), 27)
    for whole in reply.choices:
        own = [choice for choice in streamed if choice.index == whole.index]
        assert [token for choice in own for token in choice.token_ids] == whole.token_ids
        assert bytes(byte for one in whole.logprobs.content for byte in one.bytes).decode() == whole.message.content
        assert {len(one.top_logprobs) for choice in own for one in choice.logprobs.content} == {2}


def test_a_bias_and_the_penalties(server, tiny):
    def text(**options):
        return server.client.completions.create(model="tiny", prompt="a", temperature=0, **options).choices[0].text

    first, second = (str(tiny.tokenizer.encode(letter)[0]) for letter in "xy")
    assert text(logit_bias={first: 100}) == "x" * 16
    assert set(text(logit_bias={first: 100, second: 100}, frequency_penalty=2, presence_penalty=2)) == {"x", "y"}
    assert len(set(text(extra_body={"repetition_penalty": 100}))) == 16


def test_tokenize_detokenize_and_metrics(server, tiny):
    tokens = server.raw("POST", "/tokenize", {"messages": user("hi")})[1]["tokens"]
    assert server.raw("POST", "/detokenize", {"tokens": tokens}) == (200, {"prompt": "[user]hi>"})
    assert server.raw("POST", "/tokenize", {"prompt": "hi"})[1]["tokens"] == tiny.tokenizer.encode("hi")
    assert [server.raw("POST", "/detokenize", {"tokens": [10**6]})[0], server.raw("POST", "/tokenize", {})[0]] == [
        400
    ] * 2
    assert server.raw("POST", "/tokenize", {"prompt": "hi"}, Authorization="")[0] == 401

    def made():
        with server.connect("GET", "/metrics").getresponse() as response:
            return int(re.search(r"^fullpipe:generation_tokens_total (\d+)$", response.read().decode(), re.M)[1])

    before = made()
    server.client.completions.create(model="tiny", prompt="a")
    assert made() == before + 16


def test_answers_follow_a_grammar_beside_free_ones(server):
    """This model cannot draw its stop token, so its answers are cut off within the word, or else fail after it."""
    words = ["northwards", "southwards", "nowhere_much"]
    form = {"type": "json_schema", "json_schema": {"name": "word", "schema": {"enum": words}}}
    ask = {"model": "tiny", "messages": user("way"), "response_format": form, "n": 8, "seed": 0, "temperature": 2}
    with closing(server.connect("POST", "/v1/completions", LONG)):
        choices = server.client.chat.completions.create(**ask, max_tokens=9).choices
        assert {choice.message.content for choice in choices} <= {json.dumps(word)[:9] for word in words}
    with pytest.raises(openai.BadRequestError, match="none of the model's tokens can continue"):
        server.client.chat.completions.create(**ask, max_tokens=30)
    server.await_health(requests=0, cached_tokens=0)


def test_no_client_holds_up_a_short_request(server, tiny):
    def short():
        reply = server.client.with_options(timeout=20).completions.create(**LONG | {"max_tokens": 4})
        assert reply.choices[0].text == tiny.text("on", 4)

    with closing(server.connect("POST", "/v1/completions", LONG | {"prompt": ["on"] * (QUEUE - 1)})):
        server.await_health(requests=QUEUE - 1)
        short()
    server.await_health(requests=0, cached_tokens=0)
    many = {"prompt": ["a" * 300] * QUEUE, "max_tokens": 30, "stream": True, "logprobs": 20, "echo": True}
    with closing(unread := server.connect("POST", "/v1/completions", many)):
        assert unread.getresponse().status == 200
        server.await_health(requests=0, cached_tokens=0)
        short()


def test_a_full_queue_answers_429_to_its_own_client_alone_and_leaving_frees_it(server, tiny):
    with ExitStack() as clients:
        for index in range(QUEUE):  # the cache holds eight of these, so most wait
            clients.callback(server.connect("POST", "/v1/completions", LONG | {"stream": index % 2 == 0}).close)
        server.await_health(requests=QUEUE)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(**LONG)
        other = server.client.with_options(timeout=20).completions.create(**LONG | {"max_tokens": 4}, n=2, user="other")
        assert [choice.text for choice in other.choices] == [tiny.text("on", 4)] * 2
    server.await_health(requests=0, cached_tokens=0)


@pytest.mark.parametrize(
    "rounds", [2, pytest.param(30, marks=[pytest.mark.sweep, pytest.mark.long, pytest.mark.timeout(900)])]
)
def test_64_clients_get_their_own_answers_in_flat_memory(server, tiny, rounds):
    prompts = [f"{index}:" + "x" * (index % 23) for index in range(64)]
    expected, draw = {prompt: tiny.text(prompt, 12) for prompt in prompts}, random.Random(0)
    assert len(set(expected.values())) > 48

    async def ask(client, prompt):
        request, manner = {"model": "tiny", "prompt": prompt, "temperature": 0}, draw.choice(["whole", "all", "leave"])
        request |= draw.choice([{}, {"logprobs": 3}, {"logit_bias": {"4": 0}}, {"extra_body": {"ignore_eos": True}}])
        if manner == "whole":
            request |= draw.choice([{}, {"n": 2}] if len(prompt) % 8 == 0 else [{}])
            return (await client.completions.create(**request, max_tokens=12)).choices[0].text
        text = ""
        async with await client.completions.create(
            **request, max_tokens=12 if manner == "all" else 400, stream=True
        ) as stream:
            async for chunk in stream:
                if len(text := text + chunk.choices[0].text) == 12 and manner == "leave":
                    break
        return text

    async def crowd():
        async with openai.AsyncOpenAI(base_url=server.url, api_key=KEY, max_retries=0, timeout=60) as client:
            return await asyncio.gather(*(ask(client, prompt) for prompt in prompts))

    memory = []
    for _ in range(rounds):
        assert dict(zip(prompts, asyncio.run(crowd()), strict=True)) == expected
        server.await_health(requests=0, cached_tokens=0)
        memory.append([process.memory_info().rss for process in server.family])
    growth = [last - warm for warm, last in zip(memory[rounds // 5], memory[-1], strict=True)]
    print(f"growth of each process in bytes: {growth}")
    assert max(growth) < 8 << 20


def test_an_idle_server_outlasts_the_timeout_without_spinning(server, tiny):
    def busy_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in server.family)

    before = busy_seconds()
    time.sleep(TIMEOUT + 2)
    assert busy_seconds() - before < 0.5
    assert server.client.completions.create(**LONG | {"max_tokens": 4}).choices[0].text == tiny.text("on", 4)


def assert_death_fails_requests(server, rank):
    stream = server.client.completions.create(**LONG, stream=True)
    whole = server.connect("POST", "/v1/completions", LONG)
    next(stream)
    server.await_health(requests=2)
    server.rank(rank).kill()
    with pytest.raises(openai.APIError, match="a rank of the pipeline has failed"):
        list(stream)
    with whole.getresponse() as response:
        assert (response.status, json.load(response)["error"]["type"]) == (500, "server_error")
    code, errors = server.end()
    assert code != 0 and f"rank {rank} " in errors


def test_a_dead_rank_fails_open_requests_and_ends_the_server(server):
    """The last test on the shared server."""
    assert_death_fails_requests(server, 1)


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()


@pytest.mark.sweep
@pytest.mark.parametrize(("rank", "joined"), [(0, False), (0, True), (1, True)])
def test_any_rank_may_die_under_either_launcher(tiny, rank, joined):
    with started(tiny, "" if joined else "--pp 2", torchrun() if joined else ()) as server:
        assert_death_fails_requests(server, rank)


@pytest.mark.sweep
@pytest.mark.parametrize(("number", "flags"), [(signal.SIGTERM, "--pp 2"), (signal.SIGINT, "--tp 2")])
def test_a_signal_lets_requests_finish_and_ends_cleanly(tiny, number, flags):
    with started(tiny, flags) as server:
        stream = server.client.completions.create(**LONG | {"max_tokens": 30}, stream=True)
        server.process.send_signal(number)
        assert "".join(chunk.choices[0].text for chunk in stream) == tiny.text("on", 30)
        code, errors = server.end()
        first, errors = re.sub(r".* so far\n", "", errors).split("\n", 1)  # a slow start reports its progress
        assert first.startswith("starting a server for ")
        assert code == 0 and re.fullmatch(r"reserved a KV cache of 32,768 tokens \([\d.]+ MB\)\n", errors)


def test_refusals_come_before_any_rank(monkeypatch):
    def refusal(*flags):
        result = CliRunner().invoke(app, ["serve", "--model", "m", *flags])
        assert result.exit_code == 2
        return result.output

    monkeypatch.delattr(launch, "launch")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port 0" in refusal("--port", str(taken.getsockname()[1]))
    assert "API key is empty" in refusal("--api-key", "")
    assert "--max-requests 0" in refusal("--max-requests", "0")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install '.[serve]'" in refusal()


@pytest.mark.every_case
@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::"])
@pytest.mark.parametrize("environment", [{}, {"RANK": "0", "WORLD_SIZE": "1"}])
def test_an_open_address_without_a_key_is_refused_before_anything_listens(monkeypatch, host, environment):
    monkeypatch.delattr(launch, "launch")
    monkeypatch.delattr(socket, "socket")
    result = CliRunner().invoke(
        app, ["serve", "--model", "m", "--host", host], env=environment | {"FULLPIPE_API_KEY": None}
    )
    assert result.exit_code == 2 and "--allow-unauthenticated" in result.output


def test_a_key_or_the_flag_or_loopback_lets_an_address_through():
    for given in ({"api_key": KEY}, {"allow_unauthenticated": True}):
        assert resolve_address(ServeOptions("m", "0.0.0.0", **given))[1] == ("0.0.0.0", 8000)
    assert resolve_address(ServeOptions("m", "127.0.0.2"))[1] == ("127.0.0.2", 8000)
