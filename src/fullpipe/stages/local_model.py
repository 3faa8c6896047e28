"""The model as one rank holds it: its own weights, with NaN in place of all others."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.backward import deferred
from fullpipe.backward import embedding as lookup
from fullpipe.backward import grouped as experts
from fullpipe.errors import FullpipeError
from fullpipe.features import compiled, recompute
from fullpipe.features.tensor.plan import ShardingPlan, chunk_range
from fullpipe.features.vocabulary.weights import vocab_shard_range
from fullpipe.head import lazy
from fullpipe.models import compat
from fullpipe.models.adapters.lora import describe_base_changes, is_peft
from fullpipe.models.loading.window import Window, Windows, copy_window
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.quantized import linear as quantized
from fullpipe.models.quantized.matrix import QuantizedMatrix
from fullpipe.models.tensors import copy_with_tensors, placeholder_like
from fullpipe.planner.layout import Layout
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.section import StageSpec
from fullpipe.stages.sequential import SequentialCut
from fullpipe.stages.stage import Cut
from fullpipe.stages.weight_store import WeightStore

_Z_LOSS = "z_loss_coefficient"


class LocalModel:
    """`rank` is the pipeline rank. Under tensor parallelism the weights are the slices of `tp_rank`.

    With `private`, no parameter is the user's own object, so that its data may be taken away.
    With a `backend`, torch.compile compiles the blocks.
    Of the weights in `spread` each pipeline rank holds some rows, as its first stage's. The model has NaN for them.
    So it has for the weights in 4 bits, which are in `matrices` and not in `state`.
    Under FSDP all parameters are NaN, and `unread` gives their values.
    """

    def __init__(
        self,
        meta_model: MetaModel,
        layout: Layout,
        rank: int,
        device: torch.device,
        plan: ShardingPlan,
        tp_rank: int = 0,
        private: bool = False,
        backend: str | None = None,
        spread: frozenset[str] = frozenset(),
        ep_rank: int = 0,
    ) -> None:
        partition, placement, whole = layout.partition, layout.schedule.placement, meta_model.state
        self.plan, self.owners, self._rank = plan, meta_model.structure.owners, rank
        self.holders = meta_model.structure.weight_ranks(partition, placement) | dict.fromkeys(spread, (rank,))
        self.shapes = {name: tensor.shape for name, tensor in whole.items()}
        self.placement, self._tp_rank, self.quantized = placement, tp_rank, meta_model.quantized_names
        self.vocab_rows = {
            name: vocab_shard_range(len(whole[name]), layout.schedule.pp, rank) for name in whole if name in spread
        }
        self._rows = self.vocab_rows | {
            name: chunk_range(len(whole[name]), plan.ep, ep_rank) for name in plan.expert_weights
        }
        # What a replica's ranks at one place in the pipeline hold between them.
        self.stage_shapes = self.shapes | {
            n: torch.Size((rows, *whole[n].shape[1:])) for n, (_, rows) in self._rows.items()
        }
        self.parameter_names = [name for name, tensor in whole.items() if isinstance(tensor, nn.Parameter)]
        trainable = set(self.parameter_names)
        own = [name for name, ranks in self.holders.items() if rank in ranks]
        self.matrices = meta_model.read_quantized([name for name in own if name in meta_model.quantized_names], device)
        own = [name for name in own if name not in self.matrices]
        windows = {name: window for name in own if (window := self.window(name))}
        hollow = {
            n: copy_window(whole[n].to("meta"), windows.get(n))
            for n in own
            if layout.config.parallel.fsdp and n in trainable
        }
        values, kept = (
            meta_model.read_weights([name for name in own if name not in hollow], windows),
            meta_model.master_dtypes,
        )
        self.state = {
            name: _hollow(hollow[name], whole[name], kept[name], device)
            if name in hollow
            else _place(values[name], whole[name], kept[name], device, private)
            for name in own
        }
        self._unread = _read_by_block(meta_model, list(hollow), windows) if hollow else iter(())
        self.parameters = {name: t for name, t in self.state.items() if isinstance(t, nn.Parameter)}
        stage_of = meta_model.structure.segment_stages(partition)
        stages = {name: {stage_of[owner] for owner in self.owners[name]} for name in self.parameters}
        stages |= {name: {placement.index(rank)} for name in spread}
        self.names_by_stage = {
            stage: [name for name in self.parameters if stage in stages[name]]
            for stage, home in enumerate(placement)
            if home == rank
        }

        self.store = WeightStore(self.state, meta_model.compute_dtypes, layout.schedule.weight_versions, hollow)
        self.working = self.store.working
        weights = {name: weight for name, weight in self.working.items() if name not in spread}
        self.model = build_local_copy(meta_model, weights, self.matrices, device)
        self.cuts = _cut(self.model, meta_model, layout, rank, device, backend)
        self.blocks = list(self.model.get_submodule(meta_model.structure.blocks_name))
        spans = list(pairwise(accumulate(partition, initial=0)))
        self.blocks_by_stage = {stage: range(*spans[stage]) for stage in self.cuts}

    def unloaded_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Once."""
        return self._unread

    def window(self, name: str) -> Window | None:
        """This rank's slice of a weight. Tensor parallelism divides its rows of a vocabulary or of experts further."""
        window = self.plan.shard_window(name, self.stage_shapes[name], self._tp_rank)
        if name not in self._rows:
            return window
        start, length = self._rows[name]
        return (0, start + window[1], window[2]) if window else (0, start, length)

    def is_first_copy(self, name: str) -> bool:
        return self.holders[name][0] == self._rank

    def trainable_parameters(self, names: Iterable[str]) -> list[Tensor]:
        return [self.parameters[name] for name in names if self.parameters[name].requires_grad]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within this the model has no dropout, and adds no z-loss of its logits to its loss, as Bamba would."""
        modes = {module: module.training for module in self.model.modules()}
        z_losses = {module: vars(module)[_Z_LOSS] for module in modes if _Z_LOSS in vars(module)}
        self.model.eval()
        for module in z_losses:
            setattr(module, _Z_LOSS, 0.0)
        try:
            yield
        finally:
            for module, coefficient in z_losses.items():
                setattr(module, _Z_LOSS, coefficient)
            for module, mode in modes.items():
                module.training = mode

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        """The model is then its base."""
        if not is_peft(self.model):
            raise FullpipeError("adapter=False needs a model with an adapter; pass lora_rank= to Pipeline.")
        if change := describe_base_changes(self.model):
            raise FullpipeError(
                f"adapter=False cannot give the base model, since {change}; "
                "take the reference's log-probabilities before the first step."
            )
        with compat.adapters_off(self.model):
            yield


def _cut(
    model: Any, meta_model: MetaModel, layout: Layout, rank: int, device: torch.device, backend: str | None
) -> dict[int, Cut]:
    partition, placement, recomputed = layout.partition, layout.schedule.placement, layout.recomputed
    homes = [home for home, size in zip(placement, partition, strict=True) for _ in range(size)]
    own = [index for index, home in enumerate(homes) if home == rank]
    if backend:
        every = list(model.get_submodule(meta_model.structure.blocks_name))
        compiled.install([every[index] for index in own], backend)
    cuts: dict[int, Cut] = {}
    for stage, stop in enumerate(accumulate(partition)):
        if placement[stage] == rank:
            blocks, last = range(stop - partition[stage], stop), stage == len(partition) - 1
            section = StageSpec(blocks, stage == 0, last, device, recomputed, meta_model.loss_fn)
            later = [index for index in own if stop <= index < len(homes) - partition[-1]]
            cuts[stage] = (
                SequentialCut(model, section, meta_model.dtype)
                if meta_model.sequential
                else LanguageModelCut(model, section, meta_model.structure, later)
            )
    return cuts


def build_local_copy(
    meta_model: MetaModel, weights: dict[str, Tensor], matrices: Mapping[str, QuantizedMatrix], device: torch.device
) -> Any:
    """A copy of the model that computes with `weights`, holds NaN for all others, and defers its weight gradients."""
    absent = {
        name: placeholder_like(tensor, torch.nan, meta_model.compute_dtypes[name], device)
        for name, tensor in meta_model.state.items()
        if name not in weights
    }
    model = copy_with_tensors(meta_model.model, absent | weights).to(device)
    quantized.install_quantized_linears(model, matrices)
    deferred.install(model)
    experts.install(model)
    lazy.install(model)
    lookup.install(model)
    recompute.disable_gradient_checkpointing(model)
    return model


def _read_by_block(meta_model: MetaModel, names: list[str], windows: Windows) -> Iterator[tuple[str, Tensor]]:
    for _, block in groupby(names, meta_model.structure.owners.__getitem__):
        values = dict(meta_model.read_weights(together := list(block), windows))
        for name in together:
            yield name, values.pop(name)


def _hollow(own: Tensor, like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return nn.Parameter(placeholder_like(own.detach(), torch.nan, dtype, device), like.requires_grad)


def _place(value: Tensor, like: Tensor, dtype: torch.dtype, device: torch.device, private: bool) -> Tensor:
    """The tensor itself where it is already right, so that a model object's parameters stay the user's own."""
    if value is like and value.dtype == dtype and value.device == device and not private:
        return value
    value = value.detach().to(device, dtype)
    return nn.Parameter(value, like.requires_grad) if isinstance(like, nn.Parameter) else value
