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
from fullpipe.training.data.statistics import prefix_share
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.console import run_console
from fullpipe.training.output.folder import RunFolder
from fullpipe.training.summary import describe_prefixes

_MAX_ROWS = 3
_MAX_SEQUENCES = 8  # that are shown of one chat
_CONTEXT_TOKENS = 8  # that are decoded before a span
_MARKS, _ASCII_MARKS = ("⟦", "⟧"), ("[[[", "]]]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def preview(options: TrainOptions) -> None:
    """Prints a few rows with their labelled tokens marked. It starts no ranks, and caches the tokens for the run."""
    if os.environ.get("RANK", "0") != "0":
        return
    quiet_libraries()
    commits = RunFolder(options.out).commits(options)
    model = pin_revisions(options.model, options.revision, options.trust_remote_code, commits)
    console, reader = run_console(quiet=False), DataReader(replace(options, model=model))
    data = reader.read(console)
    setup = replace(reader.setup, seq_len=data.corpus.seq_len)
    marks = _MARKS if console.encoding.startswith("utf") else _ASCII_MARKS
    console.print(f"The model learns what stands within {marks[0]} and {marks[1]}.")
    for source in options.data:
        for row in _first_rows(iter_documents(source, **vars(setup), preferences=options.preferences)):
            for number, document in enumerate(row[:_MAX_SEQUENCES], 1):
                place = f", sequence {number} of {len(row)}" if len(row) > 1 else ""
                overflow = f", {document.overflow} at --seq-len" if document.overflow else ""
                size = f"{len(document.tokens):,} tokens, {document.num_labels:,} labelled"
                console.print(_escape_controls(f"\n{document.where}{place}: {size}{overflow}"))
                for title, tokens in _rows_with_titles(document.tokens, options.objective):
                    console.print(Text(title, "bold") + _mark_labels(tokens, setup.tokenizer, marks))
    mix = data.corpus.describe_mix(range(options.end_position(len(data.corpus))), options.seed)
    share = prefix_share(options, data.corpus, options.dp)
    shared = [f"{describe_prefixes(share)}, and need computing only once"] if share else []
    console.print("\n".join(["", *data.notes, *mix, *shared]))


def _first_rows(documents: Iterator[Document]) -> list[list[Document]]:
    """Returns the first rows, each as the sequences that its chat became. A plain text's sequence counts as a row."""
    rows: list[list[Document]] = []
    for document in documents:
        if rows and not document.starts_row and not document.is_text:
            rows[-1].append(document)
        elif len(rows) < _MAX_ROWS:
            rows.append([document])
        else:
            break
    return rows


def _rows_with_titles(tokens: Tokens, objective: str) -> list[tuple[str, Tokens]]:
    if objective == "sft":
        return [("", tokens)]
    (first, second), label = split_example(tokens)
    if objective == "kto":
        return [(f"label {label}: ".lower(), first)]
    return [("chosen: ", first), ("rejected: ", second)]


def _mark_labels(tokens: Tokens, tokenizer: PreTrainedTokenizerBase, marks: tuple[str, str]) -> Text:
    """Decodes `tokens`, with `marks` around each labelled span.

    A span is decoded together with a few tokens before it, since some tokenizers drop a leading space.
    """
    text, start = Text(), 0
    ids = (tokens % START_BIT).tolist()
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    for labelled, run in groupby(tokens >= LABEL_BIT):
        first, end = max(0, start - _CONTEXT_TOKENS), start + len(list(run))
        before = str(decode(ids[first:start]))
        shared = len(before.rstrip("\ufffd"))  # a token may end within a character
        part = _escape_controls(str(decode(ids[first:end]))[shared:])
        text.append(part.join(marks) if labelled else part, "green" if labelled else "dim")
        start = end
    return text


def _escape_controls(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
