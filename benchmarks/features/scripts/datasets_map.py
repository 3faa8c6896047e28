"""Tokenises a file of chats or texts with `datasets`, and prints the seconds that it took."""

import sys
import time
from pathlib import Path

import datasets

from benchmarks.features.scripts.tokenizer import load_tagged_tokenizer


def main(model: str, data: str, cache: str, processes: str) -> None:
    start = time.perf_counter()
    tokenizer = load_tagged_tokenizer(model)

    def tokenise(batch: dict) -> dict:
        if "text" in batch:
            return tokenizer([text + tokenizer.eos_token for text in batch["text"]], return_attention_mask=False)
        options = {"return_assistant_tokens_mask": True, "tokenizer_kwargs": {"return_attention_mask": False}}
        return tokenizer.apply_chat_template(batch["messages"], **options)

    rows = datasets.Dataset.from_json(data, cache_dir=cache)
    rows.map(
        tokenise,
        batched=True,
        remove_columns=rows.column_names,
        num_proc=int(processes) if int(processes) > 1 else None,
        cache_file_name=str(Path(cache, "tokens.arrow")),
    )
    print(f"\n{time.perf_counter() - start}")


if __name__ == "__main__":
    main(*sys.argv[1:])
