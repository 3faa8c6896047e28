"""What `fullpipe generate` writes for the tokens that a model says."""

import json
from io import BytesIO

import pytest

from fullpipe.generation.requests import SamplingParams, TokenOutput
from fullpipe.serving.offline import _JsonLinesSource, _make_request
from fullpipe.serving.options import GenerateOptions
from fullpipe.serving.prompts import Prompt
from tests.generation.vocabularies import KINDS, tokenizer_of
from tests.serving.families import family_tokenizer


def record(tokenizer, said, **options):
    prompt, options, out = Prompt("a test", "It leaves at"), GenerateOptions(99, SamplingParams(), **options), BytesIO()
    batch = _JsonLinesSource([prompt], [_make_request(0, prompt, tokenizer, options)], tokenizer, options, out)
    *tokens, last = tokenizer.encode(said, add_special_tokens=False)
    batch.emit([*(TokenOutput(0, token, None) for token in tokens), TokenOutput(0, last, "stop")])
    return json.loads(out.getvalue())


@pytest.mark.parametrize("kind", KINDS[:3])
def test_an_answer_keeps_its_first_space_and_stops_at_a_special_token(kind):
    assert record(tokenizer_of(kind), " seven.<|im_start|>user</s>", stop=("<|im_start|>",))["text"] == " seven."


def test_a_chats_reasoning_comes_apart():
    said = "<|channel|>analysis<|message|>Gravity.<|end|>"
    said += "<|start|>assistant<|channel|>final<|message|>The moon.<|return|>"
    written = record(family_tokenizer("gptoss"), said, chat=True)
    assert (written["text"], written["reasoning_content"]) == ("The moon.", "Gravity.")
