"""The responses of OpenAI's protocol, whole and streamed."""

import secrets
import time
import uuid
from collections.abc import Sequence
from itertools import accumulate

from fullpipe.generation.requests import NO_TOKEN, Request, TokenLogprobs, TokenOutput
from fullpipe.serving.chat.calls import Json
from fullpipe.serving.output_processor import OutputProcessor, merge_deltas
from fullpipe.serving.protocol.echo import PromptEcho
from fullpipe.serving.protocol.logprobs import LogprobsFormatter, ScoredToken
from fullpipe.serving.protocol.requests import ChatBody, GenerationBody

_MAX_PADDING = 32  # bytes that hide the length of a chunk


class Choice:
    """One entry of a response's `choices`, which collects its request's output until that is reported."""

    def __init__(
        self, index: int, body: GenerationBody, request: Request, output: OutputProcessor, echo: PromptEcho | None
    ) -> None:
        self.index, self.request = index, request
        self.output = output
        self._body, self._echo = body, echo
        self._deltas: list[Json] = []
        self._logprobs: list[TokenLogprobs | None] = []
        self._prompt_logprobs: Sequence[TokenLogprobs] = ()
        self._echoed: list[str] = []  # the texts of the prompt's tokens, until they are reported
        self._echo_length = 0
        self._num_reported = self._offset = 0  # the answer's tokens that have been reported, and their text's length
        self.has_reported = self._has_tool_calls = False

    @property
    def has_new_output(self) -> bool:
        return bool(self._deltas or self.output.finish_reason)

    def add(self, token: TokenOutput) -> None:
        self._prompt_logprobs = self._prompt_logprobs or token.prompt_logprobs
        if token.token != NO_TOKEN:
            self._logprobs.append(token.logprobs)
        deltas = self.output.add(token)
        if self._echo and (tail := self.output.stream.prompt_tail) is not None:
            texts, is_decoded = self._echo
            self._echoed = [*texts[: len(texts) - len(tail)], *tail] if is_decoded else texts
            self._echo = None
            self._deltas.append({"content": "".join(self._echoed)})
            self._echo_length = sum(map(len, self._echoed))
        if isinstance(self._body, ChatBody) and not self._body.include_reasoning:
            deltas = [delta for delta in deltas if "reasoning_content" not in delta]
        self._deltas += deltas

    def pop_json(self) -> Json:
        """Returns the choice's JSON with all that is new since the last call. Without streaming it is called once."""
        body, finish = self._body, self.output.finish_reason
        tokens, message = self._pop_new_tokens(), merge_deltas(self._deltas)
        self._has_tool_calls |= "tool_calls" in message
        if self._has_tool_calls and finish == "stop":
            finish = "tool_calls"
        choice: Json = {"index": self.index, "logprobs": None, "finish_reason": finish, **self._content_fields(message)}
        if self.request.num_logprobs is not None:
            formatter = LogprobsFormatter(self.output.tokenizer, body.return_tokens_as_token_ids)
            form = formatter.for_chat if body.is_chat else formatter.for_completion
            # An echoed prompt comes first. Its first token has no logprobs.
            offsets = accumulate(map(len, self._echoed), initial=0)
            echoed = map(ScoredToken, self.request.prompt, (None, *self._prompt_logprobs), self._echoed, offsets)
            choice["logprobs"] = form([*echoed, *tokens])
        if body.return_token_ids:
            choice["token_ids"] = [scored.token for scored in tokens]
            choice |= {} if body.is_chat or self.has_reported else {"prompt_token_ids": list(self.request.prompt)}
        self._deltas, self._echoed = [], []
        self.has_reported = True
        return choice

    def _content_fields(self, message: Json) -> Json:
        """Returns the message as the choice's `text`, `delta` or `message` field, whichever the request expects."""
        if not self._body.is_chat:
            return {"text": message.get("content", "")}
        if "reasoning_content" in message:  # vLLM's newer name
            message["reasoning"] = message["reasoning_content"]
        if self._body.stream:  # A client that joins the deltas' content must not meet None while the model reasons.
            return {"delta": {"content": ""} | message}
        for call in message.get("tool_calls", ()):
            del call["index"]
        absent = dict.fromkeys(("refusal", "reasoning_content", "reasoning"))
        return {"message": {"role": "assistant", "content": None if self._has_tool_calls else "", **absent} | message}

    def _pop_new_tokens(self) -> list[ScoredToken]:
        """Returns the unreported tokens whose offsets are known. One that a stop string cut off lies at the end."""
        output, tokens = self.output, list[ScoredToken]()
        for index in range(self._num_reported, len(output.stream.texts)):
            if self._offset > output.text_length and not output.finish_reason:
                break
            text = output.stream.texts[index]
            offset = self._echo_length + min(self._offset, output.text_length)
            tokens.append(ScoredToken(output.tokens[index], self._logprobs[index], text, offset))
            self._offset += len(text)
        self._num_reported += len(tokens)
        return tokens


class ResponseBuilder:
    """The builder of one response's JSON, whole or as a stream of chunks."""

    def __init__(self, model: str, body: GenerationBody, choices: Sequence[Choice]) -> None:
        self._body, self._choices = body, choices
        prefix = "chatcmpl" if body.is_chat else "cmpl"
        self._head: Json = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        if body.service_tier:  # the tier that served it, and there is only one
            self._head["service_tier"] = "default"
        lists_prompt = body.is_chat and body.return_token_ids
        self._ids = {"prompt_token_ids": list(choices[0].request.prompt)} if lists_prompt else {}

    def envelope(self) -> Json:
        """Returns all fields of a response that is not streamed, but for `choices`."""
        kind = "chat.completion" if self._body.is_chat else "text_completion"
        return {**self._head, "object": kind, "usage": self._usage(), **self._ids}

    def opening_chunks(self) -> list[Json]:
        """Returns the chunks that start a chat stream, which give each choice its role."""
        choices = self._choices if self._body.is_chat else ()
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": choice.index, **start}]) | self._ids for choice in choices]

    def delta_chunk(self, choice: Choice) -> Json:
        return self._chunk([choice.pop_json()])

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._body.is_chat else "text_completion"
        chunk, options = {**self._head, "object": kind, "choices": choices}, self._body.stream_options
        if options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        if options.include_obfuscation:
            chunk["obfuscation"] = secrets.token_urlsafe(secrets.randbelow(_MAX_PADDING))
        return chunk

    def _usage(self) -> Json:
        prompt = sum(len(choice.request.prompt) for choice in self._choices[:: self._body.n])
        output = sum(len(choice.output.tokens) for choice in self._choices)
        return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
