"""Refuses a feature whose optional packages are missing."""

from importlib.util import find_spec

from fullpipe.errors import FullpipeError


def require_extra(extra: str, feature: str, *packages: str) -> None:
    """Raises FullpipeError if a package is missing. It imports none, so a command can ask before it starts any rank."""
    if missing := [name for name in packages if find_spec(name) is None]:
        raise FullpipeError(
            f"{feature} needs {' and '.join(missing)}; "
            f"run `pip install {' '.join(missing)}`, or `pip install '.[{extra}]'` in a clone of fullpipe."
        )
