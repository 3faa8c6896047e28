"""New tokens a second on one GPU at Llama-3-8B's shapes, beside transformers' `generate`.

Every prompt has the same length and every answer runs to its limit, which is the best case for a padded batch.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from statistics import median

import torch

import fullpipe
from benchmarks.gpu_jobs import JOBS
from benchmarks.timing import hide_gpus, positive, print_kernels, print_table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_decoding", description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batches", type=positive, nargs="+", default=[1, 32], help="prompts in a call")
    parser.add_argument("--prompt-tokens", type=positive, default=512)
    parser.add_argument("--new-tokens", type=positive, default=64)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--profile", action="store_true", help="list the kernels of one more call of fullpipe")
    arguments = parser.parse_args()
    job, device, new = replace(JOBS["8b-lora"], lora_rank=0), torch.device(arguments.device), arguments.new_tokens
    if device.type == "cpu":
        hide_gpus()
        job = replace(job.tiny(), seq_len=job.seq_len)  # which gives the model its positions
    plain = job.model(device, bf16=True).eval()
    pipe = fullpipe.Pipeline(job.model(device, bf16=True), inference=True)
    entrants = {
        "fullpipe": lambda ids: pipe.generate(ids.tolist(), new, stop_tokens=[]),
        "transformers": lambda ids: plain.generate(
            ids.to(device), max_new_tokens=new, min_new_tokens=new, do_sample=False, use_cache=True, pad_token_id=0
        ).tolist(),
    }
    rows = []
    for batch in arguments.batches:
        seconds = {name: [] for name in entrants}
        for _ in range(1 + arguments.rounds):
            ids = torch.randint(3, job.config["vocab_size"], (batch, arguments.prompt_tokens))
            for name, generate in entrants.items():
                start = time.perf_counter()
                generate(ids)
                seconds[name].append(time.perf_counter() - start)
        rows.append((batch, *(f"{batch * new / median(own[1:]):,.0f}" for own in seconds.values())))
        if arguments.profile:
            print_kernels(partial(entrants["fullpipe"], ids))
    print_table(("Prompts", *entrants), rows)


if __name__ == "__main__":
    main()
