"""Grammars in their worker processes: errors, time limits, and stop tokens."""

import asyncio
import json
from contextlib import ExitStack

import openai
import psutil
import pytest

from fullpipe.serving.masks import client as grammars
from fullpipe.serving.masks.matcher import GrammarError, GrammarMatcher, GrammarVocabulary
from tests.serving.models import user
from tests.serving.scripted import hermes_tokenizer

pytestmark = pytest.mark.timeout(60)


def optional_keys(count):
    return {"type": "object", "properties": {f"key{number}": {"type": "string"} for number in range(count)}}


SLOW = "start: %json " + json.dumps(optional_keys(15_000))  # the time to compile it grows with the square of that


def ask(server, schema, **options):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return server.client.chat.completions.create(model="tiny", messages=user("hi"), response_format=form, **options)


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"$ref": "#"}, "no text matches it"),
        ({"type": 3}, "type"),
        ({"type": "string", "format": "weird"}, r"Unknown format: weird\); simplify"),
        # Its first token is fine, and the choice that follows is over llguidance's limit.
        ({"type": "array", "minItems": 1, "items": optional_keys(800)}, "max is 2000"),
    ],
)
def test_a_grammar_that_fails_at_any_point_is_an_error(scripted, schema, reason, stream):
    with pytest.raises(openai.APIError, match=f"the schema cannot be followed .*{reason}"):
        list(ask(scripted, schema, stream=stream))


def test_128_answers_follow_one_huge_enum(scripted):
    words = [f"word {number}" for number in range(20_000)]
    choices = ask(scripted, {"enum": words}, n=128).choices
    assert len(choices) == 128 and {json.loads(choice.message.content) for choice in choices} <= set(words)


def test_a_slow_grammar_holds_up_no_other_and_its_worker_is_killed(monkeypatch):
    call_worker, released = grammars._call_worker, asyncio.Event()

    async def held_back(worker, message):
        """The slow grammar's worker really runs, but its end is not seen before the quick grammar's."""
        try:
            return await call_worker(worker, message)
        finally:
            if message[0] == SLOW:
                await released.wait()

    monkeypatch.setattr(grammars, "_call_worker", held_back)
    monkeypatch.setattr(grammars, "CPU_SECONDS_LIMIT", 0.5)
    tokenizer = hermes_tokenizer()
    ends, known = frozenset([tokenizer.eos_token_id]), set(psutil.Process().children(recursive=True))

    async def main():
        pool = grammars.GrammarClient(tokenizer, len(tokenizer))
        with ExitStack() as cleanup:
            slow = [asyncio.create_task(pool.compile(("a", ""), SLOW, ends, cleanup)) for _ in range(3)]
            await pool.compile(("a", "other"), 'start: "yes"', ends, cleanup)
            assert not any(task.done() for task in slow)
            released.set()
            with pytest.raises(GrammarError, match=r"takes more than 0\.5 seconds"):
                await slow[0]
            for task in slow[1:]:
                task.cancel()
            await asyncio.wait(slow)
        while len(set(psutil.Process().children(recursive=True)) - known) > 1:  # the fork server
            await asyncio.sleep(0.01)
        pool.close()

    asyncio.run(main())


def test_any_stop_tokens_are_allowed_just_where_the_answer_is_whole():
    tokenizer = hermes_tokenizer()
    vocabulary = GrammarVocabulary(tokenizer.backend_tokenizer.to_str(), len(tokenizer) + 8)
    a, b, c, end = *tokenizer.encode("abc"), tokenizer.eos_token_id

    def allowed(grammar, stop_tokens, *tokens):
        matcher = GrammarMatcher.compile(vocabulary, grammar, frozenset(stop_tokens))
        for token in tokens:
            matcher.accept(token)
        bits = int.from_bytes(matcher.mask(), "little")
        return {token for token in range(len(tokenizer) + 8) if bits >> token & 1}

    assert allowed("start: /[ab]c?/", [end]) == {a, b}
    assert allowed("start: /[ab]c?/", [end], a) == {c, end}
    assert allowed("start: /[ab]c/", [b, end]) == {a}
    assert allowed("start: /[ab]c/", [b, end], a, c) == {b, end}
    assert allowed(f'start: "a" <[{end}]>', [end], a) == {end}
