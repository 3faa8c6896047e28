"""`fullpipe serve`"""

from typing import Annotated, Any

from typer import Option

from fullpipe.cli.errors import one_line_errors
from fullpipe.cli.options import MODEL_FLAGS, ServedModel, given_flags, model_options, with_option_flags
from fullpipe.declaring import SERVER, declared_options
from fullpipe.serving.options import ServeOptions

EXAMPLE = "Example: fullpipe serve --model HuggingFaceTB/SmolLM2-135M-Instruct --pp 2 --port 8000"


@with_option_flags(declared_options(ServeOptions) | MODEL_FLAGS, after="model")
def serve(
    model: ServedModel,
    api_key: Annotated[
        str | None, Option(help="The key that clients must send.", envvar="FULLPIPE_API_KEY", rich_help_panel=SERVER)
    ] = None,
    **flags: Any,
) -> None:
    """Serve a model over OpenAI's protocol. Starts its own local ranks, or joins torchrun's."""
    from fullpipe.serving.launch import run_serve

    with one_line_errors():
        server_flags = {name: value for name, value in given_flags(flags).items() if name not in MODEL_FLAGS}
        server_flags["name"] = server_flags.get("name") or model
        run_serve(model_options(model, flags), ServeOptions(api_key=api_key, **server_flags))
