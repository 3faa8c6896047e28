"""Models on Liger's and flash-linear-attention's kernels, and on what stands in where a kernel is missing."""

import copy
import logging
import os
import sys
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import fullpipe
from fullpipe.backward.grouped_matmul import choose_grouped_matmul
from fullpipe.kernel_guard import VERDICTS
from tests.gpu import test_experts
from tests.null_gpu import NullGpus, counted, models
from tests.oracle import assert_same_gradients, make_batch, reference_step, tiny

BF16 = {"dtype": torch.bfloat16, "microbatches": 1}


def failures(subject):
    return [verdict.failure for verdict in VERDICTS.known.values() if subject in verdict.kernel.name]


def warnings_logged():
    return mock.patch.object(logging.getLogger("fullpipe"), "warning")


def test_the_triton_grouped_matmul_gives_the_unsplit_gradients():
    def run():
        test_experts.matches_the_cpu("mixture", 7)
        return failures("grouped")

    assert NullGpus("4090", values=True).run(run) == [[None]]


def test_experts_that_tensor_parallelism_shards_give_the_unsplit_gradients():
    NullGpus("4090", ranks=2, values=True).run(test_experts.matches_the_cpu, "mixture", 7, tp=2)


@pytest.mark.parametrize(("card", "experts"), [("4090", 128), pytest.param("a100", 8, marks=pytest.mark.long)])
def test_the_triton_grouped_matmul_fits_the_card_at_real_sizes(card, experts):
    def run():
        stacks = [torch.empty(experts, *shape, device="meta") for shape in ((1536, 2048), (2048, 768))]
        matmul = choose_grouped_matmul(experts, stacks, torch.bfloat16, torch.device("cuda", 0))
        return matmul.loops_on_host, failures("grouped")

    assert NullGpus(card).run(run) == [(False, [None])]


def let_the_interpreter_run_liger():
    """Triton's interpreter has no libdevice, and leaves a float argument a Python number."""
    import triton.language as tl
    from liger_kernel.ops import geglu, rms_norm
    from triton.runtime import interpreter

    def convert(value, others=interpreter._implicit_cvt):
        if not isinstance(value, float):
            return others(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = convert
    rms_norm.rsqrt = lambda value: tl.rsqrt(value)
    geglu.tanh = lambda value: 2 / (1 + tl.exp(-2 * value)) - 1


def liger_matches(model_type, patch, settings, mismatch=False, **options):
    """Returns the trial's failures, and whether a kernel of Liger's ran in the step."""
    import liger_kernel.transformers as liger
    from liger_kernel.ops import rms_norm

    let_the_interpreter_run_liger()
    model = tiny(model_type, blocks=2, head_dim=64, **settings)
    reference, batch = copy.deepcopy(model), make_batch(2, 6, padded=False)
    expected = reference_step(reference, batch)
    apply = getattr(liger, f"apply_liger_kernel_to_{model_type}")
    if patch == "instance":
        apply(model=model)
    else:
        apply(**{"cross_entropy": True, "fused_linear_cross_entropy": False} if patch == "loss" else {})
        model = transformers.AutoModelForCausalLM.from_config(model.config)
        model.load_state_dict(reference.state_dict())
    forward = model.forward
    wrong = mock.patch.object(rms_norm, "rms_norm_backward", lambda grad, *_, **__: (2 * grad, None))
    with wrong if mismatch else nullcontext():
        pipe = fullpipe.Pipeline(model, microbatches=1, schedule="zb1p", compile=False, **options)
    with mock.patch.object(rms_norm, "rms_norm_forward", wraps=rms_norm.rms_norm_forward) as kernel:
        loss = pipe.train_step(batch)
    torch.testing.assert_close(loss.cpu(), expected)
    assert_same_gradients(pipe, reference.to(pipe.device))
    assert pipe._engine.uses_document_attention
    assert model.forward == forward
    return [failure is not None for failure in failures("Liger")], kernel.called


@pytest.mark.parametrize(
    ("model_type", "patch", "settings"),
    [
        ("llama", "instance", {}),
        ("llama", "class", {}),
        pytest.param("qwen3_moe", "class", test_experts.EXPERTS | {"num_experts": 2}, marks=pytest.mark.long),
        pytest.param("qwen3_moe", "instance", test_experts.EXPERTS, marks=pytest.mark.long),
        pytest.param("gemma3_text", "class", {}, marks=pytest.mark.long),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_liger_patched_trains_on_its_kernels(model_type, patch, settings):
    assert NullGpus(values=True).run(liger_matches, model_type, patch, settings) == [([False], True)]


def test_liger_gives_way_to_transformers_if_it_fails_its_trial(tmp_path):
    def run():
        os.environ["XDG_CACHE_HOME"] = str(tmp_path)
        return liger_matches("llama", "loss", {}, mismatch=True)

    assert NullGpus(values=True, may_fall_back=True).run(run) == [([True], False)]


@pytest.mark.long
@pytest.mark.parametrize("layout", [{"pp": 2}, {"tp": 2}], ids=str)
def test_a_model_that_liger_patched_is_cut_and_sharded(layout):
    NullGpus(ranks=2, values=True).run(liger_matches, "llama", "class", {}, **layout)


def test_a_model_that_liger_patched_compiles_transformers_own_code():
    def run():
        from liger_kernel.ops import rms_norm
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
        pipe = fullpipe.Pipeline(tiny(blocks=2, head_dim=64).config, compile="aot_eager", **BF16)
        with (
            counted() as counts,
            mock.patch.object(rms_norm, "rms_norm_forward", wraps=rms_norm.rms_norm_forward) as spy,
        ):
            pipe.train_step(make_batch(1, 16, padded=False))
        return counts.compilations, spy.call_count

    ((graphs, norms),) = NullGpus().run(run)
    assert norms == 0
    assert graphs == 2  # the blocks' and the final norm's


@pytest.mark.parametrize(("kind", "package"), [("linear_attention", "flash-linear-attention"), ("mamba", "mamba-ssm")])
def test_a_recurrent_model_says_what_to_install_and_matches_without_it(kind, package):
    def run():
        with warnings_logged() as warning:
            test_experts.matches_the_cpu(kind, 70)
        return [call.args[0] for call in warning.call_args_list if "pip install" in call.args[0]]

    ((message,),) = NullGpus(values=True).run(run)
    assert package in message


@pytest.mark.parametrize("kind", ["linear_attention", "mamba"])
def test_a_recurrent_layers_launches_hardly_grow_with_the_length(kind):
    def run():
        model_type, settings = test_experts.MODELS[kind]
        pipe, launches = fullpipe.Pipeline(tiny(model_type, 2, vocab_size=1000, **settings), compile=False, **BF16), []
        for length in (1024, 1024, 4096):
            with counted() as counts:
                pipe.train_step(models.rows(1, length))
            launches.append(counts.launches)
        return launches[2] / launches[1], counts.syncs

    ((growth, syncs),) = NullGpus().run(run)
    assert growth < 1.25
    assert syncs == 0


FAKE_FLA = """
from fullpipe.models.kernels.scans import gated_delta_rule

calls, error = [], 0.0

def chunk_gated_delta_rule(q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel):
    assert q.is_cuda
    calls.append(q.shape[1])
    output, state = gated_delta_rule(q, k, v, g, beta, 64, initial_state, output_final_state, use_qk_l2norm_in_kernel)
    return output + error, state

fused_recurrent_gated_delta_rule = chunk_gated_delta_rule
"""


@pytest.mark.parametrize("error", [0.0, 1.0], ids=["right", "wrong"])
def test_an_installed_linear_attention_kernel_runs_only_on_the_gpu_and_only_if_it_is_right(tmp_path, error):
    (tmp_path / "fla" / "ops").mkdir(parents=True)
    (tmp_path / "fla" / "__init__.py").touch()
    (tmp_path / "fla" / "ops" / "gated_delta_rule.py").write_text(FAKE_FLA)

    def run():
        sys.path.insert(0, str(tmp_path))
        from fla.ops import gated_delta_rule as kernels

        kernels.error, os.environ["XDG_CACHE_HOME"] = error, str(tmp_path)
        test_experts.matches_the_cpu("linear_attention", 9)
        return (
            [failure is not None for failure in failures("flash-linear-attention")],
            1 in kernels.calls,
            9 in kernels.calls,
        )

    assert NullGpus(values=True, may_fall_back=True).run(run) == [([bool(error)], True, not error)]
