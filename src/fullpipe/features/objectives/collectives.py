"""Refuse a loss's collective that includes a rank without the head, since that rank would never join it."""

from collections.abc import Callable, Collection
from typing import Any

import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from fullpipe.errors import FullpipeError

_COLLECTIVES = ("all_", "broadcast", "reduce", "gather", "scatter")


class CollectivesAmong(TorchFunctionMode):
    """Within this, torch.distributed's collectives may involve only `ranks`. The error names the `caller`."""

    def __init__(self, ranks: Collection[int], caller: str) -> None:
        super().__init__()
        self._ranks, self._caller = sorted(ranks), caller

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "group" in kwargs and func.__name__.startswith(_COLLECTIVES):
            members = dist.get_process_group_ranks(kwargs["group"] or dist.group.WORLD)
            if not set(members) <= set(self._ranks):
                raise FullpipeError(
                    f"{self._caller} calls {func.__name__} over the ranks {members}, but only {self._ranks} have the "
                    f"head and run it; make a group with dist.new_group({self._ranks}), and pass that as group=."
                )
        return func(*args, **kwargs)
