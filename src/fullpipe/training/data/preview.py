"""`fullpipe train --preview`: a few rows as the model will see them."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

from rich.text import Text
from transformers import PreTrainedTokenizerBase

from fullpipe.data.encoding import Document
from fullpipe.data.examples import split_example
from fullpipe.data.preparing import iter_documents
from fullpipe.data.store import LABEL_BIT, START_BIT, Tokens
from fullpipe.models.adapters.sources import pin_revisions
from fullpipe.models.library_output import quiet_libraries
from fullpipe.training.data.inputs import DataReader
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.console import run_console
from fullpipe.training.output.folder import RunFolder

_ROWS = 3
_SEQUENCES = 8  # that are shown of one chat
_CONTEXT = 8  # tokens that are decoded before a run
_MARKS, _ASCII_MARKS = ("⟦", "⟧"), ("[[[", "]]]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def preview(options: TrainOptions) -> None:
    """Needs no ranks and writes no run. The tokens that the summary needs stay in the cache, for the run."""
    if os.environ.get("RANK", "0") != "0":
        return
    quiet_libraries()
    model = pin_revisions(
        options.model, options.revision, options.trust_remote_code, RunFolder(options.out).commits(options)
    )
    console, reader = run_console(quiet=False), DataReader(replace(options, model=model))
    inputs = reader.read(console)
    encoding = replace(reader.encoding, seq_len=inputs.corpus.seq_len)
    marks = _MARKS if console.encoding.startswith("utf") else _ASCII_MARKS
    console.print(f"The model learns what stands within {marks[0]} and {marks[1]}.")
    for source in options.data:
        for row in _first_rows(iter_documents(source, **vars(encoding), preferences=options.preferences)):
            for number, document in enumerate(row[:_SEQUENCES], 1):
                place = f", sequence {number} of {len(row)}" if len(row) > 1 else ""
                fate = f", {document.overflow} at --seq-len" if document.overflow else ""
                size = f"{len(document.tokens):,} tokens, {document.num_labels:,} labelled"
                console.print(_shown(f"\n{document.where}{place}: {size}{fate}"))
                for title, tokens in _parts(document.tokens, options.objective):
                    console.print(Text(title, "bold") + _marked(tokens, reader.tokenizer, marks))
    mix = inputs.corpus.describe_mix(range(options.end_position(len(inputs.corpus))), options.seed)
    console.print("\n".join(["", *inputs.notes, *mix]))


def _first_rows(found: Iterator[Document]) -> list[list[Document]]:
    """Each with all the sequences that a chat becomes. Each sequence of a plain text counts as a row."""
    rows: list[list[Document]] = []
    for document in found:
        if rows and not document.starts_row and not document.is_text:
            rows[-1].append(document)
        elif len(rows) < _ROWS:
            rows.append([document])
        else:
            break
    return rows


def _parts(tokens: Tokens, objective: str) -> list[tuple[str, Tokens]]:
    if objective == "sft":
        return [("", tokens)]
    (first, second), label = split_example(tokens)
    return (
        [(f"label {label}: ".lower(), first)] if objective == "kto" else [("chosen: ", first), ("rejected: ", second)]
    )


def _marked(tokens: Tokens, tokenizer: PreTrainedTokenizerBase, marks: tuple[str, str]) -> Text:
    """Each run is decoded after a few of the tokens before it, since some tokenizers drop a space at the start."""
    text, ids, start = Text(), (tokens % START_BIT).tolist(), 0
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    for learned, run in groupby(tokens >= LABEL_BIT):
        first, end = max(0, start - _CONTEXT), start + len(list(run))
        before = str(decode(ids[first:start]))
        shared = len(before.rstrip("\ufffd"))  # a token may end within a character
        part = _shown(str(decode(ids[first:end]))[shared:])
        text.append(part.join(marks) if learned else part, "green" if learned else "dim")
        start = end
    return text


def _shown(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
