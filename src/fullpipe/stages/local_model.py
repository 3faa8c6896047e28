"""The model as one rank holds it: its own weights, with NaN placeholders for all others."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fullpipe.backward import deferred, embedding, grouped
from fullpipe.config import PipelineConfig
from fullpipe.errors import FullpipeError
from fullpipe.head import lazy
from fullpipe.models import compat
from fullpipe.models.adapters.lora import describe_base_changes, is_peft
from fullpipe.models.balance import avoid_balance_loss_syncs
from fullpipe.models.kernels import liger, recurrent
from fullpipe.models.loading.window import Window, Windows, copy_window
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.op_context import op_context
from fullpipe.models.quantized.linear import install_quantized_linears
from fullpipe.models.quantized.matrix import QuantizedMatrix
from fullpipe.models.tensors import copy_with_tensors, placeholder_like
from fullpipe.schedule import Schedule
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.recompute import disable_gradient_checkpointing
from fullpipe.stages.sequential import SequentialCut
from fullpipe.stages.stage import Cut, StageSpec
from fullpipe.stages.weight_store import WeightStore

if TYPE_CHECKING:
    from fullpipe.features.tensor.plan import ShardingPlan

_Z_LOSS = "z_loss_coefficient"


class LocalModel:
    """One rank's copy of the model, with the weights of its own stages loaded and a `Cut` for each of those stages.

    `state` has the rank's master weights and buffers, or its shards of them, and `working` their compute copies.
    The model holds NaN for other ranks' weights, for those in 4 bits, and for the vocabulary-parallel ones, of which
    it has the (start, length) in `vocab_rows`. Under FSDP every parameter is NaN until `unloaded_weights` is read.
    """

    def __init__(
        self,
        meta_model: MetaModel,
        config: PipelineConfig,
        schedule: Schedule,
        plan: "ShardingPlan",
        device: torch.device,
        *,
        pp_rank: int,
        tp_rank: int = 0,
        ep_rank: int = 0,
        vocab_rows: Mapping[str, tuple[int, int]] | None = None,
    ) -> None:
        vocab_parallel = vocab_rows or {}
        structure, full_state = meta_model.structure, meta_model.state
        partition = config.schedule.partition
        assert partition is not None
        self.plan, self.placement = plan, schedule.placement
        self._pp_rank, self._tp_rank = pp_rank, tp_rank
        self.owners, self.quantized = structure.owners, meta_model.quantized_names
        self.holders = structure.weight_ranks(partition, self.placement) | dict.fromkeys(vocab_parallel, (pp_rank,))
        self.parameter_names = [name for name, tensor in full_state.items() if isinstance(tensor, nn.Parameter)]

        self.shapes = {name: tensor.shape for name, tensor in full_state.items()}
        self.vocab_rows = {name: vocab_parallel[name] for name in full_state if name in vocab_parallel}
        expert_rows = {name: self.shapes[name][0] // plan.ep for name in plan.expert_weights}
        self._row_ranges = self.vocab_rows | {name: (ep_rank * rows, rows) for name, rows in expert_rows.items()}
        # The shapes of what this rank's tensor-parallel group holds between its ranks.
        self.stage_shapes = self.shapes | {
            name: torch.Size((rows, *self.shapes[name][1:])) for name, (_, rows) in self._row_ranges.items()
        }

        local_names = [name for name, ranks in self.holders.items() if pp_rank in ranks]
        matrices = meta_model.read_quantized([name for name in local_names if name in self.quantized], device)
        self.matrices = matrices
        unloaded = self._load_state(meta_model, config, [name for name in local_names if name not in matrices], device)
        self.parameters = {name: tensor for name, tensor in self.state.items() if isinstance(tensor, nn.Parameter)}
        self.store = WeightStore(self.state, meta_model.compute_dtypes, schedule.weight_versions, unloaded)
        self.working = self.store.working
        weights = {name: weight for name, weight in self.working.items() if name not in vocab_parallel}
        self.model = build_local_copy(meta_model, weights, matrices, device)
        self.context = op_context(self.model)

        spans = [range(*span) for span in pairwise(accumulate(partition, initial=0))]
        self.blocks = list(self.model.get_submodule(structure.blocks_name))
        self.blocks_by_stage = {stage: spans[stage] for stage, rank in enumerate(self.placement) if rank == pp_rank}
        self.local_blocks = [index for blocks in self.blocks_by_stage.values() for index in blocks]
        stage_of = structure.segment_stages(partition)
        stages = {name: {stage_of[owner] for owner in self.owners[name]} for name in self.parameters}
        stages |= {name: {self.placement.index(pp_rank)} for name in vocab_parallel}
        self.names_by_stage = {
            stage: [name for name in self.parameters if stage in stages[name]] for stage in self.blocks_by_stage
        }
        self.cuts: dict[int, Cut] = {}
        for stage, blocks in self.blocks_by_stage.items():
            last = stage == len(spans) - 1
            is_selective = not config.selective_blocks.isdisjoint(blocks)
            recomputed = config.selective_blocks if is_selective else config.recomputed_blocks
            spec = StageSpec(blocks, stage == 0, last, device, recomputed, meta_model.loss_fn, is_selective)
            if meta_model.sequential:
                self.cuts[stage] = SequentialCut(self.model, spec, meta_model.dtype)
            else:
                later_blocks = [index for index in self.local_blocks if blocks.stop <= index < spans[-1].start]
                self.cuts[stage] = LanguageModelCut(self.model, spec, structure, later_blocks)

    def _load_state(
        self, meta_model: MetaModel, config: PipelineConfig, names: list[str], device: torch.device
    ) -> set[str]:
        """Reads these weights into `self.state`. Returns the names of those that FSDP will load, which stay NaN."""
        parallel = config.parallel
        windows = {name: window for name in names if (window := self.window(name))}
        unloaded = set(names) & set(self.parameter_names) if parallel.fsdp else set()
        values = meta_model.read_weights([name for name in names if name not in unloaded], windows)
        # Sharding takes a parameter's data away, so none may then be the user's own object.
        may_share = parallel.tp == parallel.ep == 1 and not parallel.fsdp
        self.state: dict[str, Tensor] = {}
        for name in names:
            original, dtype = meta_model.state[name], meta_model.master_dtypes[name]
            if name in unloaded:
                shard = copy_window(original.to("meta"), windows.get(name)).detach()
                value = placeholder_like(shard, torch.nan, dtype, device)
            elif may_share and values[name] is original and (original.dtype, original.device) == (dtype, device):
                self.state[name] = original
                continue
            else:
                value = values[name].detach().to(device, dtype)
            is_parameter = isinstance(original, nn.Parameter)
            self.state[name] = nn.Parameter(value, original.requires_grad) if is_parameter else value
        in_order = [name for name in names if name in unloaded]
        self._unloaded_weights = _read_by_block(meta_model, in_order, windows) if unloaded else iter(())
        return unloaded

    def unloaded_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the names and values of the FSDP weights that are not loaded yet. Single use."""
        return self._unloaded_weights

    def window(self, name: str) -> Window | None:
        """Returns this rank's shard of a weight as (dim, start, length), or None if it holds all of it."""
        window = self.plan.shard_window(name, self.stage_shapes[name], self._tp_rank)
        if name not in self._row_ranges:
            return window
        start, length = self._row_ranges[name]  # of a vocabulary or of experts; tensor parallelism divides them further
        return (0, start + window[1], window[2]) if window else (0, start, length)

    def is_first_copy(self, name: str) -> bool:
        """Returns whether this is the first of the pipeline ranks that hold a weight, which may be tied."""
        return self.holders[name][0] == self._pp_rank

    def trainable_parameters(self, names: Iterable[str]) -> list[Tensor]:
        return [self.parameters[name] for name in names if self.parameters[name].requires_grad]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Puts the model in eval mode for a `with` block, and turns off any z-loss on its logits, such as Bamba's."""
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
        """Disables the adapter for a `with` block. Raises FullpipeError if that would not give the base model."""
        if not is_peft(self.model):
            raise FullpipeError("adapter=False needs a model with an adapter; pass lora_rank= to Pipeline.")
        if change := describe_base_changes(self.model):
            raise FullpipeError(
                f"adapter=False cannot give the base model, since {change}; "
                "take the reference's log-probabilities before the first step."
            )
        with compat.adapters_disabled(self.model):
            yield


def check_kernels(meta_model: MetaModel, device: torch.device) -> None:
    """Tries the kernels that `build_local_copy` would install, before weights take the GPU's memory."""
    grouped.check_kernels(meta_model, device)
    recurrent.kernels_pass(meta_model.model, meta_model.compute_dtype, device)
    liger.kernels_pass(meta_model.model, meta_model.compute_dtype, device)


def build_local_copy(
    meta_model: MetaModel, weights: dict[str, Tensor], matrices: Mapping[str, QuantizedMatrix], device: torch.device
) -> Any:
    """Returns a copy of the model that computes with `weights`, holds NaN for the rest, and splits its backward."""
    placeholders = {
        name: placeholder_like(tensor, torch.nan, meta_model.compute_dtypes[name], device)
        for name, tensor in meta_model.state.items()
        if name not in weights
    }
    model = copy_with_tensors(meta_model.model, placeholders | weights).to(device)
    install_quantized_linears(model, matrices)
    recurrent.install(model, meta_model.compute_dtype, device)
    liger.install(model, meta_model.compute_dtype, device)
    deferred.install(model)
    grouped.install(model)
    if device.type == "cuda":
        avoid_balance_loss_syncs(model)
    lazy.install(model)
    embedding.install(model)
    disable_gradient_checkpointing(model)
    return model


def _read_by_block(meta_model: MetaModel, names: list[str], windows: Windows) -> Iterator[tuple[str, Tensor]]:
    """Yields these weights with their names, reading one block's at a time."""
    for _, group in groupby(names, meta_model.structure.owners.__getitem__):
        block_names = list(group)
        values = dict(meta_model.read_weights(block_names, windows))
        for name in block_names:
            yield name, values.pop(name)
