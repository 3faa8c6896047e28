"""The nested objects of a request: its tools and the format of its answer."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, Json

from fullpipe.errors import FullpipeError


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _Function(StrictModel):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(StrictModel):
    type: Literal["function"]
    function: _Function


class _Allowed(StrictModel):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedTools(StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _Schema(StrictModel):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool | None = None


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def required_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FullpipeError("response_format needs json_schema with the type json_schema, and with no other.")
        return self.json_schema.schema_ if self.json_schema else None if self.type == "text" else {"type": "object"}


class StructuredOutputs(StrictModel):
    """vLLM's way to ask for a format."""

    json_: dict[str, Any] | Json[dict[str, Any]] | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: Annotated[str, Field(min_length=1)] | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None

    def as_format(self) -> ResponseFormat | None:
        if self.json_ is not None:
            return ResponseFormat(type="json_schema", json_schema=_Schema(schema=self.json_))
        return ResponseFormat(type="json_object") if self.json_object else None

    def as_regex(self) -> str | None:
        if self.choice is None:
            return self.regex
        return "|".join(re.sub(r"\W", lambda found: f"\\x{{{ord(found[0]):x}}}", text) for text in self.choice)
