"""Runs a region of a block as one compiled graph, or eagerly if it cannot be compiled."""

import logging
import warnings
import weakref
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

import torch

from fullpipe.attention.kernels import Documents
from fullpipe.errors import summarize_error
from fullpipe.features.compiled.linear import options_that_keep_operands
from fullpipe.features.compiled.shapes import LENGTH_HINT, TokenShape
from fullpipe.models import compat
from fullpipe.models.op_context import OpContext
from fullpipe.models.tensors import iter_tensors

Forward = Callable[..., Any]

EXPERTS_ACTIVATION = "the experts' activation"
# torch's 8 are soon used up by training and evaluation, with and without a mask, and by several kinds of layer.
RECOMPILE_LIMIT = 32
_INDUCTOR_OPTIONS = {
    # Each op rounds as it does in eager mode, so that no result depends on which ops were fused.
    "emulate_precision_casts": True,
    # Nothing is chosen by timing it, which would sync, and give a resumed run other kernels.
    "deterministic": True,
    "shape_padding": False,
    "triton.autotune_pointwise": False,
    "triton.mix_order_reduction": False,  # it guards on the number of tokens
}


@dataclass(eq=False)
class Compiler:
    """Compiles the regions of one model. Regions of one name share their graphs."""

    context: OpContext
    backend: str
    is_dynamic: bool = False  # whether the token dimensions are dynamic from the first call; else torch decides
    flattens: bool = False  # whether the model's results are the same if its documents all lie in one row
    only_decodes: bool = False
    # Tensor-parallel ranks must all run a graph or all not, or their collectives and dropout masks could differ.
    is_same_on_peers: Callable[[int], bool] | None = None
    modules: Sequence[torch.nn.Module] = ()  # all those in regions
    _is_paused: bool = False
    graphs: dict[Hashable, "Graphs"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        compat.prefer_oldest_graph()  # a recomputed block must run the same graph again, or it would save other tensors

    def __deepcopy__(self, memo: object) -> "Compiler":
        return self

    def begin_step(self, training: bool) -> None:
        """Makes the step eager if the tensor-parallel ranks' hooks differ, since hooks decide which regions run."""
        if self.is_same_on_peers:
            hooked = zlib.crc32(bytes(map(compat.has_hooks, self.modules)))
            self._is_paused = not self.is_same_on_peers(hooked)

    def all_agree(self, vote: bool) -> bool:
        """Returns whether this rank and its tensor-parallel peers all vote True. They all call it together."""
        return (not self.is_same_on_peers or self.is_same_on_peers(vote)) and vote

    def is_active(self, decodes: bool) -> bool:
        """Returns whether a region is compiled in the running op. A direct call of the model stays eager."""
        context = self.context
        if context.decoding:
            return decodes
        return not (self.only_decodes or self._is_paused) and (context.microbatch is not None or context.recomputing)

    def run(self, name: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns `forward(*args, **kwargs)`, for the region called `name`."""
        documents = self.context.attention
        if not (self.is_dynamic or (isinstance(documents, Documents) and documents.in_tree)):  # no two trees are alike
            return self._graphs_for(name, is_dynamic=False).run(forward, args, kwargs)
        hidden = next(iter_tensors((args, kwargs)), None)
        if hidden is None or hidden.ndim < 2:
            return forward(*args, **kwargs)
        shape = TokenShape(hidden)
        if shape.length < 2 and not self.context.decoding:  # torch would compile again for this length
            return forward(*args, **kwargs)
        if isinstance(documents, Documents):
            for per_token in (documents.table, documents.starts):
                compat.mark_dynamic(per_token, 0, hint=LENGTH_HINT)
        has_free_rows = isinstance(documents, Documents) and not documents.in_tree  # a prefix is found by its row
        inputs = shape.mark((args, kwargs), self.flattens and has_free_rows and hidden.ndim == 3)
        return shape.restore(self._graphs_for(name, True, shape.is_large).run(forward, *inputs))

    def _graphs_for(self, name: str, is_dynamic: bool, is_large: bool = False) -> "Graphs":
        if (key := (name, is_dynamic, is_large, self.context.selective)) not in self.graphs:
            self.graphs[key] = Graphs(name, self, is_dynamic)
        return self.graphs[key]


class Graphs:
    """The graphs of one kind of region. After a failure it keeps those that it has, and runs other cases eagerly."""

    def __init__(self, name: str, compiler: Compiler, is_dynamic: bool) -> None:
        self._name, self._backend = name, compiler.backend
        self._saves_least = compiler.context.selective
        # Each rank's experts get tokens of their own, so the ranks may compile that region at different times.
        self._all_agree: Callable[[bool], bool] = bool if name == EXPERTS_ACTIVATION else compiler.all_agree
        # torch caches graphs on a function's code. With a copy, those of other regions do not count to the limit.
        self._function = FunctionType(_call.__code__.replace(), _call.__globals__)
        dynamic = False if is_dynamic else None  # only the marked dimensions
        # torch keeps a backend and its results for good, so they must not keep the model's weights alive.
        backend = partial(Graphs._compile, weakref.proxy(self))
        self._compiled = torch.compile(self._function, backend=backend, fullgraph=True, dynamic=dynamic)
        self._was_traced = self._has_started = self.has_stopped = False
        self.failure: str | None = None

    def run(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.has_stopped:
            self._has_started = False
            try:
                with compat.patch_recompile_limit(RECOMPILE_LIMIT):
                    return self._compiled(forward, args, kwargs)
            except Exception as error:  # a compiler may raise anything
                if self._has_started:  # the graph itself failed, perhaps after a collective, so it cannot run again
                    raise
                self._stop_compiling(error)
        return self._compiled(forward, args, kwargs)

    def _stop_compiling(self, error: Exception) -> None:
        self.has_stopped, self._compiled = True, compat.without_compiling(self._function)
        logger, reason = logging.getLogger("fullpipe"), summarize_error(getattr(error, "inner_exception", error))
        if self._was_traced:
            self.failure = reason
            logger.warning(f"{self._name} could not be compiled, so it runs more slowly from here on: {reason}.")
        else:  # many modules are no single graph, and the regions within them take over
            logger.info(f"{self._name} does not trace as one graph: {reason}.")

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Forward:
        self._was_traced = True
        options = _INDUCTOR_OPTIONS | options_that_keep_operands()
        try:
            with warnings.catch_warnings(action="ignore"):  # Inductor's advice is for whoever called torch.compile
                compiled = compat.compile_graph(graph, inputs, self._backend, options, self._saves_least)
        except Exception:
            self._all_agree(False)
            raise
        if not self._all_agree(True):
            raise RuntimeError("another tensor-parallel rank could not compile it")
        return partial(Graphs._start, self, compiled)  # a bound method would hold the proxy's target

    def _start(self, compiled: Forward, *inputs: Any) -> Any:
        self._has_started = True
        return compiled(*inputs)


def _call(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)
