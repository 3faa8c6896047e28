"""How a model marks reasoning and tool calls, and so how its answers are constrained and parsed."""

from collections.abc import Sequence
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from fullpipe.serving.chat.grammars import grammar_of
from fullpipe.serving.http.errors import ApiError, refusing
from fullpipe.serving.http.parsing import ByTemplate, ForcedCalls, Json, Parser, Plain, response_template
from fullpipe.serving.http.protocol import Body, ChatBody


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, model_type: str) -> None:
        self._tokenizer, self._model_type = tokenizer, model_type

    def grammar(self, body: Body) -> str | None:
        with refusing("tool_choice" if isinstance(body, ChatBody) and body.must_call else "response_format"):
            return None if (schema := body.wanted_schema()) is None else grammar_of(schema)

    def parser(self, body: Body, prompt: Sequence[int]) -> Parser:
        if not isinstance(body, ChatBody) or body.must_call:
            return ForcedCalls() if body.chat else Plain()
        if not ((tools := body.variables().get("tools")) or body.separate_reasoning):
            return Plain()
        if self._template is None:
            advice = 'give its tokenizer a response_template, or set tool_choice to "required"'
            param = "tools" if tools else "separate_reasoning"
            raise ApiError(
                400, f"it is not known how this model marks calls and reasoning; {advice}.", param, "unsupported_value"
            )
        return ByTemplate(self._tokenizer, self._template, prompt, tools, body.parallel_tool_calls)

    @cached_property
    def _template(self) -> Json | None:
        return response_template(self._tokenizer, self._model_type)
