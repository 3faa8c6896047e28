import time

import torch.distributed as dist

from fullpipe.data.cache import get_or_build


def builder(root):
    dist.barrier()
    time.sleep(0.2 * (dist.get_rank() == 0))
    return get_or_build(root, "key", lambda folder: dist.get_rank())[1]["facts"]


def test_the_rank_that_shows_progress_builds_though_another_comes_first(ranks, tmp_path):
    assert ranks(2).run(builder, tmp_path) == [0, 0]
