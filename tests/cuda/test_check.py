"""`fullpipe check` on a GPU machine: its report of the software, the kernels and the links."""

import os
import re
from pathlib import Path

import pytest
from transformers import LlamaConfig, MixtralConfig
from typer.testing import CliRunner

from fullpipe.checking import checker
from fullpipe.cli import app
from fullpipe.distributed.mesh import Mesh
from fullpipe.kernel_guard import compare
from tests.null_gpu import NullGpus

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture
def model(tmp_path):
    LlamaConfig(**SIZES, num_hidden_layers=2, vocab_size=4096).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def check(model, *flags):
    checker.LINK_BYTES = 1_000_000
    arguments = ["check", "--model", str(model), "--microbatches", "2", "--schedule", "1f1b", *flags]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.exit_code, result.stdout


def lines_of(kind, output):
    return re.findall(rf"^{kind} +(.*)", output, re.MULTILINE)


def test_the_report_has_the_real_models_kernels_and_each_link_but_no_address(model):
    def run():
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_COMM_ID="node7.example:4242")
        return check(model, "--pp", "2", "--tp", "2")

    (code, output), *others = NullGpus("4090", ranks=4, values=True).run(run)
    assert code == 0 and others == [(0, "")] * 3, output
    assert re.search(r"torch 2\.\d+.*CUDA \d+.*NCCL 2\.", *lines_of("software", output))
    assert re.fullmatch(r"NVIDIA GeForce RTX 4090 \(sm_89\), driver for CUDA .*, 24 GiB", *lines_of("gpu", output))
    assert "NCCL_COMM_ID=(set), " in output and "NCCL_P2P_DISABLE=1" in output and "node7" not in output
    kernels = lines_of("kernel", output)
    assert all(line.startswith("ok ") for line in kernels)
    for expected in ("FlashAttention 2 (1/1 heads of 128, bfloat16)", "the compiled llama block", "cross entropy"):
        assert any(expected in line for line in kernels), kernels
    operations = [re.match(r"ok (.*) of 1 MB over NCCL", line)[1] for line in lines_of("link", output)]
    assert operations == ["pp send", "tp all-reduce", "tp all-gather", "tp reduce-scatter"]
    assert "gradients match" in lines_of("ok", output)[0]


def test_kernels_are_tried_afresh_and_the_step_is_exact_where_one_rank_falls_back(model):
    def fails(actual, expected):
        raise RuntimeError(f"cannot open {Path.home()}/.triton")

    def run():
        os.environ["XDG_CACHE_HOME"] = str(model.parent / os.environ["RANK"])  # as on two nodes
        _, before = check(model, "--dp", "2")
        if os.environ["RANK"] == "1":
            compare.relative_error = fails
        return before, *check(model, "--dp", "2")

    (before, code, output), _ = NullGpus(ranks=2, values=True, may_fall_back=True).run(run)
    assert "FAILED" not in before and code == 0 and "gradients match" in output
    block = [line for line in lines_of("kernel", output) if "llama block" in line]
    assert block[0] == "ok the compiled llama block in bfloat16 [rank 0]"
    assert re.fullmatch(r"FAILED .*, so the blocks run unfused.*: cannot open ~/.triton \[rank 1\]", block[1])


def test_the_experts_all_to_all_is_tried(tmp_path):
    MixtralConfig(**SIZES, num_hidden_layers=2, num_local_experts=4, vocab_size=4096).save_pretrained(tmp_path)

    def run():
        return check(tmp_path, "--dp", "2", "--ep", "2", "--no-compile")

    (_, output), _ = NullGpus(ranks=2, values=True).run(run)
    assert lines_of("link", output)[-1].startswith("ok ep all-to-all of 1 MB"), output


def test_a_link_that_corrupts_large_messages_fails_the_check(model):
    def run():
        send = Mesh.isend
        Mesh.isend = lambda mesh, tensor, peer: send(mesh, tensor.mul_(tensor.numel() < 100_000), peer)
        return check(model, "--pp", "2", "--no-compile")

    (code, output), (other_code, _) = NullGpus(ranks=2, values=True).run(run)
    assert (code, other_code) == (1, 1)
    assert lines_of("link", output) == [
        "CORRUPT pp send of 1 MB over NCCL: wrong values between ranks 0-1; try NCCL_P2P_DISABLE=1"
    ]
