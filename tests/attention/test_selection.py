"""Which kernel each card, package and model gets, and what its trial catches. The kernels are stand-ins on the CPU."""

import pytest
import torch
import transformers

from fullpipe.attention import check
from fullpipe.attention.kernels import flash, selection, trials
from fullpipe.attention.kernels.arguments import AttentionSpec
from fullpipe.attention.kernels.cudnn import Cudnn
from fullpipe.kernel_guard import trial, verdicts
from fullpipe.kernel_guard.compare import KernelMismatchError
from fullpipe.models.meta_model import MetaModel
from tests.attention import stand_ins

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
LLAMA = AttentionSpec(2, 1, 128, 128, torch.bfloat16)
GEMMA2 = AttentionSpec(2, 1, 256, 256, torch.bfloat16, window=64, softcap=50.0)
DEEPSEEK = AttentionSpec(1, 1, 192, 128, torch.bfloat16)
FA2, FA3, FA4 = "flash-attn", "flash-attn-3", "flash-attn-4"
ROUND = 4096


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """`machine(capability, *packages)` sets up a GPU, whose trials are listed in `tried` and pass unless `failing`."""

    def run_trial(guard, device):
        set_up.tried.append(guard.name)
        return trial.Outcome("it crashed" if guard.name.startswith(set_up.failing) else None)

    def set_up(capability, *packages):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        stand_ins.install_packages(monkeypatch, *packages)

    set_up.tried, set_up.failing = [], ()
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr("fullpipe.models.devices._has_triton", lambda: True)
    monkeypatch.setattr(verdicts, "VERDICTS", verdicts.Verdicts())
    monkeypatch.setattr(verdicts, "cache_home", lambda: tmp_path)
    monkeypatch.setattr(verdicts, "describe_device", str)
    monkeypatch.setattr(trial, "run_in_child", run_trial)
    return set_up


def chosen(spec, length=0):
    return "Flex" if selection.uses_flex(spec, GPU) else repr(selection.choose_kernel(spec, GPU, length))


@pytest.mark.always
@pytest.mark.parametrize(
    ("capability", "packages", "spec", "length", "kernel"),
    [
        ((9, 0), (FA2, FA3, FA4), LLAMA, ROUND, "Flash3"),
        ((9, 0), (FA4,), LLAMA, 0, "Flash4"),
        ((10, 0), (FA3, FA4), LLAMA, ROUND, "Flash4"),
        ((8, 9), (FA2, FA3, FA4), LLAMA, ROUND, "TorchFlash"),
        ((12, 0), (FA3, FA4), LLAMA, ROUND, "TorchFlash"),
        ((9, 0), (), LLAMA, ROUND, "Cudnn"),
        ((10, 0), (), LLAMA, 1024, "Cudnn"),
        ((9, 0), (), LLAMA._replace(sliced=True), ROUND, "TorchFlash"),
        ((9, 0), (), LLAMA, 4000, "TorchFlash"),
        ((9, 0), (), LLAMA, 0, "TorchFlash"),
        ((9, 0), (), LLAMA._replace(window=128), ROUND, "TorchFlash"),
        ((9, 0), (), LLAMA._replace(deterministic=True), ROUND, "TorchFlash"),
        ((9, 0), (FA3, FA4), LLAMA._replace(dropout=0.1), ROUND, "TorchFlash"),
        ((9, 0), (FA3,), GEMMA2, 0, "Flash3"),
        ((9, 0), (FA3,), GEMMA2._replace(deterministic=True), 0, "Flex"),
        ((8, 9), (FA2,), GEMMA2, 0, "Flash2"),
        ((8, 9), (), GEMMA2, 0, "Flex"),
        ((8, 9), (), GEMMA2._replace(sliced=True), 0, "FlexTiles"),
        ((9, 0), (FA3,), GEMMA2._replace(dtype=torch.float32), 0, "None"),
        ((10, 0), (FA4,), DEEPSEEK, 0, "Flash4"),
        ((10, 0), (FA4,), DEEPSEEK._replace(value_dim=192), 0, "TorchFlash"),
        ((9, 0), (FA3,), LLAMA._replace(head_dim=512, value_dim=512), 0, "MemoryEfficient"),
        ((9, 0), (FA3,), LLAMA._replace(dtype=torch.float32), ROUND, "MemoryEfficient"),
        ((7, 5), (), LLAMA._replace(dtype=torch.float16), 0, "MemoryEfficient"),
        ((7, 5), (), LLAMA, 0, "None"),
    ],
)
def test_each_case_gets_the_fastest_kernel_that_can_take_it(machine, capability, packages, spec, length, kernel):
    machine(capability, *packages)
    assert chosen(spec, length) == kernel
    assert len(machine.tried) == (kernel != "None")


def test_a_kernel_that_fails_its_trial_gives_way_to_the_next_and_the_run_says_so(machine, caplog):
    machine((9, 0), FA3, FA4)
    machine.failing = ("FlashAttention", "FlexAttention")
    assert [chosen(GEMMA2), chosen(GEMMA2), chosen(LLAMA)] == ["None", "None", "MemoryEfficient"]
    gemma2 = "(2/1 heads of 256, bfloat16, window 64, soft cap 50) failed on this GPU, so attention runs on"
    assert caplog.messages[:3] == [
        f"FlashAttention 3 {gemma2} FlashAttention 4: it crashed.",
        f"FlashAttention 4 {gemma2} FlexAttention: it crashed.",
        f"FlexAttention {gemma2} plain matmuls: it crashed.",
    ]
    assert len(caplog.messages) == 6


def test_a_kernel_that_raises_in_mid_run_is_given_up_but_not_for_a_lack_of_memory(machine, caplog):
    def run_with(error):
        def run(kernel):
            if isinstance(kernel, flash.Flash4):
                raise error
            return repr(kernel)

        return selection.run_fastest(run, LLAMA, GPU)

    machine((10, 0), FA4)
    with pytest.raises(torch.OutOfMemoryError):
        run_with(torch.OutOfMemoryError())
    assert [chosen(LLAMA), run_with(AssertionError("no such variant")), chosen(LLAMA)] == [
        "Flash4",
        *["TorchFlash"] * 2,
    ]
    (message,) = caplog.messages
    assert "so attention runs on FlashAttention 2" in message and "no such variant" in message


def test_a_models_kernels_are_tried_at_its_own_sizes_without_weights(machine):
    def tried(config, **layout):
        machine.tried.clear()
        check.check_kernels(MetaModel(config, torch.bfloat16), GPU, **layout)
        return machine.tried

    machine((9, 0))
    assert tried(transformers.Gemma2Config(num_hidden_layers=4), tp=2) == [
        "FlexAttention (4/2 heads of 256, bfloat16, window 4096, soft cap 50)",
        "FlexAttention (4/2 heads of 256, bfloat16, soft cap 50)",
    ]
    assert tried(transformers.LlamaConfig(num_hidden_layers=1, num_key_value_heads=2), tp=4) == [
        "cuDNN's attention (8/1 heads of 128, bfloat16)",
        "FlashAttention 2 (8/1 heads of 128, bfloat16)",
    ]
    assert tried(transformers.LlamaConfig(num_hidden_layers=1), sliced=True) == [
        "FlashAttention 2 (32/32 heads of 128, bfloat16, prefixes)"
    ]
    deepseek = transformers.DeepseekV3Config(num_hidden_layers=1)
    assert tried(deepseek) == ["FlashAttention 2 (128/128 heads of 192, bfloat16)"]
    machine((9, 0), FA3)
    assert tried(deepseek) == ["FlashAttention 3 (128/128 heads of 192+128, bfloat16)"]


@pytest.mark.always
@pytest.mark.parametrize(
    ("kernel", "spec"),
    [
        (flash.Flash2(), GEMMA2),
        (flash.Flash3(), GEMMA2),
        (flash.Flash3(), DEEPSEEK._replace(deterministic=True)),
        (flash.Flash4(), GEMMA2),
        (flash.Flash4(), LLAMA._replace(dtype=torch.float16)),
        (Cudnn(), LLAMA._replace(head_dim=16, value_dim=16)),
    ],
    ids=repr,
)
def test_a_sound_kernel_passes_its_trial(monkeypatch, kernel, spec):
    stand_ins.install_packages(monkeypatch)
    stand_ins.install_cudnn(monkeypatch)
    trials.try_kernel(CPU, kernel, spec._replace(sliced=kernel.takes(0)))
    assert not torch.are_deterministic_algorithms_enabled()


def _only_forward(change):
    return lambda results, backward: results if backward else change(*results)


def _only_backward(change):
    return lambda results, backward: change(*results) if backward else results


# How each fault changes the kernel's scale, causal flag, window and cap, or its results.
FAULTS = {
    "no soft cap": (lambda scale, causal, left, right, cap: (scale, causal, left, right, 0.0), None),
    "a window of one key more": (lambda scale, causal, left, right, cap: (scale, causal, left + 1, right, cap), None),
    "the default scale": (lambda scale, *rest: (256**-0.5, *rest), None),
    "always causal": (lambda scale, causal, *rest: (scale, True, *rest), None),
    "a log-sum-exp in base 2": (None, _only_forward(lambda out, lse: (out, lse * 1.4427))),
    "a key's gradient that is 5% short": (None, _only_backward(lambda q, k, v: (q, k * 0.95, v))),
    "a gradient that varies": (None, _only_backward(lambda q, k, v: (q + 2e-3 * torch.randn_like(q), k, v))),
}


@pytest.mark.always
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_fails_its_trial(monkeypatch, fault):
    change_scoring, change_results = FAULTS[fault]
    sound = stand_ins.attention

    def faulty(q, k, v, *scoring, backward):
        results = sound(q, k, v, *(change_scoring(*scoring) if change_scoring else scoring), backward=backward)
        return change_results(results, backward) if change_results else results

    stand_ins.install_packages(monkeypatch)
    monkeypatch.setattr(stand_ins, "attention", faulty)
    with pytest.raises(KernelMismatchError):
        trials.try_kernel(CPU, flash.Flash4(), GEMMA2._replace(sliced=True, deterministic="varies" in fault))
