"""Choosing the grammar and the parser of a request's answers, from its fields and the model's markup."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from fullpipe.data.chat.template import ChatTemplate
from fullpipe.errors import FullpipeError
from fullpipe.serving.chat.grammars import GrammarWriter, call_list_rule, json_rule, regex_rule
from fullpipe.serving.chat.markup import ChatMarkup
from fullpipe.serving.chat.parsing import CallableTools, ConstrainedParser, MarkupParser, Parser
from fullpipe.serving.chat.probes import renders_calls, renders_parallel_calls, renders_tools
from fullpipe.serving.chat.round_trip import find_call_format
from fullpipe.serving.protocol.errors import ApiError, as_bad_request
from fullpipe.serving.protocol.requests import ChatBody, GenerationBody, Tool


class ChatFormat:
    """The served model's format for reasoning and tool calls, which gives each request its grammar and parser."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, model_type: str) -> None:
        self._markup = ChatMarkup(tokenizer)
        template = self._markup.tool_template
        self._one_call_per_turn = bool(template and renders_calls(template) and not renders_parallel_calls(template))
        self._tools_error = _tools_error_message(template, model_type)
        try:
            self._call_format = find_call_format(self._markup)
        except FullpipeError as error:  # Without TRL, the server still answers requests that have no tools.
            self._call_format, self._tools_error = None, str(error)

    def stop_tokens(self, body: GenerationBody) -> frozenset[int]:
        """Returns the stop tokens that end a turn with tool calls. Raises ApiError if such calls cannot be parsed."""
        return self._markup.end_of_calls_tokens if self._callable_tools(body) else frozenset()

    def grammar(self, body: GenerationBody, prompt: Sequence[int]) -> str | None:
        """Returns the llguidance grammar that answers to this prompt must follow, or None if they are free."""
        if (content := self._content_rule(body)) is None:
            return None
        if not isinstance(body, ChatBody):
            return f"start: {content}"
        tools = self._callable_tools(body)
        if tools and self._one_call_per_turn:
            tools = tools._replace(parallel=False)
        prefix = self._markup.answer_prefix(prompt, body.continue_final_message)
        return GrammarWriter(self._markup).write(content, prefix, body.separate_reasoning is not False, tools)

    def parser(self, body: GenerationBody, prompt: Sequence[int]) -> Parser:
        parser = self._chat_parser(body, prompt) if isinstance(body, ChatBody) else Parser()
        forces_calls = isinstance(body, ChatBody) and body.forces_tool_call
        is_json = forces_calls or body.response_format.type != "text"
        return ConstrainedParser(parser, forces_calls) if is_json else parser

    def _chat_parser(self, body: ChatBody, prompt: Sequence[int]) -> Parser:
        """Returns the parser that separates a chat answer's reasoning and tool calls, if those can occur."""
        tools, separate = self._callable_tools(body), body.separate_reasoning
        constrained = body.forces_tool_call or body.response_format.type != "text" or body.regex is not None
        keep_special_tokens = not body.skip_special_tokens and not constrained
        has_markup = self._markup.reasoning or self._markup.response_template
        if not (tools or separate) and (keep_special_tokens or not has_markup):
            return Parser()
        prefix = self._markup.answer_prefix(prompt, body.continue_final_message)
        return MarkupParser(self._markup, prefix, tools, constrained or separate is not False, keep_special_tokens)

    def _content_rule(self, body: GenerationBody) -> str | None:
        """Returns the grammar rule for an answer's content, from `tool_choice`, a regex or a schema, if any."""
        with as_bad_request("response_format"):
            schema = body.response_format.required_schema()
        if isinstance(body, ChatBody) and body.forces_tool_call:
            schemas = _tool_schemas(body)
            named = [body.tool_choice.function.name] if isinstance(body.tool_choice, Tool) else []
            names = named or list(schemas)
            if not names or names[0] not in schemas:
                message = "tool_choice asks for a tool that is not among tools; list it there."
                raise ApiError(400, message, "tool_choice", "invalid_value")
            parallel = body.parallel_tool_calls and not named and not self._one_call_per_turn
            return call_list_rule({name: schemas[name] for name in names}, parallel)
        if body.regex is not None:
            return regex_rule(body.regex)
        return None if schema is None else json_rule(schema)

    def _callable_tools(self, body: GenerationBody) -> CallableTools | None:
        """Returns the tools that the model may call in its own markup. Raises ApiError if that cannot be parsed."""
        if not isinstance(body, ChatBody) or body.forces_tool_call or not body.template_variables().get("tools"):
            return None
        if self._call_format is None:
            raise ApiError(400, self._tools_error, "tools", "unsupported_value")
        return CallableTools(self._call_format, _tool_schemas(body), body.parallel_tool_calls)


def _tools_error_message(template: ChatTemplate | None, model_type: str) -> str:
    if template and (renders_tools(template) or renders_calls(template)):
        return (
            f"no response template of transformers or TRL reads the tool calls of this {model_type} model's chat "
            'template; give its tokenizer a response_template, or set tool_choice to "required".'
        )
    return (
        f"this {model_type} model's chat template would leave out the tools; save its tokenizer with a chat template "
        "that shows tools, and with a response_template if the calls have a markup of their own."
    )


def _tool_schemas(body: ChatBody) -> dict[str, Any]:
    return {tool.function.name: tool.function.parameters for tool in body.tools}
