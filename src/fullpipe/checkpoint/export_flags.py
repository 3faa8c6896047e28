"""The checks of an export's flags that need no torch."""

from pathlib import Path

from fullpipe.errors import FullpipeError

DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def check_export_flags(out: Path, dtype: str | None, force: bool) -> None:
    if dtype is not None and dtype not in DTYPE_NAMES:
        raise FullpipeError(f"--dtype {dtype!r} is not supported; use {', '.join(DTYPE_NAMES)}.")
    try:
        if out.exists() and not out.is_dir():
            raise FullpipeError(f"--out {out} is a file; name a folder.")
        if out.is_dir() and not force and any(out.iterdir()):
            raise FullpipeError(f"--out {out} is not empty; use another folder, or --force to replace a model in it.")
    except OSError as error:
        raise FullpipeError(f"cannot read --out {out} ({error.strerror}); use another folder.") from error
