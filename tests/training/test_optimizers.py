"""Each optimizer of `fullpipe train` against the same one on the unsplit model, and across a change of layout."""

from pathlib import Path

import pytest
import torch

import fullpipe
from fullpipe.config import OPTIMIZERS
from fullpipe.costs.optimizers import optimizer_memory
from fullpipe.errors import FullpipeError
from fullpipe.training.optimizer import apply_hyperparameters, make_optimizer
from fullpipe.training.options import TrainOptions
from fullpipe.training.state import TrainState
from tests.oracle import gather, joined, make_batch, replica_part, tiny


def model():
    return tiny(blocks=2, hidden_size=64, intermediate_size=96, tie_word_embeddings=True)


def options(name, **more):
    return TrainOptions("model", "", Path(), optimizer=name, lr=1e-2, weight_decay=0.1, warmup=3, **more)


def pull(named, step):
    """Gradients that every layout has bit for bit, so that only the optimizer can differ."""
    for name, weight in named:
        generator = torch.Generator().manual_seed(step * 1000 + len(name))
        weight.grad = torch.randn(weight.shape, generator=generator)


def steps(owner, optimizer, scheduler, numbers):
    for step in numbers:
        pull(owner.named_parameters(), step)
        optimizer.step()
        scheduler.step()


def resumed(name, folder):
    def start(owner):
        return owner, *make_optimizer(owner.named_parameters(), options(name), TrainState(1, 4))

    steps(*(plain := start(model())), range(4))
    steps(*(first := start(fullpipe.Pipeline(model(), 2, partition=[2, 0], optimizer=name))), range(2))
    first[0].save_checkpoint(folder / "step", first[1], scheduler=first[2])
    for layout in ({"pp": 2, "schedule": "zbv", "offload_optimizer": True}, {"dp": 2}):
        pipe, optimizer, scheduler = second = start(fullpipe.Pipeline(model(), optimizer=name, **layout))
        pipe.load_checkpoint(folder / "step", optimizer, scheduler=scheduler)
        apply_hyperparameters(scheduler, options(name))
        steps(*second, range(2, 4))
        own = dict(pipe.named_parameters())
        torch.testing.assert_close(own, {name: plain[0].get_parameter(name) for name in own}, rtol=0, atol=0)


@pytest.mark.every_case
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_resumes_exactly_in_another_layout(ranks, tmp_path, name):
    ranks(2).run(resumed, name, tmp_path)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_planner_counts_the_state_that_each_keeps(name):
    optimizer, scheduler = make_optimizer((net := model()).named_parameters(), options(name), TrainState(1, 1))
    steps(net, optimizer, scheduler, [0])
    kept = {id(v): v.nbytes for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v)}
    counted = sum(4 * optimizer_memory(name, key, weight.shape).state for key, weight in net.named_parameters())
    assert counted == pytest.approx(sum(kept.values()), rel=0.02, abs=200)


def test_muon_leaves_the_ends_and_the_norms_to_adamw():
    net = tiny(blocks=1)
    names = {weight: name.split(".")[-2] for name, weight in net.named_parameters()}
    groups = make_optimizer(net.named_parameters(), options("muon", betas="0.8, 0.9"), TrainState(1, 1))[0].param_groups
    hidden, ends, norms = ({names[weight] for weight in group["params"]} for group in groups)
    assert len(hidden) == 7 and ends == {"embed_tokens", "lm_head"} and all("norm" in name for name in norms)
    assert [group.get("betas") for group in groups] == [None, (0.8, 0.9), (0.8, 0.9)]


@pytest.mark.parametrize("betas", ["0.9", "0.9,1", "0,9;0,95", "nan,0.5", ""])
def test_betas_are_two_shares(betas):
    with pytest.raises(FullpipeError, match=r"like 0\.9,0\.95"):
        options("adamw", betas=betas)


def test_muon_leaves_none_of_an_adapter_to_the_betas():
    with pytest.raises(FullpipeError, match="Muon takes all of an adapter"):
        options("muon", betas="0.8,0.9", lora_rank=2)


def test_adafactor_has_no_betas():
    with pytest.raises(FullpipeError, match="no effect under adafactor"):
        options("adafactor", betas="0.9,0.95")


def on_host(**layout):
    found = []
    for offloaded in (False, True):
        pipe = fullpipe.Pipeline(model(), dtype=torch.bfloat16, microbatches=2, offload_optimizer=offloaded, **layout)
        optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-2, fused=True)
        losses = [record.loss for record in pipe.fit([replica_part(make_batch(), pipe)] * 3, optimizer, 0.1)]
        found.append((losses, joined(pipe, dict(pipe.named_parameters())), pipe.generate([[4, 5]], 2)))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert all(gather(not any(weight.stride(0) for weight in pipe._local_model.parameters.values())))


@pytest.mark.parametrize("layout", [{"pp": 2, "vocab_parallel": True}, {"tp": 2}, {"dp": 2, "fsdp": True}], ids=str)
def test_masters_on_the_host_change_nothing_and_leave_the_device(ranks, layout):
    ranks(2).run(on_host, **layout)
