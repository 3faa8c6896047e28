"""Saves a PEFT model's adapter from all ranks, as a folder that peft loads.

peft reads an adapter from one file, so the ranks write their parts and rank 0 merges them.
"""

import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from fullpipe.checkpoint.pretrained.writing import (
    DtypeCaster,
    StagingFolder,
    fsync_file,
    gather_lazily,
    write_safetensors,
)
from fullpipe.distributed.dtensors import local_tensor
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.lora import BaseChanges, base_weight_name, import_peft
from fullpipe.models.adapters.names import rename_adapter_config, rename_key, to_loadable_keys
from fullpipe.models.adapters.saved import PAD_TOKEN_KEY
from fullpipe.models.adapters.sources import ADAPTER_FILE, Provenance
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.loading.files import GENERATION_CONFIG_NAME
from fullpipe.models.tensors import state_tensors, state_with_aliases


def save_adapter(
    staging: StagingFolder,
    model: Any,
    tensors: dict[str, Tensor],
    cast: DtypeCaster,
    overwrite: bool,
    writer: bool,
    base: Provenance,
) -> None:
    """Writes the active adapter and any trained base weights. Collective: all ranks return, or all raise."""
    wanted = staging.run_on_rank_zero(lambda: adapter_names(model))
    to_save = {name: tensor for name, tensor in tensors.items() if name in wanted or tensor.requires_grad}

    def saved_dtype(name: str) -> torch.dtype:
        return cast(name, local_tensor(to_save[name].detach()), names=[base_weight_name(name) or name]).dtype

    def check_holds_no_model() -> None:
        if any(not file.name.startswith("adapter_") for file in staging.old_weight_files()):
            raise FullpipeError(
                f"{staging.folder} holds a whole model, which an adapter cannot replace; use another folder."
            )

    def write_part() -> None:
        with gather_lazily(to_save) as gathered:
            if writer:
                staging.check_shared()
                part = {name: tensor.cpu().contiguous() for name, tensor in gathered}
                save_file(part, staging.path / f"{staging.rank}.part")

    if cast.dtype is not None:
        # Each rank tries its own shards first, since one may overflow where no other does.
        dtypes = staging.run_on_all_ranks(lambda: {name: saved_dtype(name) for name in to_save})[staging.rank]
        to_save = {name: tensor.detach().to(dtypes[name]) for name, tensor in to_save.items()}
    staging.run_on_rank_zero(check_holds_no_model)
    with staging.transaction(overwrite):
        staging.run_on_all_ranks(write_part)
        staging.run_on_rank_zero(lambda: _merge_parts(staging.path, model, base))


def _peft_state_dict(model: Any, values: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the entries that peft would save, under its keys, if the model's weights had these values."""
    state = {alias: values[name] for name, (_, aliases) in state_with_aliases(model).items() for alias in aliases}
    # peft would store a grown embedding again beside the adapter's own copy of it.
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    embeddings = False if all(hasattr(layer, "modules_to_save") for layer in layers) else "auto"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`|Could not find a config file")
        selected: dict[str, Tensor] = import_peft().get_peft_model_state_dict(
            model, state, model.active_adapters[0], save_embedding_layers=embeddings
        )
    return selected


def _meta_state(model: Any) -> dict[str, Tensor]:
    return {name: torch.empty(tensor.shape, device="meta") for name, tensor in state_tensors(model).items()}


def adapter_names(model: Any) -> set[str]:
    """Returns the names of the model's weights that its saved adapter holds."""
    state, adapter = _meta_state(model), model.active_adapters[0]
    chosen = set(map(id, _peft_state_dict(model, state).values()))
    names = {name for name, tensor in state.items() if id(tensor) in chosen or adapter in name.split(".")}
    return names | BaseChanges.from_model(model).weights


def _merge_parts(staging: Path, model: Any, base: Provenance) -> None:
    """Merges the ranks' part files into the adapter's weight file, and writes its configs."""
    values: dict[str, Tensor] = {}
    for part in list(staging.glob("*.part")):
        values |= {name: tensor.clone() for name, tensor in load_file(part).items()}
        part.unlink()
    entries = _peft_state_dict(model, _meta_state(model) | values)
    if absent := [key for key, tensor in entries.items() if tensor.is_meta]:
        raise FullpipeError(f"no rank was given the adapter's {absent[0]} to save; give each weight to one rank.")
    # peft leaves out base weights that were unfrozen by hand, but loads them if they are there.
    chosen = set(map(id, entries.values()))
    for name, tensor in values.items():
        if id(tensor) not in chosen and model.active_adapters[0] not in name.split("."):
            entries[name] = tensor
    config = deepcopy(model.active_peft_config)
    if names := BaseChanges.from_model(model).names:
        config = rename_adapter_config(config, entries, names)
        entries = {rename_key(key, names): tensor for key, tensor in entries.items()}
    else:
        entries = to_loadable_keys(model, entries)
    padding = model.config.get_text_config().pad_token_id if is_classifier(model) else None
    metadata = base.to_metadata() | ({} if padding is None else {PAD_TOKEN_KEY: str(padding)})
    write_safetensors(staging / ADAPTER_FILE, entries, **metadata)
    fsync_file(staging / ADAPTER_FILE)
    config.inference_mode = True
    config.base_model_name_or_path = base.name or config.base_model_name_or_path or None
    config.save_pretrained(staging)
    if model.can_generate():
        model.generation_config.to_json_file(staging / GENERATION_CONFIG_NAME)
