"""The models and the data. Each is written when an entrant first asks for it, before any clock starts."""

import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from string import ascii_lowercase
from tempfile import mkdtemp

import peft
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, LlamaConfig

from benchmarks.features.processes import forked
from benchmarks.workloads import WORKLOADS, llama

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Llamas with random weights and SmolLM2's tokenizer, by their parameters.
_SHAPES = {
    "1M": llama(hidden=16, mlp=64, blocks=2, heads=2, kv_heads=1, vocabulary=49152),
    "38M": llama(hidden=384, mlp=1024, blocks=12, heads=6, kv_heads=2, vocabulary=49152),
    "135M": {},
}
_WORDS = [word for text in topics.values() for word in text.split() if any(map(str.isalpha, word))]
_LENGTH_SPREAD = 0.6  # the standard deviation of a length's logarithm


class Prose:
    """Passages from Python's manual, whose lengths are log-normal. They start at random, so they share no prefix.

    The manual has few distinct words. So with `varied`, one word in twelve is made up, and new words keep coming.
    """

    def __init__(self, varied: bool = False) -> None:
        self.random, self._varied = Random(0), varied

    def passage(self, median_words: int) -> str:
        count = math.ceil(median_words * self.random.lognormvariate(0, _LENGTH_SPREAD))
        start = self.random.randrange(len(_WORDS) - count)
        words = _WORDS[start : start + count]
        for place in range(self.random.randrange(12), count, 12) if self._varied else ():
            words[place] += "".join(self.random.choices(ascii_lowercase, k=3))
        return " ".join(words)

    def message(self, role: str, median_words: int) -> dict[str, str]:
        return {"role": role, "content": self.passage(median_words)}


@dataclass(frozen=True)
class Inputs:
    folder: Path

    def model(self, name: str, classifier: bool = False) -> Path:
        """Returns the folder of a model in fp32."""
        return self._once(f"{name}-classifier" if classifier else name, partial(_write_model, name, classifier))

    def adapter(self, name: str) -> Path:
        """Returns the folder of a LoRA adapter of rank 16 on all of that model's linear layers."""
        return self._once(f"{name}-adapter", partial(_write_adapter, self.model(name)))

    def rows(self, name: str, make: Callable[[], Iterable[dict]]) -> Path:
        """Returns a JSON Lines file of the rows that `make` gives."""
        return self._once(f"{name}.jsonl", lambda path: path.write_text("".join(f"{json.dumps(r)}\n" for r in make())))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields an empty folder for one run's output and caches."""
        folder = Path(mkdtemp(dir=self.folder))
        try:
            yield folder
        finally:
            shutil.rmtree(folder)

    def _once(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.folder / name
        if not path.exists():
            forked(partial(write, path))
        return path


def _write_model(name: str, classifier: bool, folder: Path) -> None:
    torch.manual_seed(0)
    # A padding token's embedding starts as zero, and SmolLM2's also ends each turn.
    kind = {"num_labels": 1} if classifier else {"pad_token_id": None}
    config = LlamaConfig(**WORKLOADS["smollm2"].config | _SHAPES[name] | kind)
    auto = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)


def _write_adapter(base: Path, folder: Path) -> None:
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # which is zero until it is trained
            torch.nn.init.normal_(weight, std=1e-3)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
