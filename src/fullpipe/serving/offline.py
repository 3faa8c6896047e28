"""The ranks' side of `fullpipe generate`."""

import json
from collections import defaultdict
from dataclasses import replace
from typing import BinaryIO

from transformers import PreTrainedTokenizerBase

from fullpipe.distributed.startup import init_command_mesh
from fullpipe.errors import FullpipeError
from fullpipe.generation.kv_cache.size import blocks_needed
from fullpipe.generation.offline import with_distinct_seeds
from fullpipe.generation.requests import Request, RequestUpdates, TokenOutput
from fullpipe.generation.text_stream import TextOptions
from fullpipe.serving.chat.calls import Json
from fullpipe.serving.chat.markup import ChatMarkup
from fullpipe.serving.chat.parsing import MarkupParser, Parser
from fullpipe.serving.loading import find_model, load_engine, pin_model
from fullpipe.serving.options import GenerateOptions, ModelOptions
from fullpipe.serving.output_processor import OutputProcessor, merge_deltas
from fullpipe.serving.prompts import Prompt
from fullpipe.serving.tokenizing import encode, end_of_turn_tokens, template_spaces_answers

# JSON allows these within a string, but many readers of lines end a line at them.
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def generate(model: ModelOptions, options: GenerateOptions, prompts: list[Prompt], out: BinaryIO) -> None:
    """Loads the model, answers rank 0's prompts and writes them to `out` as JSON Lines. Collective."""
    mesh = init_command_mesh(model.timeout, model.pp, model.tp, model.dp)
    model = pin_model(model, mesh)
    prompts = prompts if mesh.rank == 0 else []
    with mesh.sync_errors():
        found = find_model(model)
        requests = [_make_request(index, prompt, found.tokenizer, options) for index, prompt in enumerate(prompts)]
    engine = load_engine(found, model)
    requests = [replace(request, stop_tokens=request.stop_tokens | engine.stop_tokens) for request in requests]
    requests = list(with_distinct_seeds(requests))
    with mesh.sync_errors():
        for prompt, request in zip(prompts, requests, strict=True):
            try:
                engine.check_request(request)
            except FullpipeError as error:
                raise FullpipeError(f"{prompt.where}: {error}") from None
    blocks = mesh.all_gather_object(blocks_needed(requests, engine.model.cache_spec))[0]
    engine.run(_JsonLinesSource(prompts, requests, found.tokenizer, options, out) if mesh.rank == 0 else None, blocks)


def _make_request(index: int, prompt: Prompt, tokenizer: PreTrainedTokenizerBase, options: GenerateOptions) -> Request:
    content = prompt.content
    if options.chat and isinstance(content, str):
        content = [{"role": "user", "content": content}]
    try:
        tokens = encode(tokenizer, content)
    except FullpipeError as error:
        raise FullpipeError(f"{prompt.where}: {error}") from None
    stop_tokens = options.stop_tokens | end_of_turn_tokens(tokenizer, content)
    return Request(index, tokens, options.max_new_tokens, options.sampling, stop_tokens)


class _JsonLinesSource:
    """A request source that writes each answer as a line of JSON, as soon as those before it are finished."""

    def __init__(
        self,
        prompts: list[Prompt],
        requests: list[Request],
        tokenizer: PreTrainedTokenizerBase,
        options: GenerateOptions,
        out: BinaryIO,
    ) -> None:
        self._prompts, self._requests = prompts, requests
        self._out = out
        chats = [options.chat or not isinstance(prompt.content, str) for prompt in prompts]
        markup = ChatMarkup(tokenizer) if any(chats) else None
        spaced = any(chats) and template_spaces_answers(tokenizer)
        self._outputs: dict[int, OutputProcessor] = {}
        for request, chat in zip(requests, chats, strict=True):
            parser = Parser()
            if chat and markup and (markup.reasoning or markup.response_template):
                parser = MarkupParser(markup, markup.answer_prefix(request.prompt))
            text_options = TextOptions(options.stop, strip_space=chat and spaced)
            self._outputs[request.id] = OutputProcessor(tokenizer, request.prompt, text_options, parser)
        self._deltas: defaultdict[int, list[Json]] = defaultdict(list)
        self._new, self._written = requests, 0
        self._cancelled: list[int] = []

    def poll(self, block: bool) -> RequestUpdates:
        """Returns all requests on the first call, and later the cancellations of those that hit a stop string."""
        updates = RequestUpdates(self._new, self._cancelled, not self._outputs)
        self._new, self._cancelled = [], []
        return updates

    def emit(self, tokens: list[TokenOutput]) -> None:
        for token in tokens:
            answer = self._outputs.get(token.request_id)
            if answer and not answer.finish_reason:
                self._deltas[token.request_id] += answer.add(token)
                if answer.finish_reason and not token.finish_reason:
                    self._cancelled.append(token.request_id)
        while (answer := self._outputs.get(self._written)) and answer.finish_reason:
            self._write(self._written, self._outputs.pop(self._written))
            self._written += 1

    def _write(self, index: int, answer: OutputProcessor) -> None:
        """Writes one finished answer as a line of JSON. If the reader has gone, it cancels all other requests."""
        prompt, message = self._prompts[index], merge_deltas(self._deltas.pop(index))
        record = {
            "index": index,
            **({} if prompt.id is None else {"id": prompt.id}),
            "prompt" if isinstance(prompt.content, str) else "messages": prompt.content,
            "text": message.pop("content", ""),
            **message,
            "finish_reason": answer.finish_reason,
            "prompt_tokens": len(self._requests[index].prompt),
            "tokens": answer.tokens,
        }
        line = json.dumps(record, ensure_ascii=False).translate(_LINE_ENDS) + "\n"
        try:
            self._out.write(line.encode(errors="backslashreplace"))
            self._out.flush()
        except BrokenPipeError:  # the reader has all that it wants, as with `| head`
            self._cancelled += [request for request, other in self._outputs.items() if not other.finish_reason]
            self._outputs.clear()
        except OSError as error:
            raise FullpipeError(f"cannot write answer {index} to standard output: {error.strerror}.") from None
