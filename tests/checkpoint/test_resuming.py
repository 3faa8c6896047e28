"""Stopping and resuming, in the same layout and in others."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import fullpipe
from tests.oracle import make_batch, replica_part, tiny, whole


class Run:
    def __init__(self, kind="llama", optimizer="adamw", source=None, **options):
        self.kind = kind
        if kind == "sequential":
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(0.3), nn.Linear(5, 5), nn.Linear(5, 1))
            options["loss_fn"] = nn.functional.mse_loss
        else:
            model = source or tiny(blocks=4, tie_word_embeddings=True, attention_dropout=0.3 * (kind == "dropout"))
        self.pipe = fullpipe.Pipeline(model, schedule="1f1b", microbatches=2, **options)
        named = list(self.pipe.named_parameters())
        # Only the last rank has the final norm, so the others have one group fewer.
        groups = [
            {"params": [w for name, w in named if name == "model.norm.weight"], "lr": 0.02, "weight_decay": 0.0},
            {"params": [w for name, w in named if name != "model.norm.weight"]},
        ]
        groups = [group for group in groups if group["params"]] or self.pipe.parameters()
        if optimizer == "adamw":
            self.optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-4, weight_decay=0.1, fused=True)
        else:
            self.optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.9)
        parts = [lr_scheduler.LinearLR(self.optimizer, 0.5), lr_scheduler.CosineAnnealingLR(self.optimizer, 5)]
        self.scheduler = lr_scheduler.SequentialLR(self.optimizer, parts, [3])

    def train(self, steps):
        for step in steps:
            if self.kind == "sequential":
                inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
                self.pipe.train_step((inputs, inputs.sum(1, keepdim=True)))
            else:
                self.pipe.train_step(replica_part(make_batch(seed=step), self.pipe))
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self

    def save(self, path, **options):
        return self.pipe.save_checkpoint(path, self.optimizer, scheduler=self.scheduler, **options)

    def load(self, path):
        return self.pipe.load_checkpoint(path, self.optimizer, scheduler=self.scheduler)

    def weights(self):
        return {name: whole(w.detach()).float().numpy().copy() for name, w in self.pipe.named_parameters()}


def uninterrupted(path, options):
    run = Run(**options).train(range(2))
    saving = run.save(path, extra={"step": 2}, background=True)
    run.train(range(2, 5))
    saving.result()
    return run.weights()


def resumed(path, options):
    run = Run(**options, seed=7)
    return run.train(range(run.load(path)["step"], 5)).weights()


def on(ranks, function, path, options):
    size = options.get("pp", 1) * options.get("tp", 1) * options.get("dp", 1)
    parts = [function(path, options)] if size == 1 else ranks(size).run(function, path, options)
    return {name: weight for part in parts for name, weight in part.items()}


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "dropout", "pp": 2, "dp": 2},
        {"kind": "dropout", "tp": 2, "dp": 2, "fsdp": True, "dtype": torch.bfloat16},
        {"kind": "dropout", "dtype": torch.bfloat16, "optimizer": "sgd"},
        {"kind": "sequential", "pp": 2, "optimizer": "sgd"},
    ],
    ids=str,
)
def test_the_same_layout_resumes_bit_for_bit(ranks, tmp_path, options):
    expected = on(ranks, uninterrupted, tmp_path, options)
    torch.testing.assert_close(on(ranks, resumed, tmp_path, options), expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    return path, on(ranks, uninterrupted, path, {"pp": 2, "dp": 2})


SHARDED = {"tp": 2, "dp": 2, "fsdp": True}


@pytest.mark.parametrize("options", [{"pp": 4}, {"tp": 2}, {}, {"dp": 4, "fsdp": True}, SHARDED], ids=str)
def test_another_layout_resumes_within_rounding(ranks, saved, options):
    path, expected = saved
    torch.testing.assert_close(on(ranks, resumed, path, options), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.sweep
def test_shards_of_slices_resume_in_one_process(ranks, tmp_path):
    expected = on(ranks, uninterrupted, tmp_path, SHARDED)
    torch.testing.assert_close(resumed(tmp_path, {}), expected, rtol=1e-4, atol=1e-5)


def test_lora_resumes_without_storing_its_base(tmp_path):
    tiny(blocks=2, attention_dropout=0.3).save_pretrained(tmp_path / "base")
    options = {"source": tmp_path / "base", "lora_rank": 2, "dtype": torch.bfloat16}
    expected = uninterrupted(tmp_path / "saved", options)
    torch.testing.assert_close(resumed(tmp_path / "saved", options), expected, rtol=0, atol=0)
    assert b"base_layer" not in (tmp_path / "saved" / "fullpipe-00000.safetensors").read_bytes()
