"""The server's requests and replies, with neither HTTP nor ranks."""

import copy
import json

import pytest

from fullpipe.generation.requests import NO_TOKEN, TokenLogprobs, TokenOutput
from fullpipe.serving.messages import EngineInfo
from fullpipe.serving.options import ServeOptions
from fullpipe.serving.protocol.errors import ApiError
from fullpipe.serving.protocol.preprocessor import Preprocessor
from fullpipe.serving.protocol.requests import ChatBody, CompletionBody
from fullpipe.serving.protocol.responses import ResponseBuilder
from tests.serving.models import user
from tests.serving.scripted import hermes_tokenizer

LONGEST = 1000


class Prepared:
    """A request with `prompt` is a completion, and any other a chat."""

    def __init__(self, template=None, tokenizer=None, defaults=None, **options):
        self.tokenizer = hermes_tokenizer() if tokenizer is None else copy.deepcopy(tokenizer)
        self.tokenizer.chat_template = template or self.tokenizer.chat_template
        ends = frozenset([self.tokenizer.eos_token_id])
        ready = EngineInfo(LONGEST, LONGEST, ends, len(self.tokenizer), "llama", generation_defaults=defaults or {})
        self._preparer = Preprocessor(ready, self.tokenizer, ServeOptions("x", **options))

    def _choice(self, fields):
        kind, fields = (CompletionBody, fields) if "prompt" in fields else (ChatBody, {"messages": user("hi")} | fields)
        body, contents = self._preparer.parse(kind, json.dumps(fields).encode())
        return body, self._preparer.make_choices(body, contents, range(len(contents) * body.n))[0][0]

    def request(self, **fields):
        return self._choice(fields)[1].request

    def prompt(self, **fields):
        return self.tokenizer.decode(self.request(**fields).prompt)

    def refusal(self, **fields):
        with pytest.raises(ApiError) as caught:
            self.request(**fields)
        assert caught.value.status == 400
        return caught.value.body["error"]

    def replies(self, answer, **fields):
        """The whole reply in a list, or its chunks, if the model says these tokens and then reaches its limit."""
        body, choice = self._choice(fields)
        request, reply = choice.request, ResponseBuilder("x", body, [choice])
        chunks, answer = reply.opening_chunks(), answer or [NO_TOKEN]
        for index, token in enumerate(answer):
            finish = "stop" if token in request.stop_tokens else "length" if index == len(answer) - 1 else None
            of_prompt = tuple(map(_score, request.prompt[1:])) if request.prompt_logprobs and not index else ()
            choice.add(TokenOutput(request.id, token, finish, _score(token), of_prompt))
            if body.stream and choice.has_new_output:
                chunks.append(reply.delta_chunk(choice))
            if choice.output.finish_reason:
                break
        if body.stream:
            return [*chunks, reply.usage_chunk()]
        return [reply.envelope() | {"choices": [choice.pop_json()]}]

    def choice(self, answer, **fields):
        """The whole choice, whose text and log-probabilities must be the sum of the streamed ones."""
        whole = self.replies(answer, **fields)[0]["choices"][0]
        pieces = [one for chunk in self.replies(answer, stream=True, **fields) for one in chunk["choices"]]
        if "text" in whole:
            assert "".join(one["text"] for one in pieces) == whole["text"]
        else:
            assert "".join(one["delta"]["content"] for one in pieces) == whole["message"]["content"]
        for name, values in (whole["logprobs"] or {}).items():
            assert [value for one in pieces for value in (one["logprobs"] or {}).get(name) or ()] == (values or [])
        assert pieces[-1]["finish_reason"] == whole["finish_reason"]
        return whole


def _score(token):
    return TokenLogprobs(-1.0, ((token, -1.0),))
