"""Time fullpipe beside TRL on an agent's chats, which share a long system prompt, and by DPO on pairs of them.

The entrants and the clocks are those of `benchmarks.features`.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from benchmarks.features import training
from benchmarks.features.contest import HEADER, run_contest
from benchmarks.features.inputs import SMOLLM2, Inputs
from benchmarks.timing import hide_gpus, positive, print_table

_BATCH_SIZE = 8

_VERBS = ("list", "find", "open", "close", "cancel", "refund", "move", "archive", "approve", "export")
_THINGS = ("order", "invoice", "ticket", "shipment", "account", "booking", "contract", "payment")
_WHEN = ("yesterday", "last week", "in March", "this morning", "before the holidays", "two days ago")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agents", description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOLLM2, help="a model with SmolLM2's tokenizer")
    parser.add_argument("--rounds", type=positive, default=1, help="runs of each entrant")
    parser.add_argument("--steps", type=positive, default=3)
    parser.add_argument("--objectives", nargs="+", choices=("sft", "dpo"), default=["sft", "dpo"])
    args, table = parser.parse_args(), []
    hide_gpus()
    with TemporaryDirectory() as folder:
        for objective in args.objectives:
            rows = _rows(objective, args.steps * _BATCH_SIZE)
            job = training.Job(Inputs(Path(folder)), objective, lambda: args.model, rows, _BATCH_SIZE, objective)
            contest = training.contest(objective.upper(), "large", f"{args.steps} steps of {_BATCH_SIZE}", job)
            # On rows of one length, DDP can be the faster.
            contest = replace(contest, fastest=[name for name in contest.peers if "1 at a time" in name])
            table += run_contest(contest, contest.rows, args.rounds, every_setting=False)
    print_table(HEADER, table)


def _rows(objective: str, count: int) -> list[dict]:
    """One system prompt with a dozen tools, and for each row a question and an answer or two."""
    random = Random(0)

    def tool(verb: str, thing: str) -> str:
        fields = {f"{thing}_id": "string", "reason": "string", "notify": "boolean"}
        return json.dumps({"name": f"{verb}_{thing}", "description": f"Use this to {verb} a {thing}.", "takes": fields})

    def sentences(count: int, form: str) -> str:
        words = ({"verb": random.choice(_VERBS), "thing": random.choice(_THINGS)} for _ in range(count))
        return " ".join(form.format(**own, when=random.choice(_WHEN), id=random.randrange(10**4)) for own in words)

    def answer() -> list[dict]:
        text = sentences(random.randint(3, 5), "{id} is the {thing} from {when}, so I will {verb} it for you now.")
        return [{"role": "assistant", "content": text}]

    tools = "\n".join(tool(random.choice(_VERBS), random.choice(_THINGS)) for _ in range(12))
    system = f"You are a support agent. Call one tool at a time, and never guess its result. Your tools:\n{tools}"
    rows = []
    for _ in range(count):
        question = sentences(random.randint(2, 4), "About {thing} {id} from {when}: could you please {verb} it?")
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        sides = ("completion",) if objective == "sft" else ("chosen", "rejected")
        rows.append({"prompt": prompt} | {side: answer() for side in sides})
    return rows


if __name__ == "__main__":
    main()
