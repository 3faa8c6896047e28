"""Builds a tiny model of the same architecture as a large one, from its config alone.

The config is shrunk by rules that go by the names of its fields. A field that no rule names keeps its value.
"""

import copy
import math
import re
from collections.abc import Hashable, Mapping
from contextlib import suppress
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models.blocks import find_blocks_name
from fullpipe.models.loading.source import DEPTH_NAMES, build_model
from fullpipe.models.randomness import NOISE_NAMES

ConfigFields = dict[str, Any]

TINY_VOCAB_SIZE = 128
_SLIDING_WINDOW = 5  # shorter than a test row, so that windows and chunks take effect

_HEAD_DIM, _ROTARY_DIM = 16, 8
_MAX_PARAMETERS = 50_000_000
_MAX_WIDE_PARAMETERS = 500_000_000
_WIDE_MLP_WIDTHS = (math.inf, 2048, 256, 32)
_WIDE_SCAN_CHUNK = 32  # Mamba 2's scan in plain torch may hold chunk² × heads × state values for each row
_NOISE_STD = 0.1
_NUM_EXPERTS = 8
_MAX_POSITIONS = 4096
_INIT_STD = 0.05

_WIDTH_NAMES = ("hidden_size", "d_model", "n_embd", "emb_dim", "embedding_dim")
_QUERY_HEADS = r"(.*attention_heads(_per_layer)?|(num|n)_heads?)"
_KEY_HEADS = r".*(key_value_heads|kv_heads|kv_n_heads|query_groups)"

_INTERMEDIATE_NAMES = r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|_ff_dim|mlp_dim)|dff|d_ff|dim_ff|[dn]_inner"
_OTHER_WIDTHS = r".*(_dim|_width|_channels?|(hidden|embedding|input|output|forward|proj)_size.*)"
_VOCAB_NAMES = r"ngram_vocab_size_base|.*vocab_size.*|.*_vocab|vocab_offset|codebook_size"
_TOKEN_NAMES = r".*token_(id|index)"


class _TinySizes(NamedTuple):
    """The tiny copy's sizes. Beyond tp=2 they grow, so that each rank has a KV head and two query heads."""

    tp: int
    positions: int
    experts: int
    heads: int
    width: int


def shrink_config(fields: Mapping[str, Any], tp: int = 1, positions: int = 0, ep: int = 1) -> ConfigFields:
    """Returns the fields with small widths, few heads and experts, a short window and no dropout, sub-configs too."""
    heads = 2 * max(2, tp)
    experts = math.lcm(_NUM_EXPERTS, ep * tp) if ep > 1 else _NUM_EXPERTS
    return _shrink_fields(fields, {}, _TinySizes(tp, max(positions, _MAX_POSITIONS), experts, heads, heads * _HEAD_DIM))


def _config_depth(fields: Mapping[str, Any]) -> int | None:
    text = fields.get("text_config") or fields
    return next((text[name] for name in DEPTH_NAMES if type(text.get(name)) is int), None)


def truncate_layers(fields: Mapping[str, Any], depth: int) -> ConfigFields:
    """Returns the fields of a config that has only the text decoder's first `depth` layers."""
    if fields.get("text_config"):
        return {**fields, "text_config": truncate_layers(fields["text_config"], depth)}
    full_depth, truncated = _config_depth(fields), dict(fields)
    for name, value in fields.items():
        if name in DEPTH_NAMES and value == full_depth:
            truncated[name] = depth
        elif isinstance(value, list | tuple) and len(value) == full_depth:
            truncated[name] = value[:depth]
    return truncated


def _field_limits(size: _TinySizes) -> tuple[tuple[str, int | None], ...]:
    """Returns (pattern, limit) pairs. The first pattern that matches a field's name caps it; None keeps its value."""
    return (
        (r".*(image|patch|feature|kernel|stride)_size|.*_conv_kernel_dim|.*_base_size|dim_model_base", None),
        (_VOCAB_NAMES, TINY_VOCAB_SIZE),
        (r"(sliding|attention|keep)_window(_size)?|window_size", _SLIDING_WINDOW),
        (r"attention_chunk_size|.*attention_window_len", _SLIDING_WINDOW),
        (r"local_attention|(mamba_)?chunk_size|index_topk", 8),
        (r"max_(position_embeddings|seq_len)|n_positions", size.positions),
        (r"(swa_)?qk_rope_head_dim|rotary_dim", _ROTARY_DIM),
        (r"(swa_)?qk_head_dim", _HEAD_DIM + _ROTARY_DIM),
        (r".*(head_?dim|d_head|dim_head|head_size)|kv_channels|d_kv", _HEAD_DIM),
        (r".*mamba.*_heads", 2 * size.width // _HEAD_DIM),
        (r"linear_num_key_heads|n_groups?|.*_n_?groups|o_groups", size.heads // 2),
        (r"index_num_heads|num_expert_group", 2),
        (r".*_heads", size.heads),
        (r"topk_group", 1),
        (r".*experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts", 2),
        (r".*shared_experts", 2),
        (r".*_experts|zero_expert_num", size.experts),
        (r".*(_rank|d_state|state_size)|hidden_size_per_layer_input", _HEAD_DIM),
        (r"mamba_d_ssm", 2 * size.width),
        (r"hidden_size_global", size.width),
        (r"(block_multiple|.*round_up_to_multiple)_of", 8),
    )


def _shrink_fields(fields: Mapping[str, Any], outer: Mapping[str, Any], size: _TinySizes) -> ConfigFields:
    """Shrinks the fields of one config, whose enclosing configs have the fields `outer`."""
    known = {**outer, **fields}
    small = {name: _shrink_field(str(name), value, known, size) for name, value in fields.items()}
    for prefix in ("", "swa_"):
        # With latent attention, head_dim repeats the rotary part of a head, or the whole of it.
        head, rotary, plain = (prefix + name for name in ("head_dim", "qk_rope_head_dim", "qk_nope_head_dim"))
        if fields.get(head) and known.get(rotary) and known.get(plain):
            small_rotary, small_plain = (_shrink_size(name, known[name], known, size) for name in (rotary, plain))
            sizes = {known[rotary]: small_rotary, known[rotary] + known[plain]: small_rotary + small_plain}
            small[head] = sizes.get(fields[head], small[head])
    if all(type(fields.get(name)) is int for name in ("mamba_d_ssm", "mamba_n_heads", "mamba_d_head")):
        small["mamba_d_ssm"] = small["mamba_n_heads"] * small["mamba_d_head"]
    if all(type(fields.get(name)) is int for name in ("expand", "num_heads", "head_dim")):
        small["num_heads"] = small["expand"] * size.width // small["head_dim"]  # an SSM's heads fill its width
    return small


def _shrink_field(name: str, value: Any, known: Mapping[str, Any], size: _TinySizes) -> Any:
    """Returns the tiny value of a field of any type. `known` holds the original values of the fields around it."""
    if name == "mrope_section":  # divides the rotary frequencies as evenly as possible
        size_each, extra = divmod(_rotary_pairs(known), len(value) or 1)
        return [size_each + (index < extra) for index in range(len(value))]
    if name in ("short_factor", "long_factor"):
        return list(islice(cycle(value), _rotary_pairs(known)))
    if name in ("vision_config", "audio_config") and value:
        # Text never runs these towers, and they must not outweigh the decoder's blocks.
        depths = [other for other in (*DEPTH_NAMES, "depth", "num_blocks") if type(value.get(other)) is int]
        value = {**value, **{other: min(value[other], 2) for other in depths}}
    if isinstance(value, dict):
        return value if name in ("id2label", "label2id") else _shrink_fields(value, known, size)
    if isinstance(value, list | tuple):
        return type(value)(_shrink_field(name, item, known, size) for item in value)
    if type(value) in (int, float) and re.fullmatch(NOISE_NAMES, name):
        return type(value)(0)
    if type(value) is float and name in ("initializer_range", "init_std"):
        return _INIT_STD
    return _shrink_size(name, value, known, size) if type(value) is int and value > 0 else value


def _shrink_size(name: str, value: int, known: Mapping[str, Any], size: _TinySizes) -> int:
    """Returns the tiny value of a positive integer field."""
    if re.fullmatch(_TOKEN_NAMES, name):
        # Ids that lie beyond the small vocabulary move to its upper half, which test rows leave out.
        return value if value < TINY_VOCAB_SIZE else TINY_VOCAB_SIZE // 2 + value % (TINY_VOCAB_SIZE // 2)
    if re.fullmatch(_QUERY_HEADS, name):
        return size.heads
    if re.fullmatch(_KEY_HEADS, name):
        equal = any(value == heads for other, heads in known.items() if re.fullmatch(_QUERY_HEADS, str(other)))
        shared = min(value, 2) if size.tp == 1 else math.gcd(value, size.tp)
        return size.heads if equal else shared
    for pattern, limit in _field_limits(size):
        if re.fullmatch(pattern, name):
            return min(value, limit or value)
    if name in _WIDTH_NAMES:
        return size.width
    if re.fullmatch(_INTERMEDIATE_NAMES, name) or re.fullmatch(_OTHER_WIDTHS, name):
        width = next((known[other] for other in _WIDTH_NAMES if known.get(other)), None)
        return size.width * value // width if width and value in (width, 2 * width) else min(value, size.width * 3 // 4)
    return value


def _rotary_pairs(known: Mapping[str, Any]) -> int:
    """Returns the number of rotary frequencies in one of the tiny copy's heads."""
    head = _ROTARY_DIM if known.get("qk_rope_head_dim") else _HEAD_DIM
    return int(head * (known.get("partial_rotary_factor") or 1)) // 2


class NoTinyCopyError(FullpipeError):
    """The error for a model that has no tiny version which transformers can run. The model itself may be fine."""

    @classmethod
    def for_config(cls, config: PreTrainedConfig, reason: str) -> "NoTinyCopyError":
        return cls(f"this {config.model_type} model cannot be built small, so it cannot be checked: {reason}.")


def build_tiny_copy(
    config: PreTrainedConfig, blocks: int | None = None, seed: int = 0, tp: int = 1, positions: int = 0, ep: int = 1
) -> PreTrainedModel:
    """Returns a tiny fp32 model of this architecture, with random weights and in train mode.

    It has `blocks` blocks, or more if it needs them to have every kind of block; None keeps the depth. Where `tp`
    divides the model's head counts it divides the copy's too, and likewise `ep` × `tp` the number of experts.
    """
    try:
        fields = shrink_config(config.to_dict(), tp, positions, ep)
        with torch.device("meta"):
            try:
                full_depth = _build_from_fields(config, fields)
            except Exception:  # a config that is already tiny may have sizes that conflict with the shrunk ones
                fields = config.to_dict()
                full_depth = _build_from_fields(config, fields)
                if full_depth.num_parameters() > _MAX_PARAMETERS:
                    raise
        if blocks is not None:
            fields = _drop_redundant_blocks(config, fields, _block_signatures(full_depth), blocks)
        with torch.device("meta"):
            size = _build_from_fields(config, fields).num_parameters()
        if size > _MAX_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
        return _build_for_trials(config, fields, seed)
    except Exception as error:
        raise NoTinyCopyError.for_config(config, summarize_error(error)) from error


def build_wide_copy(config: PreTrainedConfig) -> PreTrainedModel:
    """Returns a copy like `build_tiny_copy`'s, with one block of each kind, but with the real widths and heads.

    Its MLPs are narrowed only if it would be too large otherwise.
    """
    size = _TinySizes(1, _MAX_POSITIONS, _NUM_EXPERTS, 4, 4 * _HEAD_DIM)
    with torch.device("meta"):
        for mlp_width in _WIDE_MLP_WIDTHS:
            fields = _narrow_fields(config.to_dict(), mlp_width, size)
            fields = _drop_redundant_blocks(config, fields, _block_signatures(_build_from_fields(config, fields)), 1)
            if _build_from_fields(config, fields).num_parameters() <= _MAX_WIDE_PARAMETERS:
                break
        else:
            if _config_depth(fields) == _config_depth(config.to_dict()):
                fields = _drop_repeated_layer_types(config, fields)
    return _build_for_trials(config, fields, seed=0)


def _drop_repeated_layer_types(config: PreTrainedConfig, fields: ConfigFields) -> ConfigFields:
    """Returns the fields truncated by `layer_types` alone, for a model whose blocks also differ by their depth."""
    with suppress(Exception):  # it may have no such list, or not build at another depth
        types = (fields.get("text_config") or fields)["layer_types"]
        depth = max(map(types.index, types)) + 1
        truncated = truncate_layers(fields, depth)
        text = truncated.get("text_config") or truncated
        if overrides := text.get("per_layer_config"):
            text["per_layer_config"] = {layer: values for layer, values in overrides.items() if int(layer) < depth}
        _build_from_fields(config, truncated)
        return truncated
    return fields


def _narrow_fields(fields: Mapping[str, Any], mlp_width: float, size: _TinySizes) -> ConfigFields:
    """Returns the fields with a tiny vocabulary and towers, no dropout, short scans, and no MLP over `mlp_width`."""
    narrow = dict(fields)
    for name, value in fields.items():
        if re.fullmatch(f"{_VOCAB_NAMES}|{_TOKEN_NAMES}|{NOISE_NAMES}|(vision|audio)_config", str(name)):
            narrow[name] = _shrink_field(name, value, fields, size)
        elif isinstance(value, dict):
            narrow[name] = _narrow_fields(value, mlp_width, size)
        elif type(value) is int and re.fullmatch(_INTERMEDIATE_NAMES, str(name)):
            narrow[name] = min(value, mlp_width)
        elif type(value) is int and name in ("chunk_size", "mamba_chunk_size"):
            narrow[name] = min(value, _WIDE_SCAN_CHUNK)
    return narrow


def _build_for_trials(config: PreTrainedConfig, fields: ConfigFields, seed: int) -> PreTrainedModel:
    """Builds the model in train mode, with no dropout, and with weights under which every gradient tells something."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would seed the GPUs too
        tiny_copy = _build_from_fields(config, fields)
    for module in tiny_copy.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # a few rates are not in the config
    for name, weight in tiny_copy.named_parameters():
        if name.endswith("A_log"):  # an SSM state that decays within one token tests nothing, and its gradient is noise
            weight.data.clamp_(max=0)
    perturb_constant_weights(tiny_copy, seed)
    tiny_copy.train()
    return tiny_copy


def count_blocks(model: nn.Module) -> int:
    return len(list(model.get_submodule(find_blocks_name(model)).children()))


def perturb_constant_weights(model: nn.Module, seed: int) -> None:
    """Adds noise to each weight whose values are all equal. A zero weight would make other gradients zero."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
                weight.add_(torch.randn(weight.shape, generator=generator), alpha=_NOISE_STD)


def _build_from_fields(like: PreTrainedConfig, fields: ConfigFields) -> PreTrainedModel:
    fields = {name: value for name, value in fields.items() if name != "quantization_config"}
    return build_model(type(like).from_dict(copy.deepcopy(fields)))


def _drop_redundant_blocks(
    config: PreTrainedConfig, fields: ConfigFields, signatures: list[Hashable], minimum: int
) -> ConfigFields:
    """Returns the fields truncated to the fewest blocks, but at least `minimum`, that include every block signature."""
    blocks = max(minimum, *(signatures.index(signature) + 1 for signature in signatures))
    if blocks < len(signatures) == _config_depth(fields):
        truncated = truncate_layers(fields, blocks)
        # A config may state its pattern in a way that holds at the full depth only.
        with suppress(Exception), torch.device("meta"):
            if _block_signatures(_build_from_fields(config, truncated)) == signatures[:blocks]:
                return truncated
    return fields


def _block_signatures(model: Any) -> list[Hashable]:
    """Returns what tells the kinds of block apart: their modules, flags and shapes, and their `layer_types` entry."""
    blocks = model.get_submodule(find_blocks_name(model))
    types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return [(tuple(types[i : i + 1]), *map(_module_signature, block.modules())) for i, block in enumerate(blocks)]


def _module_signature(module: nn.Module) -> tuple[object, ...]:
    public = ((name, value) for name, value in vars(module).items() if not name.startswith("_"))
    flags = tuple((name, value) for name, value in public if isinstance(value, bool | str | None))
    return type(module), flags, tuple(weight.shape for weight in module.parameters(recurse=False))
