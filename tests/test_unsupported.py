"""Each pair in the table is refused where a user meets it."""

from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import pytest
import torch
import torch.distributed as dist
from torch import nn
from typer.testing import CliRunner

from fullpipe import FullpipeError, Pipeline, load_batches
from fullpipe.checking.job import run_check
from fullpipe.cli import app
from fullpipe.cli.spelling import spell_as_flags
from fullpipe.models.adapters.lora import add_adapter
from fullpipe.schedule import PIPEDREAM_2BW
from fullpipe.training.options import TrainOptions
from fullpipe.unsupported import REFUSALS, Feature, check_features
from tests.features.experts.test_pipeline import mixture
from tests.oracle import make_batch, tiny
from tests.serving.test_loading import save_adapter


def language(**options):
    return Pipeline(tiny(blocks=2), **{"pp": 2} | options)


def sequential(**options):
    return Pipeline(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), loss_fn=nn.MSELoss(), **{"pp": 2} | options)


def classifier(**options):
    return Pipeline(tiny(blocks=2).config, pp=2, num_labels=2, **options)


def fit(pipe, **options):
    pipe.fit([make_batch()], torch.optim.SGD(pipe.parameters(), lr=0.1), **options)


def resize(model):
    Pipeline(model, pp=2, resize_embeddings=100)


def resize_under_lora_on_the_head():
    with TemporaryDirectory() as folder:
        if dist.get_rank() == 0:  # transformers writes on no other
            tiny().save_pretrained(f"{folder}/base")
            save_adapter(f"{folder}/base", folder, target_modules=["lm_head"])
        dist.broadcast_object_list(first := [folder])
        try:
            resize(*first)
        finally:
            dist.barrier()


VALUES = {"tp": 2, "lora_rank": 3, "resize_embeddings": 100, "an adapter of another rank": 2}
VALUES |= {"a LoRA setting": "lora_alpha", "preferences": "dpo"}
VALUES["another attention"] = "sdpa"
VALUES |= dict.fromkeys(
    (MATRICES := "an optimizer of whole matrices", TABLES := "an optimizer of whole embeddings"), "adafactor"
)
VALUES |= {"ep": 2, (STACKS := "an optimizer of whole experts"): "adafactor"}
ATTEMPTS = {
    (STACKS, "ep"): lambda: language(pp=1, dp=2, ep=2, optimizer="adafactor"),
    ("nn.Sequential", "ep"): lambda: sequential(pp=1, dp=2, ep=2),
    ("nn.Sequential", "router_bias_rate"): lambda: sequential(router_bias_rate=0.1),
    ("ep", PIPEDREAM_2BW): lambda: language(pp=1, dp=2, ep=2, schedule=PIPEDREAM_2BW),
    ("sequence_parallel", "no tp"): lambda: language(sequence_parallel=True),
    ("router_bias_rate", "an adapter"): lambda: language(router_bias_rate=0.1, lora_rank=3),
    ("router_bias_rate", "post_validation"): lambda: fit(
        Pipeline(mixture(), 2, router_bias_rate=0.1), post_validation=True
    ),
    ("router_bias_rate", PIPEDREAM_2BW): lambda: language(router_bias_rate=0.1, schedule=PIPEDREAM_2BW),
    ("inference", "router_bias_rate"): lambda: language(router_bias_rate=0.1, inference=True),
    ("nn.Sequential", "quantize"): lambda: sequential(quantize="nf4"),
    ("quantize", "training without an adapter"): lambda: language(quantize="nf4"),
    ("quantize", "tp"): lambda: language(pp=1, tp=2, quantize="nf4", lora_rank=3),
    ("quantize", "fsdp"): lambda: language(pp=1, dp=2, fsdp=True, quantize="nf4", lora_rank=3),
    ("quantize", "a whole model to save"): lambda: language(quantize="nf4", inference=True).save_pretrained("no"),
    ("reshard", "no fsdp"): lambda: language(reshard=True),
    ("offload", PIPEDREAM_2BW): lambda: language(offload=True, schedule=PIPEDREAM_2BW),
    ("offload_optimizer", PIPEDREAM_2BW): lambda: language(offload_optimizer=True, schedule=PIPEDREAM_2BW),
    ("inference", "offload"): lambda: language(inference=True, offload=True),
    ("inference", "offload_optimizer"): lambda: language(inference=True, offload_optimizer=True),
    (MATRICES, "tp"): lambda: language(pp=1, tp=2, optimizer="adafactor"),
    (MATRICES, "fsdp"): lambda: language(pp=1, dp=2, fsdp=True, optimizer="adafactor"),
    (TABLES, "vocab_parallel"): lambda: language(vocab_parallel=True, optimizer="adafactor"),
    ("nn.Sequential", "objective"): lambda: sequential().train_step(([], []), objective=torch.sum),
    ("nn.Sequential", "log_probs"): lambda: sequential().log_probs(make_batch()),
    ("nn.Sequential", "num_labels"): lambda: sequential(num_labels=2),
    ("a classifier", "loss_fn"): lambda: classifier(loss_fn=nn.functional.cross_entropy),
    ("a classifier", "vocab_parallel"): lambda: classifier(vocab_parallel=True),
    ("a classifier", "slices"): lambda: classifier(slices=2),
    ("a classifier", "balance_loss"): lambda: classifier(balance_loss=0.1),
    ("a classifier", "log_probs"): lambda: classifier().log_probs(make_batch()),
    ("a classifier", "generate"): lambda: classifier().generate([[1]]),
    ("--objective kto", PIPEDREAM_2BW): lambda: TrainOptions(
        "model", "", Path(), schedule=PIPEDREAM_2BW, objective="kto"
    ),
    ("nn.Sequential", "slices"): lambda: sequential(slices=2),
    ("slices", "loss_fn"): lambda: language(slices=2, loss_fn=nn.functional.cross_entropy),
    ("slices", "another attention"): lambda: language(slices=2, attention="sdpa"),
    ("slices", PIPEDREAM_2BW): lambda: language(slices=2, schedule=PIPEDREAM_2BW),
    ("vocab_parallel", "loss_fn"): lambda: language(vocab_parallel=True, loss_fn=nn.functional.cross_entropy),
    ("nn.Sequential", "vocab_parallel"): lambda: sequential(vocab_parallel=True),
    ("post_validation", "fsdp"): lambda: fit(language(pp=1, dp=2, fsdp=True), post_validation=True),
    ("inference", "train_step"): lambda: language(inference=True).train_step(make_batch()),
    ("inference", "fit"): lambda: fit(language(inference=True)),
    (PIPEDREAM_2BW, "fsdp"): lambda: language(pp=1, dp=2, fsdp=True, schedule=PIPEDREAM_2BW),
    (PIPEDREAM_2BW, "train_step"): lambda: language(schedule=PIPEDREAM_2BW).train_step(make_batch()),
    (PIPEDREAM_2BW, "fullpipe check"): lambda: run_check(
        TrainOptions("model", "", Path(), pp=2, schedule=PIPEDREAM_2BW)
    ),
    ("lora_rank", "an adapter of another rank"): lambda: Pipeline(add_adapter(tiny(), 2, 0), pp=2, lora_rank=3),
    ("a LoRA setting", "no new adapter"): lambda: language(lora_alpha=8),
    ("lora_dropout", "preferences"): lambda: TrainOptions("model", "", Path(), objective="dpo", lora_dropout=0.1),
    ("nn.Sequential", "load_batches"): lambda: load_batches(sequential(), "unread"),
    ("lora_rank", "a model without weights"): lambda: Pipeline(tiny().config, pp=2, lora_rank=3),
    ("resize_embeddings", "an adapter on the embeddings"): resize_under_lora_on_the_head,
    ("resize_embeddings", "a model object with fewer tokens"): lambda: resize(tiny()),
    ("nn.Sequential", "tp"): lambda: sequential(pp=1, tp=2),
    ("nn.Sequential", "lora_rank"): lambda: sequential(lora_rank=3),
    ("nn.Sequential", "balance_loss"): lambda: sequential(balance_loss=0.0),
    ("nn.Sequential", "resize_embeddings"): lambda: sequential(resize_embeddings=100),
    ("nn.Sequential", "generate"): lambda: sequential().generate([[1]]),
    ("nn.Sequential", "save_pretrained"): lambda: sequential().save_pretrained("unwritten"),
}


def refusal(pair):
    with pytest.raises(FullpipeError) as caught:
        ATTEMPTS[pair]()
    return str(caught.value)


@pytest.mark.parametrize("pair", REFUSALS, ids=" with ".join)
def test_every_rank_refuses_the_pair(ranks, pair):
    assert ranks(2).run(refusal, pair, time_limit=60) == [REFUSALS[pair].format(**VALUES)] * 2


def test_only_the_listed_pairs_are_refused():
    refused = set()
    for pair in combinations(get_args(Feature), 2):
        check_features({pair[0]: 2, pair[1]: None})
        check_features({pair[0]: False, pair[1]: 2})
        try:
            check_features(dict.fromkeys(pair, 2))
        except FullpipeError:
            refused.add(frozenset(pair))
    assert refused == set(map(frozenset, REFUSALS))


@pytest.mark.parametrize(
    ("flags", "pair"),
    [(f"--dp 2 --fsdp --schedule {PIPEDREAM_2BW}", (PIPEDREAM_2BW, "fsdp"))],
)
def test_train_refuses_before_it_reads_or_writes_anything(tmp_path, capfd, flags, pair):
    result = CliRunner().invoke(
        app, ["train", "--model", "m", "--data", "d", "--out", f"{tmp_path}/run", *flags.split()]
    )
    assert result.exit_code == 2
    assert spell_as_flags(REFUSALS[pair].format(tp=2)) in result.output + capfd.readouterr().err
    assert not any(tmp_path.iterdir())
