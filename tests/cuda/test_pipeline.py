"""What `Pipeline` does only on a GPU."""

import pytest
import torch

import fullpipe
from fullpipe.kernel_guard import VERDICTS, trial
from tests.null_gpu import NullGpus, counted
from tests.oracle import make_batch, make_packed_batch, reference_step, replica_part, tiny


@pytest.mark.parametrize(("card", "default"), [("t4", torch.float32), ("4090", torch.bfloat16)])
def test_without_a_dtype_a_name_or_config_gets_bf16_where_the_gpu_has_it(tmp_path, card, default):
    def computed_in(pipe):
        return {weight.dtype for weight in pipe._local_model.model.parameters()}

    def check():
        model, batch = tiny(blocks=1, head_dim=64), make_batch(2)
        model.save_pretrained(tmp_path)
        named, fresh, kept = (fullpipe.Pipeline(source, compile=False) for source in (tmp_path, model.config, model))
        loss = named.train_step(batch).item()
        assert computed_in(named) == computed_in(fresh) == {default}
        assert computed_in(kept) == {weight.grad.dtype for weight in named.parameters()} == {torch.float32}
        expected = reference_step(tiny(blocks=1, head_dim=64), batch).item()
        assert loss == pytest.approx(expected, rel=1e-2 if default == torch.bfloat16 else 1e-5)

    NullGpus(card, values=True).run(check)


def test_a_guard_tries_its_kernel_in_a_real_child_process(tmp_path, monkeypatch):
    def build():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # where no other test has left the verdict
        monkeypatch.delattr(trial, "run_here")  # which would stand in for a child that could not start
        fullpipe.Pipeline(tiny(blocks=1, head_dim=128), dtype=torch.bfloat16, compile=False)
        return {(verdict.failure, verdict.tried_here) for verdict in VERDICTS.known.values()}

    assert NullGpus(values=True, child_trials=True).run(build) == [{(None, True)}]


def syncs_in_steps(**options):
    """The first step is left out. It has tokens without a label, whose count is read back once."""
    model = tiny(blocks=2, head_dim=64, tie_word_embeddings=True)
    pipe = fullpipe.Pipeline(model, microbatches=2, schedule="zb1p", compile=False, **options)
    pipe.train_step(replica_part(make_packed_batch(seed=1)[0], pipe))
    with counted() as counts:
        for batch in (make_batch(4, seed=1), make_packed_batch()[0], make_batch(4, padded=False)):
            pipe.train_step(replica_part(batch, pipe))
    return counts.syncs


FSDP = {"dp": 2, "fsdp": True}


@pytest.mark.parametrize(
    ("size", "layouts"),
    [
        (1, [{}, {"dtype": torch.bfloat16}, {"recompute": True}]),
        (2, [{"pp": 2}, {"tp": 2}, {"dp": 2}, FSDP, FSDP | {"reshard": True}]),
    ],
)
def test_the_host_never_waits_in_a_dense_step(size, layouts):
    syncs = NullGpus(ranks=size, values=True).run(lambda: [syncs_in_steps(**layout) for layout in layouts])
    assert syncs == [[0] * len(layouts)] * size
