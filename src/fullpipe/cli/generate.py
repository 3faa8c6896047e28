"""`fullpipe generate`"""

import os
import secrets
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from fullpipe.cli.errors import one_line_errors
from fullpipe.cli.options import JOB_FLAGS, MODEL_FLAGS, ServedModel, model_options, with_option_flags

EXAMPLE = (
    'Example: fullpipe generate --model HuggingFaceTB/SmolLM2-135M-Instruct --pp 2 --chat --prompt "Name a fruit."'
)

_prompt_option = partial(Option, rich_help_panel="Prompts")
_sampling_option = partial(Option, rich_help_panel="Sampling and stopping")
_FILE_HELP = "A file with a prompt on each line, or JSON Lines with prompt or messages."


@with_option_flags(MODEL_FLAGS)
def generate(
    model: ServedModel,
    prompt: Annotated[list[str] | None, _prompt_option(help="A prompt. May be repeated.")] = None,
    prompts: Annotated[Path | None, _prompt_option(help=_FILE_HELP, show_default="standard input")] = None,
    form: Annotated[
        Literal["lines", "json"] | None,
        _prompt_option("--format", help="How to read the file.", show_default="by its start", case_sensitive=False),
    ] = None,
    chat: Annotated[
        bool, _prompt_option("--chat", help="Put each prompt in the chat template, as a user's turn.")
    ] = False,
    max_new_tokens: Annotated[int, _sampling_option(help="The most tokens in an answer.")] = 128,
    temperature: Annotated[float, _sampling_option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, _sampling_option(help="Sample from so many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, _sampling_option(help="Sample from this share of the mass.")] = 1.0,
    seed: Annotated[
        int | None, _sampling_option(help=JOB_FLAGS["seed"].help, show_default="a new one in each run")
    ] = None,
    stop: Annotated[list[str] | None, _sampling_option(help="End an answer before this text. May be repeated.")] = None,
    stop_token: Annotated[
        list[int] | None, _sampling_option(help="End at this token id, as at the model's own. May be repeated.")
    ] = None,
    **flags: Any,
) -> None:
    """Answer prompts, as JSON Lines in their order. Starts its own local ranks, or joins torchrun's."""
    from fullpipe.generation.requests import SamplingParams
    from fullpipe.serving.launch import run_generate
    from fullpipe.serving.options import GenerateOptions
    from fullpipe.serving.prompts import gather_prompts

    with one_line_errors():
        layout = model_options(model, flags)
        sampling = SamplingParams(temperature, top_k, top_p, secrets.randbits(62) if seed is None else seed)
        options = GenerateOptions(max_new_tokens, sampling, tuple(stop or ()), frozenset(stop_token or ()), chat)
        # torchrun's ranks share one standard input.
        is_first_rank = os.environ.get("RANK", "0") == "0"
        run_generate(layout, options, gather_prompts(prompt or [], prompts, form) if is_first_rank else [])
