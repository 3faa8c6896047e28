"""Steps on fake CUDA tensors take the branches that a GPU takes, and must still give the unsplit model's gradients."""

import copy
from dataclasses import replace

import pytest
import torch

import fullpipe
from fullpipe.attention.kernels import Documents, attend
from tests.gpu.models import ATTENTION, attention_model
from tests.oracle import assert_same_gradients, make_batch, make_packed_batch, reference_step, tiny
from tests.simulated.fake_device import CUDA, Misplaced, fake_device
from tests.simulated.fake_kernels import Refused

FLASH = {"_flash_attention_forward", "_flash_attention_backward"}
EFFICIENT = {"_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward"}


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "slices"), [*((kind, 1) for kind in ATTENTION), ("window", 3), ("sinks", 2)])
def test_packed_and_padded_steps(kind, slices, dtype):
    model, (rows, documents), padded = attention_model(kind), make_packed_batch(2), make_batch(2)
    reference = copy.deepcopy(model)
    reference.set_attn_implementation("eager")
    expected = [reference_step(reference, batch).item() for batch in (documents, padded)]
    if kind == "sinks":
        model.set_experts_implementation("eager")  # transformers would ask the GPU which kernel to take
    fullpipe.Pipeline(model, slices=slices)  # the guards' tiny copies run on the host; the disguise would confuse them
    with fake_device(CUDA) as log:
        pipe = fullpipe.Pipeline(model, microbatches=2, schedule="zb1p", dtype=dtype, slices=slices)
        losses = [pipe.train_step(batch) for batch in (rows, padded)]
        assert all(tensor.is_cuda for tensor in (*losses, *(w.grad for w in pipe.parameters() if w.requires_grad)))
    exact = dtype == torch.float32
    assert [loss.item() for loss in losses] == pytest.approx(expected, rel=1e-5 if exact else 1e-2)
    assert_same_gradients(pipe, reference, 1e-4 if exact else 0.1)
    attention = set() if kind == "soft_cap" else EFFICIENT if exact else FLASH
    assert log.kernels == attention | (set() if exact else {"mm", "addmm"})


@pytest.mark.parametrize("has_bf16", [True, False])
def test_without_a_dtype_a_name_or_config_gets_bf16_where_the_gpu_has_it(tmp_path, monkeypatch, has_bf16):
    def computed_in(pipe):
        return {weight.dtype for weight in pipe._local_model.model.parameters()}

    model, batch = tiny(blocks=1), make_batch(2)
    model.save_pretrained(tmp_path)
    expected = reference_step(copy.deepcopy(model), batch).item()
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    on_the_host = [fullpipe.Pipeline(source) for source in (tmp_path, model.config, model)]
    assert [computed_in(pipe) for pipe in on_the_host] == [{torch.float32}] * 3
    with fake_device(CUDA):
        named, fresh, kept = (fullpipe.Pipeline(source) for source in (tmp_path, model.config, model))
        loss = named.train_step(batch)
    assert computed_in(named) == computed_in(fresh) == {torch.bfloat16 if has_bf16 else torch.float32}
    assert computed_in(kept) == {weight.grad.dtype for weight in named.parameters()} == {torch.float32}
    assert loss.item() == pytest.approx(expected, rel=1e-2 if has_bf16 else 1e-5)


def test_the_optimizer_on_the_host_mixes_no_devices():
    model, batch = tiny(blocks=2), make_batch(4)
    reference_step(reference := copy.deepcopy(model), batch)
    torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    fullpipe.Pipeline(model)
    with fake_device(CUDA):
        pipe = fullpipe.Pipeline(model, microbatches=2, dtype=torch.bfloat16, offload_optimizer=True)
        pipe.train_step(batch)
        pipe.clip_grad_norm_(0.1)
        assert not any(tensor.is_cuda for weight in pipe.parameters() for tensor in (weight, weight.grad))
    assert_same_gradients(pipe, reference, 0.1)


@pytest.mark.parametrize("backward", [False, True])
def test_a_planted_host_tensor_is_refused(backward):
    def scaled(tensor):
        return tensor * torch.ones(tensor.shape[-1])

    def plant(module, args, output):
        if output.is_cuda:
            output.register_hook(scaled) if backward else scaled(output)

    model = tiny(blocks=1)
    model.model.layers[0].register_forward_hook(plant)
    with fake_device(CUDA):
        pipe = fullpipe.Pipeline(model)
        with pytest.raises(Misplaced, match=r"aten.mul.* shape \(32,\)"):
            pipe.train_step(make_batch(2))


@pytest.mark.parametrize(
    ("name", "fault", "error", "message"),
    [
        ("cu_seqlens", torch.Tensor.long, Refused, "int32"),
        ("cu_seqlens", torch.Tensor.cpu, Misplaced, "flash"),
        ("max_seqlen", lambda longest: longest - 1, Refused, "too long"),
    ],
)
def test_a_planted_argument_is_refused(name, fault, error, message):
    with fake_device(CUDA):
        states, sound = torch.ones(1, 2, 8, 16, dtype=torch.bfloat16, device=CUDA), Documents.from_lengths((3, 5), CUDA)
        attend(states, states, states, sound, scale=1.0)
        vars(faulty := replace(sound))[name] = fault(getattr(sound, name))
        with pytest.raises(error, match=message):
            attend(states, states, states, faulty, scale=1.0)
