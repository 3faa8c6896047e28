"""The executor is handed the very instructions that were verified."""

from unittest import mock

import torch

import fullpipe
from fullpipe import lowering
from fullpipe.runtime.executor import Executor
from fullpipe.schedule import CommitUpdate, PairedOps
from tests.oracle import make_batch, replica_part, tiny


def kinds_run(pipe, action):
    """Runs `action`, checks that each program was verified before it ran, and returns the instructions' types."""
    verify, run = lowering.verify, Executor.run
    verified, kinds = [], set()

    def recording_verify(program, *peers):
        verify(program, *peers)
        verified.extend(program.instructions)

    def checking_run(executor, instructions, *args):
        assert any(instructions is code for code in verified)
        kinds.update(map(type, instructions))
        return run(executor, instructions, *args)

    with mock.patch.object(lowering, "verify", recording_verify), mock.patch.object(Executor, "run", checking_run):
        action(pipe)
    return kinds


def fit(pipe, **options):
    return list(pipe.fit([make_batch(4)] * 3, torch.optim.SGD(pipe.parameters(), lr=0.01), **options))


def run_every_kind_of_step():
    pipe = fullpipe.Pipeline(tiny(blocks=2), pp=2, schedule="zb1p", microbatches=4)
    assert kinds_run(pipe, lambda pipe: pipe.eval_step(make_batch(4)))
    assert CommitUpdate in kinds_run(pipe, lambda pipe: fit(pipe, post_validation=True))
    assert CommitUpdate in kinds_run(fullpipe.Pipeline(tiny(blocks=2), pp=2, schedule="pipedream-2bw"), fit)
    mixture = tiny("mixtral", 1, num_experts_per_tok=2, num_local_experts=4)
    pipe = fullpipe.Pipeline(mixture, pp=1, dp=2, ep=2, schedule="1f1b", microbatches=3)
    # The second replica has one micro-batch fewer.
    assert PairedOps in kinds_run(pipe, lambda pipe: pipe.train_step(replica_part(make_batch(5), pipe)))


def test_what_runs_is_what_was_verified(ranks):
    ranks(2).run(run_every_kind_of_step)
