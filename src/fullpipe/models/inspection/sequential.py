"""The structure of an nn.Sequential, whose layers are the blocks."""

from torch import nn

from fullpipe.costs.partition import PassTimes
from fullpipe.errors import FullpipeError
from fullpipe.models.inspection.structure import ModelStructure
from fullpipe.models.tensors import state_tensors

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def sequential_structure(model: nn.Sequential) -> ModelStructure:
    """Returns the structure of an nn.Sequential, or raises FullpipeError if micro-batching would change its result."""
    if type(model).forward is not nn.Sequential.forward or not len(model):
        raise FullpipeError(f"{type(model).__name__} has no layers or a forward of its own; use a plain nn.Sequential.")
    for name, module in model.named_modules():
        if isinstance(module, _BATCH_NORMS) and (module.training or module.running_mean is None):
            raise FullpipeError(
                f"layer {name} normalises by its batch, which micro-batches would change; "
                "freeze its statistics with eval(), or use GroupNorm or LayerNorm."
            )
    layer_tensors = [{id(tensor) for tensor in (*layer.parameters(), *layer.buffers())} for layer in model]
    owners = {
        name: frozenset([index for index, ids in enumerate(layer_tensors) if id(tensor) in ids] or [0])
        for name, tensor in state_tensors(model).items()
    }
    no_work = PassTimes(0.0, 0.0, 0.0)  # there is no embedding and no head
    return ModelStructure(
        model_type="nn.Sequential",
        blocks_name="",
        result_lengths=(None,) * len(model),
        boundaries=(),
        owners=owners,
        constraints=(),
        work=(no_work, *map(_estimate_work, model), no_work),
        shifts_labels=False,
    )


def _estimate_work(layer: nn.Module) -> PassTimes:
    tables = {module.weight for module in layer.modules() if isinstance(module, nn.Embedding)}
    sizes = {weight: weight.shape[-1] if weight in tables else weight.numel() for weight in layer.parameters()}
    used = 1.0 + sum(sizes.values())
    return PassTimes(used, used, sum(size for weight, size in sizes.items() if weight.requires_grad))
