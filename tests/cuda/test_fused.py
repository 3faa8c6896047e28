"""Blocks are compiled by default: their traffic, their graphs, their values, and what happens if they fail."""

import gc
import json
import logging
import re
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import fullpipe
from benchmarks.counts.step import block_and_ends
from benchmarks.counts.subjects import blocks
from fullpipe.cli import app
from fullpipe.errors import FullpipeError
from fullpipe.features.compiled import choice, shapes
from fullpipe.kernel_guard import Kernel
from fullpipe.models import compat
from fullpipe.models.quantized.matrix import QuantizedMatrix
from fullpipe.training.output.recorder import Recorder
from tests.null_gpu import NullGpus, counts, models
from tests.oracle import make_batch, tiny
from tests.training import jobs

TRACED = {"values": True, "traced": True, "time_limit": 120}
long = pytest.mark.long


def test_a_block_of_llama_8b_moves_3_gb_and_compiles_nothing_after_the_third_step():
    def count():
        return blocks.after_the_third_step(), block_and_ends(4096, schedule="zb1p")[0]

    ((later, block),) = NullGpus().run(count)
    assert (later.compilations, later.kernel_loads) == (0, 0) and later.launches
    assert 1.5 < block.gigabytes <= 3 and not block.unseen_launches


@long
def test_a_qlora_block_moves_4_gb():
    ((block, _),) = NullGpus("4090").run(block_and_ends, 2048, schedule="zb1p", **blocks.QLORA)
    assert 2 < block.gigabytes <= 4 and not block.unseen_launches


def test_a_deleted_pipeline_frees_its_memory():
    def left_by_a_pipeline():
        pipe = fullpipe.Pipeline(models.llama_8b(1), microbatches=1, schedule="zb1p")
        pipe.train_step(models.rows(1, 64))
        pipe.generate([[3]], 3, stop_tokens=[])
        assert pipe.pipeline_config.model.compile
        del pipe
        gc.collect()
        return torch.cuda.memory_allocated()

    def twice():
        models.weightless()
        return left_by_a_pipeline(), left_by_a_pipeline()

    ((first, second),) = NullGpus().run(twice)
    assert second == first < 200e6  # cuBLAS keeps its workspaces


def generated_code(model_type, batch_shapes, options=None, **sizes):
    """Returns the code of a pipeline's graphs, which a step of the first shape compiles, and the others must reuse."""
    from torch._inductor.utils import run_and_get_code

    model = tiny(model_type, 1, **{"hidden_size": 256, "intermediate_size": 384, "head_dim": 64} | sizes)
    pipe = fullpipe.Pipeline(model, microbatches=1, dtype=torch.bfloat16, **options or {})
    first, *others = (models.rows(*shape) for shape in batch_shapes)
    first, *others = ({name: ids % 97 for name, ids in batch.items()} for batch in (first, *others))
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.object(logging.getLogger("fullpipe"), "warning") as warning,
    ):
        _, code = run_and_get_code(pipe.train_step, first)
        compiled = counts().compilations
        for batch in others:
            pipe.train_step(batch)
    assert counts().compilations == compiled and not warning.called, warning.call_args
    return code


def test_the_kernels_do_not_depend_on_the_first_shape():
    def kernels(shape):
        code = "".join(generated_code("llama", [shape]))
        assert "# reuse" not in code  # W may still read any buffer
        return re.findall(r"@triton_heuristics\..*?def triton_.*?\n(?=[^ \n])", code, re.DOTALL)

    def both():
        with mock.patch.object(Kernel, "is_usable", return_value=True):
            return kernels((1, 9)), kernels((6, 3000))

    ((small, large),) = NullGpus("b200", time_limit=150).run(both)
    assert len(small) > 8 and small == large


@long
def test_a_very_long_microbatch_gets_kernels_with_64_bit_indices():
    def code():
        with mock.patch.object(Kernel, "is_usable", return_value=True), mock.patch.object(shapes, "_LARGE_NUMEL", 0):
            return "".join(generated_code("llama", [(1, 300), (2, 5000)], intermediate_size=1024))

    assert "tl.int64" in NullGpus(time_limit=100).run(code)[0]


@long
def test_tensor_parallel_ranks_compile_once():
    def code():
        with mock.patch.object(Kernel, "is_usable", return_value=True):
            return generated_code("llama", [(1, 300), (1, 77)], {"tp": 2, "sequence_parallel": True})

    assert all("reduce_scatter_tokens" in "".join(found) for found in NullGpus(ranks=2, time_limit=100).run(code))


@long
@pytest.mark.parametrize(
    ("model_type", "card", "sizes"),
    [
        ("qwen3_moe", "h100", {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
        ("gemma2", "4090", {"head_dim": 256}),
        ("gpt2", "b200", {"resid_pdrop": 0.1}),
    ],
)
def test_other_families_compile_once(model_type, card, sizes):
    assert NullGpus(card).run(generated_code, model_type, [(2, 300), (1, 100), (3, 1000), (1, 5)], **sizes)[0]


@pytest.mark.parametrize(
    ("model_type", "ranks", "options"),
    [
        ("qwen3", 1, {"schedule": "zb1p", "recompute": True}),
        ("llama", 1, {"lora_rank": 4, "quantize": "nf4"}),
        pytest.param("llama", 2, {"tp": 2, "schedule": "zb1p"}, marks=long),
        pytest.param("llama", 2, {"dp": 2, "fsdp": True, "reshard": True}, marks=long),
        pytest.param("mixtral", 2, {"dp": 2, "ep": 2}, marks=long),
    ],
)
def test_the_graphs_give_the_eager_results(tmp_path, model_type, ranks, options):
    from tests.gpu.test_fused import against_eager

    assert all(NullGpus(ranks=ranks, **TRACED).run(against_eager, model_type, tmp_path, **options))


def test_train_compiles_nothing_after_its_first_step_though_it_evaluates_later(tmp_path):
    def train():
        log, compiled = Recorder.log, []
        flags = f"--seq-len={jobs.SEQ_LEN} --steps=4 --holdout=0.1 --eval-every=3 --microbatches=3"
        with mock.patch.object(Recorder, "log", lambda *given: compiled.append(counts().compilations) or log(*given)):
            result = CliRunner().invoke(app, ["train", *jobs.arguments(tmp_path, tmp_path / "run", flags)])
        assert result.exit_code == 0, (result.output, result.exception)
        return compiled

    NullGpus(devices=0).run(jobs.write_inputs, tmp_path, blocks=2)
    (compiled,) = NullGpus(**TRACED).run(train)
    assert compiled[0] and compiled == compiled[:1] * 4
    assert ["eval_loss" in line for line in jobs.metrics(tmp_path / "run")] == [False, False, True, True]
    assert json.loads((tmp_path / "run/run.json").read_text())["launches"][0]["options"]["compile"] is None


def test_a_compiler_that_fails_its_trial_costs_only_speed():
    def build():
        model = tiny(blocks=1, head_dim=64, intermediate_size=40)  # a size of its own, since verdicts are cached
        with (
            mock.patch.object(compat, "compile_graph", side_effect=RuntimeError("Failed to find C compiler")),
            mock.patch.object(logging.getLogger("fullpipe"), "warning") as warning,
        ):
            pipe = fullpipe.Pipeline(model, microbatches=1)
            with pytest.raises(FullpipeError, match=r"compile=True fails on this GPU: .*C compiler"):
                fullpipe.Pipeline(model, compile=True)
        assert pipe.train_step(make_batch(2)).isfinite()
        return pipe.pipeline_config.model.compile, warning.call_args.args[0]

    ((compile, said),) = NullGpus(may_fall_back=True, **TRACED).run(build)
    assert compile is False and re.search("compiled llama block .* run unfused.*C compiler", said)


def test_no_rank_compiles_if_the_trial_fails_on_one():
    def build():
        kernel = mock.Mock(is_usable=lambda device: device.index == 0)
        with mock.patch.object(choice, "block_kernel", return_value=kernel):
            return fullpipe.Pipeline(tiny(blocks=2, head_dim=64), pp=2).pipeline_config.model.compile

    assert NullGpus(ranks=2, values=True, time_limit=60).run(build) == [False, False]


def test_4_bit_weights_work_without_bitsandbytes_kernels(tmp_path):
    def dequantize(broken):
        weight, device = torch.randn(24, 80, generator=torch.Generator().manual_seed(0)), torch.device("cuda", 0)
        fused = mock.Mock(side_effect=RuntimeError("no kernel image")) if broken else QuantizedMatrix._dequantize_fused
        with (
            mock.patch("fullpipe.kernel_guard.verdicts.cache_home", return_value=tmp_path / str(broken)),
            mock.patch.object(QuantizedMatrix, "_dequantize_fused", fused),
        ):
            return QuantizedMatrix.quantize(weight, device).dequantize(torch.float32).tolist()

    fused, plain = (NullGpus(values=True, may_fall_back=broken).run(dequantize, broken) for broken in (False, True))
    assert fused == plain
