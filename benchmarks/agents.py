"""Time `fullpipe train` beside TRL on the same cores: SmolLM2 on an agent's chats, and by DPO on pairs of them.

All entrants train every weight in fp32 for one epoch, on the same made-up file and with the same batch size. TRL takes
one example at a time, so that it pads least, and has its activation checkpointing turned off.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from statistics import fmean, median
from tempfile import TemporaryDirectory

from benchmarks.timing import positive, print_table, ratios, spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = "fullpipe train --pp 2"
_BATCH_SIZE, _RATE, _CORES = 8, "1e-6", 2

_VERBS = ("list", "find", "open", "close", "cancel", "refund", "move", "archive", "approve", "export")
_THINGS = ("order", "invoice", "ticket", "shipment", "account", "booking", "contract", "payment")
_WHEN = ("yesterday", "last week", "in March", "this morning", "before the holidays", "two days ago")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agents", description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=positive, default=1, help="runs of each entrant")
    parser.add_argument("--steps", type=positive, default=3)
    parser.add_argument("--objectives", nargs="+", choices=("sft", "dpo"), default=["sft", "dpo"])
    parser.add_argument("--trl", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trl:
        return _train_with_trl(*args.trl)
    table = []
    for objective in args.objectives:
        with TemporaryDirectory() as folder:
            data = Path(folder, "data.jsonl")
            data.write_text("".join(json.dumps(row) + "\n" for row in _rows(objective, args.steps * _BATCH_SIZE)))
            commands = _commands(objective, data, folder)
            runs = {name: [] for name in commands}
            for _ in range(args.rounds):
                for name, (command, threads) in commands.items():
                    runs[name].append(_run(command, threads))
        for name, own in runs.items():
            training, whole, losses = zip(*own, strict=True)
            speedup = spread(ratios(training, [run[0] for run in runs[OURS]]), ".2f")
            table.append(
                (objective, name, spread(training, ".0f"), speedup, spread(whole, ".0f"), f"{median(losses):.3f}")
            )
    print_table(("Objective", "Entrant", "Training, s", "Times fullpipe's", "Whole command, s", "Mean loss"), table)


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


def _commands(objective: str, data: Path, folder: str) -> dict[str, tuple[list[str], int]]:
    """Each entrant's command, and its threads in a process."""
    ours = (
        f"train --model {MODEL} --pp {_CORES} --objective {objective} --batch-size {_BATCH_SIZE} --lr {_RATE} --force"
    )
    paths = ["--data", str(data), "--out", f"{folder}/ours", "--cache", f"{folder}/cache"]
    trl = ["-m", "benchmarks.agents", "--trl", objective, str(data), f"{folder}/trl"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={_CORES}"]
    return {
        OURS: ([sys.executable, "-m", "fullpipe", *ours.split(), *paths], 1),
        "TRL, one process": ([sys.executable, *trl], _CORES),
        "TRL, data parallel": ([sys.executable, *torchrun, *trl], 1),
    }


def _run(command: list[str], threads: int) -> tuple[float, float, float]:
    """Returns the seconds from the loaded model to the last step, those of the whole command, and the mean loss.

    The first include the reference's log-probabilities, which fullpipe computes before its first step.
    """
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": ""}
    start, lines = time.perf_counter(), []
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        lines += ((time.perf_counter(), line) for line in run.stdout)
    if run.returncode:
        raise RuntimeError("".join(line for _, line in lines))
    began = next(at for at, line in lines if line.startswith(("MFU is of", "training begins")))
    steps = [(at, float(found[1])) for at, line in lines if (found := re.match(r"step .*?loss (\S+)", line))]
    return steps[-1][0] - began, time.perf_counter() - start, fmean(loss for _, loss in steps)


def _train_with_trl(objective: str, data: str, out: str) -> None:
    import datasets
    import torch
    import transformers
    import trl
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True

    class Lines(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            print("training begins")

        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs and state.is_world_process_zero:
                print(f"step {state.global_step} loss {logs['loss']}")

    trainer, config = (trl.SFTTrainer, trl.SFTConfig) if objective == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    processes = int(os.environ.get("WORLD_SIZE", 1))
    settings = config(
        out,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=_BATCH_SIZE // processes,
        num_train_epochs=1,
        learning_rate=float(_RATE),
        lr_scheduler_type="constant",
        ddp_backend="gloo" if processes > 1 else None,
        ddp_find_unused_parameters=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    rows = datasets.Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    run = trainer(MODEL, args=settings, train_dataset=rows, callbacks=[Lines()])
    run.train()
    run.save_model()


if __name__ == "__main__":
    main()
