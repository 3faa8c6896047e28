"""Turning the body of an HTTP request into requests for the engine."""

from collections.abc import Collection
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from fullpipe.errors import FullpipeError
from fullpipe.generation.detokenizer import decode
from fullpipe.generation.requests import Request
from fullpipe.serving.chat.calls import Json
from fullpipe.serving.chat.format import ChatFormat
from fullpipe.serving.messages import EngineInfo
from fullpipe.serving.options import ServeOptions
from fullpipe.serving.output_processor import OutputProcessor
from fullpipe.serving.protocol.echo import prompt_echo
from fullpipe.serving.protocol.errors import ApiError, as_bad_request
from fullpipe.serving.protocol.requests import ChatBody, DetokenizeBody, GenerationBody, PromptContent, TokenizeBody
from fullpipe.serving.protocol.responses import Choice
from fullpipe.serving.tokenizing import encode, end_of_turn_tokens, template_spaces_answers

_MAX_TOKENIZED = 1 << 17  # tokens of a prompt that is to be truncated or only tokenized
_DEFAULT_CHAT_TOKENS = 512
_DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI's


class Preprocessor:
    """The validator and tokenizer of request bodies. Any thread may call it."""

    def __init__(self, info: EngineInfo, tokenizer: PreTrainedTokenizerBase, options: ServeOptions) -> None:
        self._info, self._options = info, options
        self.tokenizer = tokenizer
        self._format = ChatFormat(tokenizer, info.model_type)
        encode(tokenizer, "")  # a first call may reset the tokenizer's saved padding, which two threads must not
        self._spaces_answers = template_spaces_answers(tokenizer)
        self._known_tokens = max(len(tokenizer), info.vocab_size)

    def check_model(self, model: str | None) -> None:
        """Raises a 404 error if a request names another model than the one that is served."""
        if model not in (None, self._options.name):
            message = f"the model {model!r:.100} is not served here; use {self._options.name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def parse(self, kind: type[GenerationBody], raw: bytes) -> tuple[GenerationBody, list[PromptContent]]:
        """Returns a validated request body, with the model's defaults filled in, and its prompts."""
        body = kind.parse(raw).with_defaults(self._info.generation_defaults)
        self.check_model(body.model)
        if isinstance(body, ChatBody) and body.documents and "documents" not in str(self.tokenizer.chat_template):
            message = "this model's chat template would leave out the documents; put them in a message."
            raise ApiError(400, message, "documents", "unsupported_value")
        with as_bad_request(body.prompt_field):
            return body, body.prompts()

    def make_choices(
        self, body: GenerationBody, contents: list[PromptContent], ids: range
    ) -> tuple[list[Choice], str | None]:
        """Tokenizes the prompts. Returns `n` choices for each, with ids from `ids`, and their grammar if any."""
        end_of_calls = self._format.stop_tokens(body)
        with as_bad_request("stop_token_ids"):
            _check_token_ids("stop_token_ids", body.stop_token_ids, self._info.vocab_size)
        with as_bad_request(body.prompt_field):
            prompts = [self._prompt_tokens(body, content) for content in contents]
        grammar = self._format.grammar(body, prompts[0])  # only a chat's depends on the prompt, and a chat has one
        for name in ("ignore_eos", "min_tokens"):
            if grammar and getattr(body, name):
                raise ApiError(400, f"an answer ends where its format does; leave {name} out.", name, "invalid_value")
        choices: list[Choice] = []
        for content, prompt in zip(contents, prompts, strict=True):
            limit = self._max_new_tokens(body, len(prompt))
            of_chat = end_of_turn_tokens(self.tokenizer, content) | end_of_calls
            stop_tokens = frozenset() if body.ignore_eos else self._info.stop_tokens | of_chat
            # A grammar masks out stop tokens until it ends, so then only the output processor stops at the client's.
            if not grammar:
                stop_tokens |= frozenset(body.stop_token_ids)
            shared = Request(
                id=ids[0],
                prompt=prompt,
                max_new_tokens=limit,
                sampling=body.sampling_params(0),
                stop_tokens=stop_tokens,
                group=ids[0],
                num_logprobs=body.num_logprobs(),
                prompt_logprobs=body.echoes and (body.num_logprobs() is not None or not limit),
                min_tokens=body.min_tokens,
            )
            choices += self._choices_for_prompt(body, content, shared, ids, len(choices))
        with as_bad_request(None):
            for choice in choices[:: body.n]:
                choice.request.check(self._info.vocab_size, self._info.max_model_len, self._info.cache_tokens)
        return choices, grammar

    def default_max_tokens(self, body: GenerationBody) -> int:
        """Returns `max_tokens` for a request that sets none. As in vLLM, the model can only shorten a completion."""
        of_model = int(self._info.generation_defaults.get("max_new_tokens", _DEFAULT_CHAT_TOKENS))
        return (self._options.max_new_tokens or of_model) if body.is_chat else min(of_model, _DEFAULT_COMPLETION_TOKENS)

    def tokenize(self, raw: bytes) -> Json:
        body, max_len = TokenizeBody.parse(raw), self._info.max_model_len
        self.check_model(body.model)
        tokens = encode(self.tokenizer, body.content(), body.prompt_options(), max(max_len, _MAX_TOKENIZED))
        names = {"token_strs": self.tokenizer.convert_ids_to_tokens(list(tokens))} if body.return_token_strs else {}
        return {"count": len(tokens), "max_model_len": max_len, "tokens": tokens, **names}

    def detokenize(self, raw: bytes) -> Json:
        body = DetokenizeBody.parse(raw)
        self.check_model(body.model)
        _check_token_ids("tokens", body.tokens, self._known_tokens)
        return {"prompt": decode(self.tokenizer, body.tokens)}

    def _choices_for_prompt(
        self, body: GenerationBody, content: PromptContent, shared: Request, ids: range, first: int
    ) -> list[Choice]:
        """Returns the `n` choices of one prompt, numbered from `first`, each with its own seed and parser."""
        tokenizer, prompt = self.tokenizer, shared.prompt
        echo = prompt_echo(tokenizer, content, prompt) if body.echoes else None
        opens_turn = body.is_chat and body.prompt_options().add_generation_prompt
        options = replace(
            body.text_options(),
            strip_space=opens_turn and self._spaces_answers and body.regex is None,  # a pattern may want the space
            special_in_prompt=body.echoes and isinstance(content, tuple),
        )
        choices = []
        for index in range(first, first + body.n):
            request = replace(shared, id=ids[index], sampling=body.sampling_params(index))
            parser = self._format.parser(body, prompt)
            answer = OutputProcessor(tokenizer, prompt, options, parser, frozenset(body.stop_token_ids))
            choices.append(Choice(index, body, request, answer, echo))
        return choices

    def _prompt_tokens(self, body: GenerationBody, content: PromptContent) -> tuple[int, ...]:
        """Returns a prompt's token ids. As in vLLM, truncation keeps the last ones, and -1 as many as fit."""
        max_len, keep = self._info.max_model_len, body.truncate_prompt_tokens
        if isinstance(content, tuple):
            _check_token_ids("the prompt", content, self._known_tokens)
            tokens = content
        else:
            most = max(max_len, _MAX_TOKENIZED) if keep else max_len
            tokens = encode(self.tokenizer, content, body.prompt_options(), most)
        if keep == -1:
            limit = body.token_limit()
            keep = max(1, max_len - (1 if limit is None else limit))
        return tokens[-keep:] if keep else tokens

    def _max_new_tokens(self, body: GenerationBody, length: int) -> int:
        """Returns the token limit for a prompt of this `length`. Raises ApiError if both exceed the context."""
        max_len = self._info.max_model_len
        if (limit := body.token_limit()) is None:
            limit = max(1, body.min_tokens, min(self.default_max_tokens(body), max_len - length))
        if not (limit or body.echoes):
            raise ApiError(400, "max_tokens is 0, which needs echo; ask for 1 or more.", "max_tokens", "invalid_value")
        if body.min_tokens > limit:
            message = f"min_tokens is {body.min_tokens}, but max_tokens is {limit}; lower the one or raise the other."
            raise ApiError(400, message, "min_tokens", "invalid_value")
        if length + limit > max_len:
            message = (
                f"the prompt's {length} tokens and {limit} for the answer are over this server's maximum context "
                f"length of {max_len}; shorten the prompt or lower max_tokens."
            )
            raise ApiError(400, message, body.prompt_field, "context_length_exceeded")
        return limit


def _check_token_ids(name: str, tokens: Collection[int], vocab_size: int) -> None:
    if wrong := [token for token in tokens if not 0 <= token < vocab_size]:
        raise FullpipeError(f"there is no token {wrong[0]!s:.60} for {name}; this model's are 0 to {vocab_size - 1}.")
