"""What a run tells of itself: its metrics, run.json, the model card, the report, and the trackers."""

import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import time

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from fullpipe.cli import app
from fullpipe.data.batches import iter_batches
from fullpipe.declaring import declared_options
from fullpipe.stages.stage import Stage
from fullpipe.training.options import TrainOptions
from tests.cli.test_check import run_here
from tests.data.tools import save
from tests.training.jobs import arguments, corpus_of, metrics, weights, write_inputs


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("inputs"))
    (folder / "model/README.md").write_text("---\nlicense: mit\nmetrics: [its own]\n---\nThe source's card.")
    save(folder, [{"prompt": f"{n} plus {n}:", "completion": f" {2 * n}"} for n in range(0, 900, 11)])
    (folder / "other.txt").write_text("ZQXJ KVW? " * 12)
    return folder


@pytest.fixture(scope="module")
def train(ranks, inputs):
    def run(out, flags, code=0, function=run_here):
        results = ranks(2).run(function, *arguments(inputs, out, flags), command="train")
        assert {found for found, _ in results} == {code}, results
        return results[0][1]

    return run


def state(out):
    return json.loads((out / "run.json").read_text())


def hits_of(model, batch):
    logits, labels = model(**batch, use_cache=False).logits[:, :-1], batch["labels"][:, 1:]
    return int((logits.argmax(-1) == labels).sum()), int((labels != -100).sum())


@pytest.mark.sweep
@pytest.mark.parametrize(
    "layout",
    ["--no-vocab-parallel --slices 3", "--vocab-parallel", "--tp 2 --no-pack", "--dp 2", "--schedule pipedream-2bw"],
)
def test_tokens_and_accuracy_are_those_of_the_unsplit_model(train, inputs, tmp_path, layout):
    data, pack = f"--data {inputs / 'rows.jsonl'}", "--no-pack" not in layout
    train(tmp_path / "warm", f"{data} --steps 12")
    flags = f"{data} {layout} --model {tmp_path / 'warm/model'} --lr 0 --steps 2 --eval-data {inputs / 'rows.jsonl'}"
    train(out := tmp_path / "run", flags)
    model, corpus = AutoModelForCausalLM.from_pretrained(out / "model"), corpus_of(inputs, "rows.jsonl", pack=pack)
    for step, (line, (batch,)) in enumerate(zip(metrics(out), iter_batches(corpus, 4, seed=0, stop=8), strict=True)):
        hits, labels = hits_of(model, batch)
        real = sum(len(corpus[corpus.index_at(4 * step + row, 0)]) for row in range(4))
        assert (line["labelled_tokens"], line["real_tokens"]) == (labels, real) and labels < real <= line["tokens"]
        assert 0 < hits < labels and line["token_accuracy"] == pytest.approx(hits / labels)
        assert line["epoch"] == 4 * (step + 1) / len(corpus)
    hits, labels = hits_of(model, next(iter_batches(corpus, len(corpus), seed=None))[0])
    assert line["eval_token_accuracy"] == pytest.approx(hits / labels)


@pytest.mark.sweep
def test_each_launch_is_recorded_and_its_command_runs_again(train, ranks, tmp_path):
    out = tmp_path / "<b>run"
    train(out, "--steps 2 --save-every 2 --no-pack --schedule ZBV --max-grad-norm inf")
    first = weights(out)
    train(out, "--steps 3 --no-pack --resume --lr 0.5")
    launches, page = state(out)["launches"], (out / "report.html").read_text()
    assert [(one["step"], one["options"]["lr"]) for one in launches] == [(0, 0.01), (2, 0.5)]
    assert launches[0]["options"].keys() == {
        "model",
        *(n for n, one in declared_options(TrainOptions).items() if one.panel),
    }
    assert launches[0]["options"].items() >= {"seq_len": 32, "schedule": "zbv", "max_grad_norm": "Infinity"}.items()
    assert launches[1]["versions"].items() >= {"transformers": transformers.__version__}.items()
    assert (
        all(text in page for text in ("--no-pack", "weight-decay", transformers.__version__)) and "<b>run" not in page
    )
    _, command, *flags = shlex.split(launches[0]["command"])
    assert ranks(2).run(run_here, *flags, "--force", command=command)[0][0] == 0
    torch.testing.assert_close(weights(out), first, rtol=0, atol=0)
    assert len(state(out)["launches"]) == 1


@pytest.mark.sweep
def test_the_card_is_the_runs_own_and_never_replaces_the_users(train, inputs, tmp_path):
    data = shutil.copy(inputs / "book.txt", tmp_path / "`<script>[x](y)|.txt")
    out, flags = tmp_path / "run", f"--data {data} --save-every 1 --resume"
    for steps in (1, 2):
        assert "warning" not in train(out, f"{flags} --steps {steps}")
        card = ModelCard.load(out / "model/README.md")
        assert f"| step | `{steps}` |" in card.text
    assert card.data.license == "mit" and not card.data.metrics and not card.data.base_model
    page = MarkdownIt().render(card.text)
    assert "<code>`&lt;script&gt;[x](y)|.txt</code>" in page and str(tmp_path.parent) not in card.content
    (out / "model/README.md").write_text("mine")
    train(out, f"{flags} --steps 3")
    assert (out / "model/README.md").read_text() == "mine"


@pytest.mark.sweep
def test_evaluation_on_start_and_the_best_checkpoint(train, inputs, tmp_path):
    flags = f"--eval-data {inputs / 'other.txt'} --eval-every 2 --eval-on-start --keep-best --save-every 3 --keep 1"
    out = tmp_path / "run"
    train(out, f"{flags} --steps 6 --resume")
    output = train(out, f"{flags} --steps 12 --resume")
    losses = {line["step"]: line["eval_loss"] for line in metrics(out) if "eval_loss" in line}
    assert list(losses) == [0, 2, 4, 6, 8, 10, 12] and [line["step"] for line in metrics(out)] == list(range(13))
    (batch,) = next(iter_batches(held_out := corpus_of(inputs, "other.txt"), len(held_out), seed=None))

    def loss_of(folder):
        return AutoModelForCausalLM.from_pretrained(folder)(**batch, use_cache=False).loss.item()

    assert losses.pop(0) == pytest.approx(loss_of(inputs / "model"), rel=1e-5)
    assert (best := min(losses, key=losses.get)) < 6 and f"lowest at step {best}," in output
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == [f"step-{n:08}" for n in (best, 12)]
    assert CliRunner().invoke(app, ["export", str(out), "--best", "--out", str(tmp_path / "best")]).exit_code == 0
    assert loss_of(tmp_path / "best") == pytest.approx(losses[best], rel=1e-5)
    assert CliRunner().invoke(app, ["export", str(inputs), "--best", "--out", str(tmp_path / "none")]).exit_code == 2


def with_a_slow_second_rank(*flags, command):
    forward = Stage.forward

    def slow(stage, *args):
        time.sleep(0.1 if torch.distributed.get_rank() else 0.02)
        return forward(stage, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stage, "forward", slow)
        return run_here(*flags, command=command)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["--pp 2 --schedule 1f1b", "--dp 2"])
def test_a_slow_rank_is_pointed_out(train, tmp_path, layout):
    output = train(tmp_path, f"{layout} --steps 5 --microbatches 2", function=with_a_slow_second_rank)
    for text in (output, (tmp_path / "report.html").read_text()):
        assert text.count("slower than predicted") == 1 and "Rank 1 on" in text


READ_BACK = """
import json, mlflow, pathlib
from trackio.sqlite_storage import SQLiteStorage
from wandb.proto.wandb_internal_pb2 import Record

ids, found = json.loads(pathlib.Path("run/run.json").read_text())["trackers"], {}
client = mlflow.MlflowClient()
(run,) = client.search_runs(["0"])
history = client.get_metric_history(ids["mlflow"], "loss")
found["mlflow"] = sorted([one.step, one.value] for one in history), float(run.data.params["lr"])
assert run.info.status == "FINISHED" and run.data.tags["from step 3/steps"] == "3"

assert SQLiteStorage.get_runs("fullpipe") == [ids["trackio"]]
logs = [[one["step"], one["loss"]] for one in SQLiteStorage.get_logs("fullpipe", ids["trackio"])]
found["trackio"] = logs, SQLiteStorage.get_run_config("fullpipe", ids["trackio"])["lr"]

logs, config = [], {}
for path in sorted(pathlib.Path("wandb").glob(f"offline-*/run-{ids['wandb']}.wandb")):
    data, at = path.read_bytes(), 7  # a header, then records as in LevelDB's log
    assert len(data) < 32768
    while at < len(data):
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        record, at = Record.FromString(data[at + 7 : end]), end
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        logs += [[row["step"], row["loss"]]] if row else []
        config |= {item.key: item.value_json for item in record.config.update}
found["wandb"] = logs, float(config["lr"])
print(json.dumps(found))
"""


@pytest.mark.sweep
def test_the_real_clients_get_a_resumed_run_as_one(inputs, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    offline |= {"HF_HUB_OFFLINE": "1", "TRACKIO_DIR": str(tmp_path / "trackio"), "HOME": str(tmp_path)}
    own = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "MLFLOW", "TRACKIO"))}

    def python(*words):
        done = subprocess.run(
            [sys.executable, *words], cwd=tmp_path, env=own | offline, capture_output=True, timeout=140
        )
        assert done.returncode == 0 and b"warning: " not in done.stdout, done.stdout + done.stderr
        return done.stdout

    for steps in (2, 3):
        flags = f"--steps {steps} --save-every 1 --resume --report-to WandB,trackio --report-to mlflow"
        python("-m", "fullpipe", "train", *arguments(inputs, "run", flags))
    expected = [[[line["step"], line["loss"]] for line in metrics(tmp_path / "run")], 0.01]
    assert len(expected[0]) == 3 and all(math.isfinite(loss) for _, loss in expected[0])
    found = json.loads(python("-c", READ_BACK).splitlines()[-1])
    assert found == dict.fromkeys(("mlflow", "trackio", "wandb"), expected)
