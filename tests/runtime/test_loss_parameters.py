"""The parameters of an objective or a loss_fn are trained as in the plain loop, and its calls are the real ones."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fullpipe
from fullpipe import FullpipeError
from tests.oracle import gather, make_batch, reference_log_probs, tiny

ROWS, STEPS, SKIPPED, MAX_NORM = 4, 5, 2, 0.5


def batch_of(step):
    return make_batch(ROWS, seed=step) | {"reward": torch.arange(ROWS) * (math.inf if step == SKIPPED else 1.0)}


def own_rows(batch, pipe):
    """In the last step the first replica has nothing."""
    rows = slice(pipe.dp_rank, None, pipe.dp_size)
    if torch.equal(batch["input_ids"], batch_of(STEPS - 1)["input_ids"]):
        rows = slice(None if pipe.dp_rank else 0)
    return {key: value[rows] for key, value in batch.items()}


def learned_objective():
    """It reaches a tensor and a module through its closure, and makes a leaf of its own."""
    torch.manual_seed(1)
    temperature, baseline = torch.tensor(0.5, requires_grad=True), nn.Linear(1, 1)

    def objective(log_probs, rows):
        expected = baseline(log_probs.mean(1, keepdim=True))[:, 0]
        fit = (expected - rows["reward"]).square() - log_probs.mean(1) * temperature.exp()
        return fit.sum() / ROWS + torch.zeros((), requires_grad=True)

    return objective, [temperature, *baseline.parameters()]


def plain_loop(model):
    objective, own = learned_objective()
    optimizer, found = torch.optim.SGD([*model.parameters(), *own], 0.1, 0.9), []
    for batch in map(batch_of, range(STEPS)):
        (loss := objective(reference_log_probs(model, batch), batch)).backward()
        norm = nn.utils.clip_grad_norm_([*model.parameters(), *own], MAX_NORM)
        if norm.isfinite():
            optimizer.step()
            found += [loss.item(), norm.item()]
        optimizer.zero_grad()
    return found, own


def trains_alike(folder):
    def build():
        objective, own = learned_objective()
        pipe = fullpipe.Pipeline(tiny(blocks=2), pp=2, dp=2, schedule="zb2p", microbatches=2)
        batches = [own_rows(batch_of(step), pipe) for step in range(STEPS)]
        return pipe, torch.optim.SGD([*pipe.parameters(), *own], 0.1, 0.9), objective, own, batches

    expected, values = plain_loop(tiny(blocks=2))
    pipe, optimizer, objective, own, batches = build()
    found = []
    for record in pipe.fit(batches, optimizer, MAX_NORM, post_validation=True, objective=objective):
        found += [] if record.skipped else [record.loss, record.grad_norm]
        if record.step == 1:
            pipe.save_checkpoint(folder, optimizer)
    assert found == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(own, values)

    pipe, optimizer, objective, own, batches = build()
    pipe.load_checkpoint(folder, optimizer)
    found = []
    for batch in batches[1:]:
        loss = sum(pipe.train_step(part, objective) for part in (batch, []))  # gradients add up over calls
        norm = pipe.clip_grad_norm_(MAX_NORM)
        if norm.isfinite():
            optimizer.step()
            found += [loss.item(), norm.item()]
        optimizer.zero_grad()
    assert found == pytest.approx(expected[2:], rel=1e-4)
    torch.testing.assert_close(own, values)
    with pytest.raises(FullpipeError, match="the same parameters of the loss"):
        pipe.load_checkpoint(folder, torch.optim.SGD(pipe.parameters()))


@pytest.mark.sweep
def test_an_objectives_parameters_in_fit_in_a_loop_and_in_a_checkpoint(ranks, tmp_path):
    ranks(4).run(trains_alike, tmp_path)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, outputs, targets):
        if outputs.ndim == 3:
            outputs, targets = outputs[:, :-1].transpose(1, 2), targets[:, 1:]
        return F.cross_entropy(outputs / self.temperature, targets)


def with_a_loss_module():
    batch, language = make_batch(4, padded=False), tiny(blocks=2)
    pair, layers = (torch.randn(4, 3), torch.arange(4) % 3), nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    for model, data, options, run in [
        (language, batch, {"tp": 2}, lambda model: (model(batch["input_ids"]).logits, batch["labels"])),
        (layers, pair, {"pp": 2}, lambda model: (model(pair[0]), pair[1])),
    ]:
        reference, ours, theirs = copy.deepcopy(model), Tempered(), Tempered()
        pipe = fullpipe.Pipeline(model, microbatches=2, loss_fn=ours, **options)
        optimizer = torch.optim.SGD([{"params": pipe.parameters()}, {"params": ours.parameters()}], 0.5)
        plain = torch.optim.SGD([*reference.parameters(), *theirs.parameters()], 0.5)
        for record in pipe.fit([data] * 3, optimizer):
            (loss := theirs(*run(reference))).backward()
            plain.step()
            plain.zero_grad()
            assert record.loss == pytest.approx(loss.item(), rel=1e-4)
        torch.testing.assert_close(ours.temperature, theirs.temperature)


def test_the_parameters_of_a_loss_fn(ranks):
    ranks(2).run(with_a_loss_module)


def test_a_parameter_that_no_optimizer_holds_does_not_swell_the_norm():
    pipe, scale, norms = fullpipe.Pipeline(tiny(blocks=1)), nn.Parameter(torch.ones(())), []
    optimizer = torch.optim.SGD(pipe.parameters(), lr=0)
    for _ in range(3):
        pipe.train_step(make_batch(2), lambda log_probs, rows: -log_probs.sum() * scale)
        norms.append(pipe.clip_grad_norm_(math.inf))
        optimizer.step()
        optimizer.zero_grad()
    assert norms[0] == norms[1] == norms[2]


def cannot_be_trained():
    model, batch = tiny(blocks=2), make_batch(2)
    pipe, stale = (fullpipe.Pipeline(model, pp=2, schedule=name) for name in ("1f1b", "pipedream-2bw"))
    scale = nn.Parameter(torch.ones(()))
    hidden = {scale}
    with pytest.raises(FullpipeError, match="other ranks cannot find"):
        pipe.train_step(batch, lambda log_probs, rows: log_probs.sum() * next(iter(hidden)))
    with pytest.raises(FullpipeError, match="weight of the model"):
        pipe.train_step(batch, lambda log_probs, rows: log_probs.sum() + model.model.embed_tokens.weight.sum())
    optimizer = torch.optim.SGD([*stale.parameters(), scale])
    with pytest.raises(FullpipeError, match="pipedream-2bw cannot train"):
        list(stale.fit([batch] * 3, optimizer, objective=lambda log_probs, rows: log_probs.sum() * scale))
    pipe, scale.data = fullpipe.Pipeline(model, dp=2), torch.tensor(1.0 + dist.get_rank())
    with pytest.raises(FullpipeError, match=r"objective\.scale differs between replicas"):
        pipe.train_step(batch, lambda log_probs, rows: log_probs.sum() * scale)


def test_parameters_that_cannot_be_trained_are_refused_on_all_ranks(ranks):
    ranks(2).run(cannot_be_trained)


def sees_each_row_once():
    batch = make_batch(4) | {"row": list(range(4))}
    batch["labels"][[1, 3]] = -100
    expected, seen = reference_log_probs(tiny(blocks=2), batch).detach(), []

    def objective(log_probs, rows):
        torch.testing.assert_close(log_probs.detach(), expected[rows["row"]])
        seen.extend(rows["row"])
        if pipe.dp_size > 1:
            dist.all_reduce(count := torch.ones(()))
            assert count == 2
        return -log_probs.sum()

    for options, callers in [
        ({"pp": 2, "schedule": "zb2p"}, 1),
        ({"pp": 2, "vocab_parallel": True, "slices": 2}, 1),
        ({"tp": 2}, 2),
        ({"dp": 2}, 2),
    ]:
        pipe = fullpipe.Pipeline(tiny(blocks=2), microbatches=4, **options)
        seen.clear()
        pipe.train_step(batch, objective)
        pipe.eval_step(batch, objective)
        # Each step is clipped, so post-validation calls the next one's forwards off.
        optimizer = torch.optim.SGD(pipe.parameters(), lr=0)
        list(pipe.fit([batch] * 2, optimizer, 1e-3, post_validation=True, objective=objective))
        assert [rows for rows in gather(seen) if rows] == [[0, 1, 2, 3] * 4] * callers


def test_an_objective_sees_each_row_once_a_step_and_may_call_a_collective(ranks):
    ranks(2).run(sees_each_row_once)


def with_a_collective():
    pipe, batch, heads = fullpipe.Pipeline(tiny(blocks=2), pp=2, schedule="1f1b"), make_batch(2), dist.new_group([1])

    def objective(group, log_probs, rows):
        dist.all_reduce(count := torch.ones(()), group=group)
        return log_probs.sum() / count

    with pytest.raises(FullpipeError, match=r"all_reduce over the ranks \[0, 1\].*new_group\(\[1\]\)"):
        pipe.train_step(batch, partial(objective, None))
    compiled = torch.compile(lambda log_probs, rows: log_probs.sum(), backend="eager")
    assert pipe.train_step(batch, partial(objective, heads)) == pipe.train_step(batch, compiled)


def test_a_collective_with_ranks_that_have_no_head_is_refused(ranks):
    ranks(2).run(with_a_collective)


def fails_later():
    pipe, found = fullpipe.Pipeline(tiny(blocks=2), pp=2, schedule="zb2p", microbatches=2), []
    optimizer, batches = torch.optim.SGD(pipe.parameters()), [make_batch(2) | {"n": n} for n in (1, 1, 0, 1, 1)]
    with pytest.raises(FullpipeError, match="ZeroDivisionError"):
        found += pipe.fit(batches, optimizer, post_validation=True, objective=lambda x, rows: x.sum() * (1 / rows["n"]))
    assert [record.step for record in found] == [1, 2] and pipe.train_step(make_batch(2)).isfinite()


def test_an_objective_that_fails_in_mid_run_fails_on_all_ranks_and_loses_no_step(ranks):
    ranks(2).run(fails_later)
