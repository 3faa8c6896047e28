"""Tokenizes preference examples. Each is stored as one sequence of documents.

a pair           prompt + chosen | prompt + rejected
a KTO example    prompt + answer | prompt + an answer to another prompt | its label, as one token
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np

from fullpipe.data.chat.messages import Message
from fullpipe.data.encoding import Document, Encode
from fullpipe.data.fields import check_unused_columns
from fullpipe.data.preferences import PreferenceExample, PreferenceKind
from fullpipe.data.rows import ChatRow, Row, TokenizedRow, read_completion_row
from fullpipe.data.store import LABEL_BIT, START_BIT, Tokens
from fullpipe.errors import FullpipeError

_MAX_ROWS_PER_PROMPT = 1024  # that are held in memory at once


class _AnswerPair(NamedTuple):
    """An example with the two answers that are stored after its prompt."""

    example: PreferenceExample
    answers: tuple[Any, ...]
    label: bool | None = None
    stands_alone: bool = True  # False for the second half of a pair under KTO, which is held out with the first


def example_documents(
    kind: PreferenceKind, examples: Iterable[PreferenceExample], encode: Encode
) -> Iterator[Document]:
    """Yields a document for each example, or under KTO two for a pair. A skipped example's document has no tokens."""
    pending: deque[tuple[_AnswerPair, list[Row]]] = deque()

    def rows() -> Iterator[Row]:
        plain = (_AnswerPair(example, example.answers) for example in examples)
        for pair in _with_mismatched_answers(examples) if kind == "kto" else plain:
            example = pair.example
            if example.skip_note:
                pair_rows: list[Row] = [TokenizedRow(example.where, notes=[example.skip_note])] * 2
            else:
                pair_rows = [_answer_row(kind, example, answer) for answer in pair.answers]
            pending.append((pair, pair_rows))
            yield from pair_rows

    encoded = encode(rows())
    for documents in zip(encoded, encoded, strict=True):
        yield _join_sides(kind, *pending.popleft(), documents)


def _with_mismatched_answers(examples: Iterable[PreferenceExample]) -> Iterator[_AnswerPair]:
    """Pairs each answer with an answer to the previous prompt, from which KTO estimates the KL divergence.

    The first prompt has none before it, so its rows come last, with the answers to the last prompt.
    """
    first: list[PreferenceExample] = []
    donors: list[list[PreferenceExample]] = []  # the latest run of each of the last two prompts
    for key, rows in groupby(examples, _prompt_key):
        if key is None:
            yield from (_AnswerPair(example, ()) for example in rows)
            continue
        while run := list(islice(rows, _MAX_ROWS_PER_PROMPT)):
            others = [donor for donor in donors if _prompt_key(donor[0]) != key]
            if not first:
                first = run
            elif not others and len(first) < _MAX_ROWS_PER_PROMPT:  # a skipped row interrupted the first prompt
                first += run
            else:
                yield from _with_answers_of((others or donors)[-1], run)
            donors = [*others[-1:], run]
    if first:
        others = [donor for donor in donors if _prompt_key(donor[0]) != _prompt_key(first[0])]
        yield from _with_answers_of(others[-1] if others else first, first)


def _prompt_key(example: PreferenceExample) -> tuple[Any, ...] | None:
    """Returns a key that is equal for examples with the same prompt, or None for a skipped example."""
    return None if example.skip_note else (example.prompt, example.fields.get("system"))


def _with_answers_of(donor: list[PreferenceExample], run: list[PreferenceExample]) -> Iterator[_AnswerPair]:
    """Pairs the answers in `run` with the donor's in rotation, so that KL is estimated from good and bad alike."""
    others = [answer for example in donor for answer in example.answers]
    turn = -1 if donor is run else 0  # data with a single prompt has only its own answers
    for example in run:
        labels = (True, False) if example.label is None else (example.label,)
        for index, (answer, label) in enumerate(zip(example.answers, labels, strict=True)):
            yield _AnswerPair(example, (answer, others[turn % len(others)]), label, stands_alone=not index)
            turn += 1


def _answer_row(kind: PreferenceKind, example: PreferenceExample, answer: Any) -> Row:
    """Returns the row that holds the example's prompt followed by `answer`."""
    fields = {**example.fields, "prompt": example.prompt, "completion": answer}
    row = read_completion_row(fields, example.where)
    if isinstance(row, ChatRow):
        if (role := row.messages[-1]["role"]) != "assistant":
            raise FullpipeError(f"{example.where}: an answer ends with the {role}'s turn; end it with the assistant's.")
        row = row._replace(use="scored" if kind == "reward" else "compared")
    used = [[example.prompt, other] for other in example.answers]
    used += [[value] for name, value in example.fields.items() if name not in fields]
    return row._replace(notes=[*row.notes, *check_unused_columns(fields, used, example.where)])


def _join_sides(kind: PreferenceKind, pair: _AnswerPair, rows: list[Row], sides: tuple[Document, ...]) -> Document:
    """Joins a pair's two documents into one. The result has no tokens if the example cannot be trained on."""
    trained = sides[:1] if kind == "kto" else sides
    notes = list(dict.fromkeys(note for side in trained for note in side.notes))
    overflow = "cut" if any(side.overflow for side in trained) else ""
    document = Document(pair.example.where, sides[0].tokens[:0], True, pair.stands_alone, overflow, notes)
    if pair.example.skip_note:
        return document
    if kind != "kto" and np.array_equal(sides[0].tokens, sides[1].tokens):
        note = "left out, as chosen and rejected are the same" + " within --seq-len" * bool(overflow)
        return document._replace(notes=[*notes, note])
    if kind == "reward" and overflow:
        return document._replace(notes=[*notes, "left out, as a reward is read at the end, which is beyond --seq-len"])
    if not all(side.num_labels for side in trained) or not len(sides[1].tokens):
        return document
    for side, row in zip(sides, rows, strict=True):
        if isinstance(row, ChatRow) and side.num_labels:  # as in TRL, the text after an answer is labelled too
            side.tokens[np.flatnonzero(side.tokens >= LABEL_BIT)[-1] :] |= LABEL_BIT
    if kind == "dpo" and _prompt_messages(rows[0]) == _prompt_messages(rows[1]):
        _align_label_starts(sides[0].tokens, sides[1].tokens)
    label = [] if pair.label is None else [np.array([START_BIT | pair.label], np.uint32)]
    stops = sorted({token for side in trained for token in side.stop_tokens})
    return document._replace(tokens=np.concatenate([*(side.tokens for side in sides), *label]), stop_tokens=stops)


def _prompt_messages(row: Row) -> list[Message]:
    """Returns a chat's messages before its first labelled answer."""
    if not isinstance(row, ChatRow):
        return []
    answers = (index for index, message in enumerate(row.messages) if message["role"] == "assistant")
    return row.messages[: next(index for index in answers if index not in row.masked)]


def _align_label_starts(chosen: Tokens, rejected: Tokens) -> None:
    """Starts both sides' labels at one position, as TRL does, so that both are conditioned on the same tokens.

    The prompt's last token may merge with only one of the answers, as `Sun` does with `day` but not with ` up`.
    """
    starts = [int((side >= LABEL_BIT).argmax()) for side in (chosen, rejected)]
    differing = np.flatnonzero(chosen[: min(starts)] != rejected[: min(starts)])
    shared = max(1, int(differing[0])) if len(differing) else min(starts)
    for side, start in zip((chosen, rejected), starts, strict=True):
        side[shared:start] |= LABEL_BIT


def split_example(example: Tokens) -> tuple[list[Tokens], bool]:
    """Returns a stored example's two token rows, and its KTO label, which is False if it has none."""
    first, second, *label = np.split(example, np.flatnonzero(example & START_BIT)[1:])
    return [first, second], bool(label and label[0][0] % START_BIT)
