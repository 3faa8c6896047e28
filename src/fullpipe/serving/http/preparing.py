"""Turn the body of an HTTP request into requests for the decoder. Any thread may call it."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from fullpipe.errors import FullpipeError
from fullpipe.generation.requests import Request
from fullpipe.serving.http.chat_format import ChatFormat
from fullpipe.serving.http.defaults import default_max_tokens
from fullpipe.serving.http.errors import ApiError, refusing
from fullpipe.serving.http.link import Ready
from fullpipe.serving.http.parsing import Json
from fullpipe.serving.http.protocol import Body, Content, DetokenizeBody, TokenizeBody
from fullpipe.serving.http.replies import Choice
from fullpipe.serving.options import ServeOptions
from fullpipe.serving.words import Answer, encode, end_of_turn

_MOST_TOKENIZED = 1 << 17


class Preparer:
    def __init__(self, ready: Ready, tokenizer: PreTrainedTokenizerBase, options: ServeOptions) -> None:
        self._ready, self._tokenizer, self._options = ready, tokenizer, options
        self._format = ChatFormat(tokenizer, ready.model_type)
        encode(tokenizer, "")  # a first call may reset the tokenizer's saved padding, which two threads must not

    def check_model(self, model: str | None) -> None:
        if model not in (None, name := self._options.name):
            raise ApiError(
                404, f"the model {model!r:.100} is not served here; use {name!r}.", "model", "model_not_found"
            )

    def parse(self, kind: type[Body], raw: bytes) -> tuple[Body, list[Content]]:
        body = kind.parse(raw)
        self.check_model(body.model)
        with refusing(body.param):
            return body, body.contents()

    def choices(self, body: Body, contents: list[Content], ids: range) -> tuple[list[Choice], str | None]:
        """And the grammar that they follow."""
        tokenizer, ready, top, choices = self._tokenizer, self._ready, body.listed(), list[Choice]()
        grammar = self._format.grammar(body)
        if grammar and body.ignore_eos:
            raise ApiError(400, "an answer in JSON must end; leave ignore_eos out.", "ignore_eos", "invalid_value")
        for content in contents:
            with refusing(body.param):
                tokens = (
                    content
                    if isinstance(content, tuple)
                    else encode(tokenizer, content, body.variables(), ready.longest)
                )
                limit = self._limit(body, len(tokens))
                echo = (content if isinstance(content, str) else self._decode(tokens)) if body.echoes else None
            ends = frozenset() if body.ignore_eos else ready.stop_tokens | end_of_turn(tokenizer, content)
            scored = body.echoes and (top is not None or not limit)
            for index in range(len(choices), len(choices) + body.n):
                request = Request(ids[index], tokens, limit, body.sampling(index), ends, ids[0], top, scored)
                parser = self._format.parser(body, tokens)
                answer = Answer(tokenizer, body.stops(), markup=getattr(parser, "reads_markup", False))
                choices.append(Choice(index, body, request, answer, parser, echo))
        return choices, grammar

    def tokenize(self, raw: bytes) -> Json:
        body, longest = TokenizeBody.parse(raw), self._ready.longest
        self.check_model(body.model)
        tools = {"tools": [tool.model_dump(exclude_none=True) for tool in body.tools]} if body.tools else {}
        content, most = body.content(), max(longest, _MOST_TOKENIZED)
        tokens = encode(self._tokenizer, content, body.chat_template_kwargs | tools, most, body.add_generation_prompt)
        if body.add_special_tokens is False and isinstance(content, str):
            tokens = tuple(self._tokenizer.encode(content, add_special_tokens=False, verbose=False))
        return {"count": len(tokens), "max_model_len": longest, "tokens": tokens}

    def detokenize(self, raw: bytes) -> Json:
        body = DetokenizeBody.parse(raw)
        self.check_model(body.model)
        return {"prompt": self._decode(body.tokens)}

    def _decode(self, tokens: Sequence[int]) -> str:
        known = max(len(self._tokenizer), self._ready.vocabulary)
        if wrong := [token for token in tokens if not 0 <= token < known]:
            raise FullpipeError(f"there is no token {wrong[0]}; this model's are 0 to {known - 1}.")
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def _limit(self, body: Body, length: int) -> int:
        longest = self._ready.longest
        usual = default_max_tokens({}, self._options.max_new_tokens, body.chat)
        if (limit := body.limit()) is None:
            limit = max(1, min(usual, longest - length))
        if not (limit or body.echoes):
            raise ApiError(400, "max_tokens is 0, which needs echo; ask for 1 or more.", "max_tokens", "invalid_value")
        if length + limit > longest:
            raise ApiError(
                400,
                f"the prompt's {length} tokens and {limit} for the answer are over this server's maximum context "
                f"length of {longest}; shorten the prompt or lower max_tokens.",
                body.param,
                "context_length_exceeded",
            )
        return limit
