"""`fullpipe train` and `fullpipe serve` with their defaults, which start ranks of their own on null GPUs."""

import os
import signal
import subprocess
import sys

import openai
import pytest
from transformers import LlamaConfig, LlamaForCausalLM
from typer.testing import CliRunner

from fullpipe.cli import app
from tests.null_gpu import NullGpus
from tests.oracle import tiny
from tests.serving.models import Tiny, user
from tests.training import jobs

COMMAND = [sys.executable, "-m", "fullpipe"]
FLAGS = f"--seq-len={jobs.SEQ_LEN} --pp=2 --steps=4 --warmup=0 --decay=constant --save-every=2"
ON_THE_CPU = NullGpus(devices=0)


def write_inputs(folder):
    jobs.write_inputs(folder, blocks=2)
    LlamaForCausalLM(LlamaConfig.from_pretrained(folder / "model", head_dim=128)).save_pretrained(folder / "model")


def test_train_matches_a_plain_loop_and_resumes_bit_for_bit(tmp_path):
    def plain_losses():
        write_inputs(tmp_path)
        return jobs.plain_run(tmp_path, 4, 4, lambda step: 1e-2)[0]

    def stop_and_resume():
        for more in ("--steps=2", "--resume"):
            result = CliRunner().invoke(
                app, ["train", *jobs.arguments(tmp_path, tmp_path / "resumed", f"{FLAGS} {more}")]
            )
            assert result.exit_code == 0, (result.output, result.exception)

    gpus, (expected,) = NullGpus("4090", ranks=2, values=True), ON_THE_CPU.run(plain_losses)
    command = [*COMMAND, "train", *jobs.arguments(tmp_path, tmp_path / "whole", FLAGS)]
    ended = subprocess.run(command, env=os.environ | gpus.environment(), capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "warning" not in ended.stderr.lower()
    assert "RTX 4090" in (tmp_path / "whole/run.json").read_text()
    assert [line["loss"] for line in jobs.metrics(tmp_path / "whole")] == pytest.approx(expected, rel=1e-2)
    gpus.run(stop_and_resume)
    jobs.assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_serve_answers_as_transformers_does(tmp_path):
    def plain_answer():
        served = Tiny(tmp_path)
        served.model = tiny(blocks=2, head_dim=64, vocab_size=94, eos_token_id=None, initializer_range=0.3).eval()
        served.model.save_pretrained(tmp_path)
        return served.text(user("hello"), 8)

    (expected,) = ON_THE_CPU.run(plain_answer)
    flags = [f"--model={tmp_path}", "--name=tiny", "--pp=2", "--port=0", "--dtype=fp32", "--cache-tokens=4096"]
    environment = os.environ | NullGpus("b200", values=True).environment()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "serve", *flags], env=environment, **pipes) as server:
        try:
            line = server.stdout.readline()
            assert line.startswith("serving tiny at http://127.0.0.1:"), server.stderr.read()
            chat = openai.OpenAI(base_url=line.split()[-1], api_key="none", max_retries=0, timeout=60).chat.completions
            answer = chat.create(model="tiny", messages=user("hello"), max_tokens=8, temperature=0)
            assert answer.choices[0].message.content == expected
        finally:
            server.send_signal(signal.SIGTERM)
            errors = server.communicate(timeout=40)[1]
    assert "warning" not in errors.lower()
    assert server.returncode == 0, errors
