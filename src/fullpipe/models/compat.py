"""All uses of names that are private, or may change between releases, in torch, transformers and other libraries."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field
from importlib import import_module
from itertools import chain
from re import search
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers.base import get_keys_to_not_convert as get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module as should_convert_module
from transformers.utils import chat_template_utils

_INITIALIZED = "_is_hf_initialized"

cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
efficient_attention_backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward
flash_attention = torch.ops.aten._flash_attention_forward
flash_attention_backward = torch.ops.aten._flash_attention_backward
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
grouped_mm = torch.ops.aten._grouped_mm


def flash_attention_2(backward: bool = False) -> Any:
    """Returns a varlen kernel of the package `flash-attn`, without its autograd function."""
    package = import_module("flash_attn.flash_attn_interface")
    return package._flash_attn_varlen_backward if backward else package._flash_attn_varlen_forward


def flash_attention_4(backward: bool = False) -> Any:
    """Returns a kernel of the package `flash-attn-4`, without its autograd function."""
    package = import_module("flash_attn.cute.interface")
    return package._flash_attn_bwd if backward else package._flash_attn_fwd


def initialize_buffers(model: PreTrainedModel) -> None:
    """Fills the buffers as `from_pretrained` does, and leaves the parameters open to a later initialisation."""
    for parameter in model.parameters():
        setattr(parameter, _INITIALIZED, True)
    model.initialize_weights()
    for item in (*model.modules(), *model.parameters(), *model.buffers()):
        vars(item).pop(_INITIALIZED, None)


def initialize_module(owner: PreTrainedModel, module: nn.Module) -> None:
    """Applies the `_init_weights` of `owner` to this one module. That may also touch the module's children."""
    with torch.no_grad():
        owner._init_weights(module)


def supports_sdpa(model: PreTrainedModel) -> bool:
    return bool(model._supports_sdpa)


def declared_ties(model: PreTrainedModel) -> dict[str, str]:
    """Maps each tied weight's name to the name under which transformers stores it."""
    return dict(model.all_tied_weights_keys)


def may_be_absent(model: PreTrainedModel, name: str) -> bool:
    """Returns whether the model expects checkpoints to omit this state dict entry."""
    patterns = model._keys_to_ignore_on_load_missing or ()
    return is_never_saved(model, name) or any(search(pattern, name) for pattern in patterns)


def is_never_saved(model: PreTrainedModel, name: str) -> bool:
    """Returns whether `save_pretrained` drops this state dict entry."""
    return name in (model._keys_to_ignore_on_save or ())


def to_checkpoint_layout(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames, splits and fuses state dict entries as `save_pretrained` does."""
    converted: dict[str, Tensor] = core.revert_weight_conversion(model, tensors)
    return converted


@dataclass
class Conversion:
    """The recipe by which some tensors of a checkpoint become some entries of the model's state dict."""

    targets: list[str]
    converter: Any = None  # None where one tensor is taken as it is
    sources: dict[str, list[str]] = field(default_factory=dict)  # checkpoint keys, by the pattern that they match

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.sources.values() for key in keys]

    @property
    def stacks_experts(self) -> bool:
        """Whether row i of the only target is made of each pattern's i-th key alone, as with fused experts."""
        if self.converter is None or len(self.targets) != 1:
            return False
        first, *rest = self.converter.operations
        stacks = isinstance(first, core.MergeModulelist) and first.dim == 0
        return stacks and all(isinstance(op, core.Concatenate) and op.dim > 0 for op in rest)

    def apply(self, model: PreTrainedModel, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Converts (pattern, tensor) pairs to the targets. Given a generator, each tensor is freed once it is used."""
        converter = deepcopy(self.converter)
        for pattern, tensor in tensors:
            converter.add_tensor(self.targets[0], pattern, pattern, tensor)
            del tensor
        converted = converter.convert(self.targets[0], model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def revert(self, model: PreTrainedModel, values: Mapping[str, Tensor], shape: tuple[int, ...]) -> dict[str, Tensor]:
        """Converts the targets' `values` back to checkpoint tensors. `shape` is the stored shape of the first key."""
        value = values[self.targets[0]]
        if self.converter is None:
            return dict.fromkeys(self.keys, value)
        first, *rest = self.converter.operations
        if not rest and getattr(first, "check_dims", False):  # transformers loads it either way round
            return dict.fromkeys(self.keys, value if value.shape == shape else value.transpose(first.dim0, first.dim1))
        single_conversion_model: Any = copy(model)
        single_conversion_model._weight_conversions = [self.converter]
        parts = to_checkpoint_layout(single_conversion_model, {name: values[name] for name in self.targets})
        by_pattern: dict[str, list[Tensor]] = {}
        for name in sorted(parts, key=core.dot_natural_key):
            by_pattern.setdefault(self.converter.rename_source_key(name)[1], []).append(parts[name])
        pairs = (zip(keys, by_pattern[pattern], strict=True) for pattern, keys in self.sources.items())
        return dict(chain.from_iterable(pairs))


def plan_conversions(model: PreTrainedModel, state: Mapping[str, Tensor], keys: Iterable[str]) -> dict[str, Conversion]:
    """Maps each entry of `state` to the conversion that makes it from a checkpoint with these keys. Reads no tensor."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, core.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, core.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    prefix, entries = model.base_model_prefix, dict(state)

    conversions: dict[str, Conversion] = {}
    # Natural order puts expert 10 after expert 9, and some renamings depend on the keys seen before.
    for key in sorted(keys, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, prefix, entries)
        if name not in entries and key in entries:
            name, pattern = key, None
        if name not in entries:
            continue
        if pattern is None:
            if (plain := conversions.setdefault(name, Conversion([name]))).converter is None:
                plain.sources[key] = [key]
            continue
        converter = by_pattern[pattern]
        targets = [name.replace(converter.target_patterns[0], target) for target in converter.target_patterns]
        conversion = conversions.setdefault(name, Conversion(targets, converter))
        if conversion.converter is not None:
            conversion.sources.setdefault(pattern, []).append(key)
    return {target: conversion for conversion in conversions.values() for target in conversion.targets}


def get_attn_implementation(config: Any) -> str:
    return str(config._attn_implementation)


def swap_attn_implementation(config: Any, name: str) -> str:
    """Sets the attention implementation in this config alone, unchecked, and returns the previous one."""
    fields = vars(config)
    before: str = fields["_attn_implementation_internal"]
    fields["_attn_implementation_internal"] = name
    return before


def has_hooks(module: nn.Module) -> bool:
    """Returns whether this module itself has forward or backward hooks."""
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def has_custom_loss_function(module: nn.Module) -> bool:
    """Returns whether a model object was given a `loss_function` that its config would not build."""
    return "_loss_function" in vars(module)


@contextmanager
def adapters_disabled(model: nn.Module) -> Iterator[None]:
    """Disables LoRA and trainable tokens. Unlike peft's `disable_adapter`, it leaves `requires_grad` alone."""
    adapted = (m for m in model.modules() if hasattr(m, "lora_A") or hasattr(m, "trainable_tokens_delta"))
    layers = {layer: vars(layer).get("_disable_adapters", False) for layer in adapted}
    for layer in layers:
        vars(layer)["_disable_adapters"] = True
    try:
        yield
    finally:
        for layer, before in layers.items():
            vars(layer)["_disable_adapters"] = before


def fp32_patterns(model: object, dtype: torch.dtype = torch.bfloat16) -> list[str]:
    """Returns regular expressions for the weights that transformers keeps in fp32 when the others are in `dtype`."""
    names = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    return [pattern.replace("*", ".*") for name in names for pattern in getattr(model, name, None) or ()]


def patch_recompile_limit(recompile_limit: int) -> Any:
    """Returns a context in which torch.compile may build up to `recompile_limit` graphs for one function."""
    return torch._dynamo.config.patch(recompile_limit=recompile_limit)


def prefer_oldest_graph() -> None:
    """Makes torch.compile run the oldest graph whose guards pass, and not the most recently used, from now on."""
    cast(Any, torch._C._dynamo.eval_frame)._set_lru_cache(False)


def fast_apply(function: Any) -> Callable[..., Any]:
    """Returns an autograd function's `apply` without its Python preamble, which serves only functorch and compile."""
    direct = cast(Any, super(torch.autograd.Function, function)).apply
    return lambda *inputs: function.apply(*inputs) if torch.compiler.is_compiling() else direct(*inputs)


def run_backward(edges: Sequence[Any], grads: Sequence[torch.Tensor]) -> None:
    """Runs `torch.autograd.backward` from these edges without its Python checks, which the engine repeats."""
    torch.autograd.graph._engine_run_backward(
        tuple(edges), tuple(grads), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def suspend_function_mode(mode: Any) -> AbstractContextManager[object]:
    """Returns a context without this `TorchFunctionMode`, if it is the innermost one."""
    overrides: Any = torch.overrides
    return overrides._pop_mode_temporarily() if overrides._get_current_function_mode() is mode else nullcontext()


def version_of(tensor: torch.Tensor) -> int:
    """Returns the tensor's version counter, which counts its in-place modifications."""
    return tensor._version


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear` computed by oneDNN, which torch does not choose by itself in fp32."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return output


def onednn_has_bf16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


traced_assert = torch._check  # an assert that torch.compile turns into a guard
assert_async = torch._assert_async  # checks a condition on the device, with no device-to-host sync


def strided_shard_placement(tp: int) -> Any:
    """Returns the placement that `fully_shard` gives to dimension 0 when it is already split `tp` ways."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(0, split_factor=tp)


def start_all_gather(full: torch.Tensor, shard: torch.Tensor, group: Any) -> Any:
    """Starts an all-gather of `shard` into `full`, and returns its handle. torch 2.13 renamed the collective."""
    start = getattr(torch.distributed, "all_gather_single", None) or torch.distributed.all_gather_into_tensor
    return start(full, shard, group=group, async_op=True)


def start_reduce_scatter(shard: torch.Tensor, full: torch.Tensor, group: Any) -> Any:
    """Starts a reduce-scatter of `full` into `shard`, and returns its handle. torch 2.13 renamed the collective."""
    start = getattr(torch.distributed, "reduce_scatter_single", None) or torch.distributed.reduce_scatter_tensor
    return start(shard, full, group=group, async_op=True)


def is_experts_module(module: nn.Module) -> bool:
    """Returns whether the module implements transformers' experts interface (`use_experts_implementation`)."""
    return all(hasattr(module, name) for name in ("num_experts", "has_gate", "is_transposed"))


def narrow_expert_adapter(wrapper: Any, select_local: Callable[[Tensor], Tensor]) -> None:
    """Makes peft's `ParamWrapper` apply only the local experts' part of its adapter, which stays unsharded."""
    if factors := getattr(wrapper, "get_delta_factors", None):
        wrapper.get_delta_factors = lambda name: (*map(select_local, (found := factors(name))[:2]), *found[2:])
    else:
        delta = wrapper.get_delta_weight
        wrapper.get_delta_weight = lambda *args, **kwargs: select_local(delta(*args, **kwargs))


# The layers of a `DynamicCache` that generation knows. By name, since older releases of transformers lack some.
PAGEABLE_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}


def has_recurrent_state(layer: Any) -> bool:
    return hasattr(layer, "has_previous_state")


def unregistered_cache_layer_class(name: str, bases: tuple[type, ...]) -> type:
    """Returns a subclass of a transformers cache layer that does not replace its base in transformers' registry."""
    return type(name, bases, {"layer_type": None, "_layer_type": None})


def mark_as_continuing(layer: Any, tokens: int) -> None:
    """Marks a recurrent cache layer as already holding the state of `tokens` tokens."""
    if hasattr(layer, "cumulative_length_linear"):  # masks are made from it
        layer.cumulative_length_linear.fill_(tokens)
    before = layer.has_previous_state
    layer.has_previous_state = dict.fromkeys(before, True) if isinstance(before, dict) else True


def plain_chat_renderer(tokenizer: Any, source: str) -> Callable[[list[dict[str, str]], bool], str] | None:
    """Returns a function that renders messages and `add_generation_prompt`, or None if the class has its own way.

    For messages of only a role and a text it equals `apply_chat_template`, which spends longer on converting richer
    inputs than on rendering.
    """
    if type(tokenizer).apply_chat_template is not PreTrainedTokenizerFast.apply_chat_template:
        return None
    template = chat_template_utils._compile_jinja_template(source)
    fixed = {**template.globals, **tokenizer.special_tokens_map, "tools": None, "documents": None}

    def render(messages: list[dict[str, str]], prompt: bool) -> str:
        variables = {**fixed, "messages": messages, "add_generation_prompt": prompt}
        return "".join(template.root_render_func(template.new_context(variables, shared=True)))

    return render


def plain_backend(tokenizer: Any) -> Any:
    """Returns the `tokenizers.Tokenizer` that a plain call uses, or None if the class does more than call one."""
    kind, plain = type(tokenizer), PreTrainedTokenizerFast
    if kind._encode_plus is not plain._encode_plus or kind.__call__ is not plain.__call__:
        return None
    tokenizer("")  # each call leaves its truncation and padding in the backend
    return tokenizer.backend_tokenizer


def transformers_response_templates() -> list[dict[str, Any]]:
    """Returns the response templates that transformers' own server uses for tokenizers that have none."""
    with suppress(ImportError):
        from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

        return list(_RESPONSE_TEMPLATE_FALLBACKS.values())
    return []


def trl_response_templates() -> list[dict[str, Any]]:
    """Returns all of TRL's response templates. Its public function needs an exact match of the chat template."""
    from trl import chat_template_utils

    values = (value for name, value in vars(chat_template_utils).items() if name.endswith("_template"))
    return [value for value in values if isinstance(value, dict) and "fields" in value]


def hook_clip_grad_norm(check: Callable[[list[Tensor]], None]) -> None:
    """Patches `torch.nn.utils.clip_grad_norm_`, which has no hook, to call `check` on its parameters first."""
    module: Any = torch.nn.utils.clip_grad
    scale = module._clip_grads_with_norm_

    def checked(parameters: Any, *args: Any, **kwargs: Any) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        check(parameters)
        scale(parameters, *args, **kwargs)

    module._clip_grads_with_norm_ = checked


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_remote_class(model_or_config: Any) -> bool:
    """Returns whether the object's class came with a model's own code and was registered for an Auto class."""
    return model_or_config._auto_class is not None


def registered_hooks(module: nn.Module) -> list[Any]:
    """Returns the hooks of every kind that are registered on this module itself."""
    tables = (hooks for name, hooks in vars(module).items() if name.endswith("_hooks") and isinstance(hooks, dict))
    return [hook for hooks in tables for hook in hooks.values()]


def nccl_has_started() -> bool:
    """Returns whether any process group of this process has an NCCL communicator yet."""
    groups: Any = torch.distributed.distributed_c10d._world.pg_map
    cuda = torch.device("cuda")
    backends = (group._get_backend(cuda) for group in groups if cuda in group._device_types)
    return any(getattr(backend, "_is_initialized", bool)() for backend in backends)


def skips_expert_sentinels(experts: Any) -> bool:
    """Returns whether the module's implementation leaves out the choices whose index is its number of experts."""
    return experts.config._experts_implementation in ("auto", "grouped_mm", "batched_mm")


@contextmanager
def expert_sentinels(experts: nn.Module) -> Iterator[None]:
    """Tells an experts module, for a `with` block, that some indices may be its number of experts."""
    before = vars(experts).get("_is_expert_parallel", False)
    vars(experts)["_is_expert_parallel"] = True
    try:
        yield
    finally:
        vars(experts)["_is_expert_parallel"] = before


def optional_kernel(function: Any) -> tuple[str, Callable[..., Any], bool] | None:
    """Takes apart a function of transformers' that uses an optional package's kernel, and returns None for any other.

    The parts are the package's import name, the reference in plain torch, and whether the package was found.
    """
    pending = [type(function).forward if isinstance(function, nn.Module) else function]
    while pending:
        if inspect.isfunction(candidate := pending.pop()) and candidate.__closure__:
            cells = inspect.getclosurevars(candidate).nonlocals
            if {"package", "torch_function", "is_new_implementation"} <= cells.keys():
                return cells["package"], cells["torch_function"], cells["is_new_implementation"]
            pending += [cells[name] for name in ("func", "fn") if name in cells]  # the `kernels` package's wrapper
    return None


def apply_liger_kernels(model: nn.Module) -> None:
    """Patches a model's layers with Liger's kernels, as transformers' Trainer does, but leaves its loss alone."""
    patch = import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance
    patch(model, cross_entropy=False, fused_linear_cross_entropy=False)


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Does what `CUDAGraph.capture_end` skips before torch 2.13 if the capture is invalid."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def mark_dynamic(tensor: Tensor, dim: int, hint: int | None = None) -> None:
    """Marks a dimension as dynamic, so that torch.compile builds one graph for all its sizes from the first call.

    With `hint`, the graph is traced and tuned as if the dimension had that size, whatever size it first has.
    """
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
    if hint:
        vars(tensor).setdefault("_dynamo_hint_overrides", {})[dim] = hint


def compile_graph(
    graph: Any, inputs: Sequence[Any], backend: str, options: Mapping[str, Any], saves_least: bool = False
) -> Callable[..., Any]:
    """Compiles a graph that torch.compile has traced, and its backward at once. `options` are Inductor's.

    With `saves_least`, the backward recomputes cheap ops wherever that saves memory, and not only where it is free.
    """
    from torch._functorch import config

    compiler: Any = torch._dynamo.lookup_backend(backend)
    bans = ("materialized_backward", "used_far_apart", "long_fusible_chains") if saves_least else ()
    with config.patch({"force_non_lazy_backward_lowering": True} | {f"ban_recompute_{ban}": False for ban in bans}):
        return cast(Any, compiler(graph, inputs, **({"config_patches": options} if backend == "inductor" else {})))  # type: ignore[no-any-return]


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that runs a graph of `function` if torch.compile has one that fits, and else runs eagerly."""
    return cast(Callable[..., Any], cast(Any, torch._dynamo).run(function))


def inductor_pass(transform: Callable[[Any], None], source: str) -> Any:
    """Returns `transform` as a custom pass over Inductor's graphs, whose caches it keys by the file `source`."""
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    methods = {"__call__": staticmethod(transform), "uuid": staticmethod(lambda: get_hash_for_files((source,)))}
    return type("Pass", (CustomGraphPass,), methods)()


def wrap_expert_gate(module: nn.Module, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces the gated activation of an experts module, if it has one, by `wrap` of it."""
    if is_experts_module(module) and hasattr(module, "_apply_gate"):
        vars(module)["_apply_gate"] = wrap(cast(Any, module)._apply_gate)


def pin_grouped_experts(experts: Any) -> None:
    """Keeps transformers' "auto" from choosing `batched_mm`, which copies an expert's weights for each token."""
    if experts.config._experts_implementation == "auto":
        experts.config._experts_implementation = "grouped_mm"
