"""An optimizer trains the pipeline as it would train the unsplit model, or is refused on every rank."""

import copy
import math

import pytest
import torch
import transformers

import fullpipe
from fullpipe import FullpipeError
from tests.oracle import make_batch, reference_step, replica_part, tiny

BATCH = make_batch(4)


def mixture():
    return tiny("mixtral", 2, num_local_experts=2)


def of_the_model_object(folder):
    for model, options in [
        (tiny(blocks=2), {"dp": 2, "fsdp": True}),
        (tiny(blocks=2), {"tp": 2}),
        (mixture(), {"dp": 2, "ep": 2}),
        (tiny(blocks=2), {"pp": 2, "offload_optimizer": True}),
        (tiny(blocks=2), {"pp": 2, "vocab_parallel": True}),
        (tiny(blocks=2).bfloat16(), {"pp": 2, "dtype": torch.bfloat16}),
        (tiny(blocks=2), {"pp": 2, "lora_rank": 2, "partition": [2, 0]}),
    ]:
        wrong = torch.optim.AdamW(model.parameters())
        pipe = fullpipe.Pipeline(model, schedule="1f1b", microbatches=2, **options)
        batch, right = replica_part(BATCH, pipe), torch.optim.AdamW(pipe.parameters())
        pipe.train_step(batch)
        for call, arguments in [
            (pipe.fit, ([batch], wrong)),
            (wrong.step, ()),
            (pipe.save_checkpoint, (folder, wrong)),
            (pipe.load_checkpoint, (folder, wrong)),
        ]:
            with pytest.raises(FullpipeError, match=r"model object's model\..*pipe\.parameters\(\)"):
                call(*arguments)
        right.step()
        model.zero_grad()
        with pytest.raises(FullpipeError, match=r"call optimizer\.zero_grad"):
            pipe.train_step(batch)
        right.zero_grad(set_to_none=False)
        pipe.train_step(batch)
        if "fsdp" in options:  # the object may still be trained by itself
            reference_step(model, BATCH)
            wrong.step()


@pytest.mark.sweep
def test_the_model_objects_parameters_are_refused_where_the_pipeline_has_its_own(ranks, tmp_path):
    ranks(2).run(of_the_model_object, tmp_path)


def shared_parameters(folder):
    model, other = tiny(blocks=2, tie_word_embeddings=True), torch.nn.Linear(2, 2)
    reference = copy.deepcopy(model)
    pipe = fullpipe.Pipeline(model, pp=2, microbatches=2)
    ours, theirs, unrelated = (torch.optim.AdamW(one.parameters(), lr=0.01) for one in (model, reference, other))
    for record in pipe.fit([BATCH] * 3, ours):
        assert record.loss == pytest.approx(float(reference_step(reference, BATCH)), rel=1e-4)
        theirs.step()
        theirs.zero_grad()
    pipe.save_checkpoint(folder, ours)
    pipe.load_checkpoint(folder, torch.optim.AdamW(pipe.parameters()))
    # Only the last rank has anything to train.
    subset = torch.optim.SGD([{"params": [w for name, w in pipe.named_parameters() if name == "model.norm.weight"]}], 1)
    first, second = pipe.fit([BATCH] * 2, subset)
    assert second.loss < first.loss
    pipe.train_step(BATCH)
    unrelated.step()
    for call, argument in ((pipe.fit, [BATCH]), (pipe.save_checkpoint, folder / "other")):
        with pytest.raises(FullpipeError, match="no parameter that this pipeline trains"):
            call(argument, unrelated)
    with pytest.raises(FullpipeError, match=r"shapes \[\[2, 2\], \[2\]\]"):
        pipe.load_checkpoint(folder, unrelated)


def test_shared_parameters_a_subset_and_an_unrelated_optimizer_work(ranks, tmp_path):
    ranks(2).run(shared_parameters, tmp_path)


class Signs(torch.optim.Optimizer):
    """Elementwise, unless its steps are scaled by the norm of each "tensor" or of "all" of them."""

    def __init__(self, params, lr=0.01, scaled_by=None):
        super().__init__(params, {"lr": lr, "scaled_by": scaled_by})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                peers = {None: [], "tensor": [weight], "all": group["params"]}[group["scaled_by"]]
                weight -= group["lr"] * weight.grad.sign() / (sum(peer.grad.norm() for peer in peers) or 1)


def matrices(pipe):
    return [weight for weight in pipe.parameters() if weight.ndim == 2]


def not_elementwise():
    for feature, model, options in [
        ("vocab_parallel", tiny(blocks=2), {"pp": 2, "vocab_parallel": True}),
        ("tp", tiny(blocks=2), {"tp": 2}),
        ("fsdp", tiny(blocks=2), {"dp": 2, "fsdp": True}),
        ("ep", mixture(), {"dp": 2, "ep": 2}),
    ]:
        pipe = fullpipe.Pipeline(model, schedule="1f1b", microbatches=2, **options)
        pipe.train_step(batch := replica_part(BATCH, pipe))
        for optimizer in (
            torch.optim.Adafactor(pipe.parameters()),
            transformers.optimization.Adafactor(pipe.parameters()),
            Signs(pipe.parameters(), scaled_by="tensor"),
            *([] if feature == "ep" else [torch.optim.Muon(matrices(pipe))]),
        ):
            with pytest.raises(FullpipeError, match=f"is not elementwise.*which {feature} splits"):
                pipe.fit([batch], optimizer)
            with pytest.raises(FullpipeError, match="is not elementwise"):
                optimizer.step()
        Signs(pipe.parameters()).step()
        if feature == "vocab_parallel":
            torch.optim.Muon([w for name, w in pipe.named_parameters() if "proj" in name]).step()
    pipe = fullpipe.Pipeline(tiny(blocks=2), pp=2, microbatches=2)
    assert len(list(pipe.fit([BATCH], Signs(pipe.parameters(), scaled_by="tensor")))) == 1
    for optimizer in (Signs(pipe.parameters(), scaled_by="all"), torch.optim.LBFGS(pipe.parameters())):
        with pytest.raises(FullpipeError, match="under pp=2 a rank has only some"):
            pipe.fit([BATCH], optimizer)


@pytest.mark.sweep
def test_an_optimizer_that_looks_across_a_split_is_refused(ranks):
    ranks(2).run(not_elementwise)


def of_other_libraries():
    class FromPipeline(torch.optim.AdamW):
        def __init__(self, pipe):
            super().__init__(pipe.parameters())

    class Normalised(Signs):
        def __init__(self, params, scale_by=None):
            super().__init__(params)
            self.scale_by = scale_by

        def step(self):
            self.param_groups[0]["scaled_by"] = self.scale_by
            super().step()

    pipe = fullpipe.Pipeline(tiny(blocks=2), pp=2, schedule="1f1b", microbatches=2, vocab_parallel=True)
    assert len(list(pipe.fit([BATCH], FromPipeline(pipe)))) == 1
    with pytest.raises(FullpipeError, match="is not elementwise"):
        pipe.fit([BATCH], Normalised(pipe.parameters(), "tensor"))
    (record,) = pipe.fit([BATCH], transformers.optimization.Adafactor([w for w in pipe.parameters() if w.ndim == 1]))
    assert math.isnan(record.lr)


def test_an_optimizer_is_judged_by_its_step_and_all_its_options(ranks):
    ranks(2).run(of_other_libraries)


def clipped_by_torch():
    for options, owner, is_refused in [
        ({"pp": 2}, "pipe", True),
        ({"pp": 2}, "model", True),
        ({"dp": 2, "fsdp": True}, "model", True),
        ({"dp": 2}, "pipe", False),
    ]:
        model = tiny(blocks=2)
        pipe = fullpipe.Pipeline(model, schedule="1f1b", microbatches=2, **options)
        pipe.train_step(replica_part(BATCH, pipe))
        weights, norm = list({"pipe": pipe, "model": model}[owner].parameters()), pipe.clip_grad_norm_(math.inf)
        if is_refused:
            with pytest.raises(FullpipeError, match=r"call pipe\.clip_grad_norm_"):
                torch.nn.utils.clip_grad_norm_(weights, 0.1)
        else:
            torch.testing.assert_close(torch.nn.utils.clip_grad_norm_(weights, 0.1), norm)
            assert pipe.clip_grad_norm_(math.inf) == pytest.approx(0.1, rel=1e-4)
        torch.nn.utils.clip_grad_norm_(next(pipe.parameters()), 0.1)  # one weight by its own norm is the same anywhere


def test_torchs_clipping_is_refused_where_it_sees_only_a_part_of_the_gradient(ranks):
    ranks(2).run(clipped_by_torch)
