"""From rows to documents: runs of tokens that fit a sequence, each token marked if it carries loss."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, groupby, takewhile
from typing import NamedTuple, cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from fullpipe.data.chat.history import ChatRenderer
from fullpipe.data.chat.labels import Span
from fullpipe.data.rows import ChatRow, CompletionRow, Row, TextRow, TokenizedRow
from fullpipe.data.store import LABEL_BIT, START_BIT, Tokens
from fullpipe.errors import FullpipeError

# A tokenizer needs about a hundred times a text's size in memory, so it gets the text in parts.
_CHUNK_CHARACTERS = 1 << 14
_BATCH_CHARACTERS, _BATCH_CHUNKS = 1 << 18, 512
_LONGEST_TOKEN = 256
_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)

_Offsets = list[tuple[int, int]] | None  # each token's characters, if the tokenizer tells


class Document(NamedTuple):
    where: str
    tokens: Tokens
    starts_row: bool
    stands_alone: bool  # it may be held out without the document before it
    overflow: str = ""  # "cut" or "split", said once for each row that is too long
    notes: Sequence[str] = ()  # what of the row was dropped or goes unused, said once for each row
    stop_tokens: Sequence[int] = ()  # on which its labelled answers end
    is_text: bool = False  # it is a part of a plain text, which `Encoder.split` divides into sequences

    @property
    def num_labels(self) -> int:
        return int((self.tokens >= LABEL_BIT).sum())


Encode = Callable[[Iterable[Row]], Iterator[Document]]


class _TextChunk(NamedTuple):
    row: Row
    text: str
    spans: Iterable[Span] = ()
    line: int = 1
    last: bool = True
    notes: Sequence[str] = ()


class Encoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, seq_len: int, vocabulary: int | None, stop_tokens: Sequence[int] = ()
    ) -> None:
        if seq_len < 2:
            raise FullpipeError(
                f"a sequence of {seq_len} token(s) has nothing to predict; use a --seq-len of 2 or more."
            )
        self._tokenizer, self.seq_len, self._vocabulary = tokenizer, seq_len, vocabulary
        self._stop_tokens = stop_tokens
        self._chats = ChatRenderer(tokenizer, stop_tokens, lambda text: self._count_tokens(text) >= seq_len)
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._bos = np.array([bos] if tokenizer.encode("")[:1] == [bos] else [], np.uint32)
        self._eos = np.array([] if eos is None else [eos | LABEL_BIT], np.uint32)

    def documents(self, rows: Iterable[Row]) -> Iterator[Document]:
        return self.split(self.tokenize(rows))

    def tokenize(self, rows: Iterable[Row]) -> Iterator[Document]:
        """Rows that cannot be split are cut at `seq_len`. Plain text comes in parts that do not depend on it."""
        starts_row, of_row = True, list[Document]()
        for part, tokens, offsets in self._encode_in_batches(part for row in rows for part in self._row_chunks(row)):
            if not isinstance(part.row, TextRow):
                of_row.append(self._unsplit_document(part, tokens, offsets))
                if part.last:
                    yield from _link_row_documents(of_row)
                    of_row = []
                continue
            self._check_vocabulary(tokens, part)
            tokens |= LABEL_BIT
            if starts_row and self._starts_with_bos(tokens):
                tokens = tokens[len(self._bos) :]  # the text spells out its own BOS
            tokens = self._with_eos(tokens, part) if part.last else tokens
            if len(tokens):
                self._check_vocabulary(np.concatenate([self._bos, tokens[-1:]]), part)
                if starts_row and not len(self._bos):
                    tokens[0] %= START_BIT
                row, stops = part.row, (self._eos % START_BIT).tolist()
                yield Document(row.where, tokens, starts_row, row.whole_file, "", row.notes, stops, is_text=True)
            starts_row = part.last or (starts_row and not len(tokens))

    def split(self, documents: Iterable[Document]) -> Iterator[Document]:
        """Divides the plain text that `tokenise` gave into documents of `seq_len` tokens, each with its BOS."""
        width, rows = self.seq_len - len(self._bos), 0

        def row_number(document: Document) -> int:
            nonlocal rows
            rows += document.starts_row
            return rows

        for _, row in groupby(documents, row_number):
            first = next(row)
            parts = chain([first], row)  # noqa: B031
            if not first.is_text:
                yield from parts
                continue
            for number, (tokens, is_last) in enumerate(_fixed_length_runs((part.tokens for part in parts), width)):
                yield first._replace(
                    tokens=_mark_document_start(np.concatenate([self._bos, tokens])),
                    starts_row=not number,
                    stands_alone=not number or first.stands_alone,
                    overflow="" if number or is_last else "split",
                    notes=() if number else first.notes,
                )

    def _unsplit_document(self, part: _TextChunk, tokens: Tokens, offsets: _Offsets) -> Document:
        row, notes, stops = part.row, [*part.row.notes, *part.notes], set[int]()
        for span, first, last in self._token_ranges(part, offsets):
            if first >= self.seq_len:
                break
            tokens[first:last] |= LABEL_BIT
            if span.stop is None:
                notes.append("the chat template ends an answer with no token on which the model stops")
            elif span.stop and last <= self.seq_len:
                stops.add(self._token_id(span.stop))
        if isinstance(row, CompletionRow) and part.spans:
            tokens = np.concatenate(
                [self._bos[:0] if self._starts_with_bos(tokens) else self._bos, self._with_eos(tokens, part)]
            )
            stops.update((self._eos % START_BIT).tolist() if len(tokens) <= self.seq_len else ())
        if isinstance(row, TokenizedRow):
            tokens = np.array(row.ids, np.uint32) | np.array(row.loss_mask, np.uint32) * np.uint32(LABEL_BIT)
            stops = self._known_stop_tokens & {
                *(tokens[: self.seq_len][tokens[: self.seq_len] >= LABEL_BIT] % START_BIT).tolist()
            }
            if any(row.loss_mask) and not stops and len(tokens) <= self.seq_len:
                notes.append("no stop token is labelled, and none is added to input_ids")
        cut = "cut" if len(tokens) > self.seq_len else ""
        tokens = _mark_document_start(tokens[: self.seq_len].copy())
        self._check_vocabulary(tokens, part)
        return Document(row.where, tokens, True, True, cut, list(dict.fromkeys(notes)), sorted(stops))

    def _token_ranges(self, part: _TextChunk, offsets: _Offsets) -> Iterator[tuple[Span, int, int]]:
        """Each span, with the range of the tokens that it touches."""
        if offsets is None:
            yield from self._token_ranges_by_counting(part)
            return
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T.copy()
        for span in part.spans:
            last = max(starts.searchsorted(span.end), ends.searchsorted(span.end, "right"))
            yield span, int(ends.searchsorted(span.start, "right")), int(last)

    def _token_ranges_by_counting(self, part: _TextChunk) -> Iterator[tuple[Span, int, int]]:
        """For a tokenizer that gives no offsets. Counting from the previous span on keeps the time linear."""
        previous, done = Span(0, 0), 0
        for span in part.spans:
            known, first, last = (
                self._count_tokens(part.text[previous.start : at]) for at in (previous.end, *span[:2])
            )
            yield span, done + first - known, done + last - known
            previous, done = span, done + last - known

    @cached_property
    def _known_stop_tokens(self) -> set[int]:
        """Tokens that come with no text are stop tokens only if the model or its template says so."""
        known = {*(self._tokenizer.added_tokens_decoder.keys() & self._stop_tokens), *(self._eos % START_BIT).tolist()}
        with suppress(FullpipeError):  # there may be no template
            if token := self._chats.turn_format(False, False).end_of_turn:
                known.add(self._token_id(token))
        return known

    def _token_id(self, token: str) -> int:
        return cast(int, self._tokenizer.convert_tokens_to_ids(token))

    def _starts_with_bos(self, tokens: Tokens) -> bool:
        return np.array_equal(tokens[: len(self._bos)] % START_BIT, self._bos)

    def _with_eos(self, tokens: Tokens, part: _TextChunk) -> Tokens:
        closed = not len(self._eos) or part.text.rstrip().endswith(self._tokenizer.eos_token)
        return tokens if closed else np.concatenate([tokens, self._eos])

    def _check_vocabulary(self, tokens: Tokens, part: _TextChunk) -> None:
        ids = tokens % START_BIT
        if self._vocabulary is None or ids.max(initial=0) < self._vocabulary:
            return
        index = int((ids >= self._vocabulary).argmax())
        where, token = part.row.where, int(ids[index])
        if token >= len(self._tokenizer):
            raise FullpipeError(
                f"{where}: token {token} is outside the model's vocabulary of {self._vocabulary}; "
                "make the input_ids with the model's own tokenizer."
            )
        word = str(self._tokenizer.decode([token]))
        if isinstance(part.row, TextRow) and part.row.whole_file:
            line = part.line + str(self._tokenizer.decode(ids[:index].tolist())).count("\n")
            where = f"{where}, line {line}"
        raise FullpipeError(
            f"{where}: token {token} ({word!r}) is outside the model's vocabulary of {self._vocabulary}; "
            "add --resize-embeddings, or use the model's own tokenizer."
        )

    def _row_chunks(self, row: Row) -> Iterator[_TextChunk]:
        longest = self.seq_len * _LONGEST_TOKEN
        if isinstance(row, TextRow):
            yield from _text_chunks(row)
        elif isinstance(row, ChatRow):
            rendered = self._chats.render(row)
            for number, (text, spans, notes) in enumerate(rendered, 1):
                within = takewhile(lambda span: span.start < longest, spans)
                yield _TextChunk(row, text[:longest], within, last=number == len(rendered), notes=notes)
        elif isinstance(row, CompletionRow):
            text = row.prompt + row.completion
            if len(self._eos) and row.completion.rstrip().endswith(self._tokenizer.eos_token):
                text = text.rstrip()
            yield _TextChunk(row, text[:longest], [Span(len(row.prompt), len(text))] if row.completion.strip() else [])
        else:
            yield _TextChunk(row, "")

    def _encode_in_batches(self, parts: Iterator[_TextChunk]) -> Iterator[tuple[_TextChunk, Tokens, _Offsets]]:
        batch, size = [], 0
        for part in parts:
            batch.append(part)
            size += len(part.row.ids if isinstance(part.row, TokenizedRow) else part.text)
            if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_CHUNKS:
                yield from self._encode_batch(batch)
                batch, size = [], 0
        if batch:
            yield from self._encode_batch(batch)

    def _encode_batch(self, parts: list[_TextChunk]) -> Iterator[tuple[_TextChunk, Tokens, _Offsets]]:
        offsets = self._tokenizer.is_fast and any(part.spans for part in parts)
        encoded = self._tokenizer(
            [part.text for part in parts],
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=offsets,
            verbose=False,
        )
        for index, part in enumerate(parts):
            tokens = np.array(encoded["input_ids"][index], np.uint32)
            yield part, tokens, encoded["offset_mapping"][index] if offsets else None

    def _count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _link_row_documents(documents: list[Document]) -> list[Document]:
    """The documents of one row that have labels. The first speaks for them all, and they are held out together."""
    if len(documents) == 1:
        return documents
    first, *others = [document for document in documents if document.num_labels] or documents[:1]
    notes = list(dict.fromkeys(note for document in documents for note in document.notes))
    if others:
        notes.append("learned in several sequences, as the chat template rewrites earlier turns")
    return [
        first._replace(overflow=max(document.overflow for document in documents), notes=notes),
        *(other._replace(starts_row=False, stands_alone=False, overflow="", notes=()) for other in others),
    ]


def _mark_document_start(tokens: Tokens) -> Tokens:
    """Marks the start of a document. Nothing in it comes before the first token, so nothing may predict that."""
    tokens[:1] = tokens[:1] % START_BIT | START_BIT
    return tokens


def _fixed_length_runs(parts: Iterable[Tokens], width: int) -> Iterator[tuple[Tokens, bool]]:
    """The parts' tokens in runs of `width`, each with whether it is the last."""
    waiting = np.zeros(0, np.uint32)
    for part in parts:
        waiting = np.concatenate([waiting, part])
        while len(waiting) > width:
            yield waiting[:width], False
            waiting = waiting[width:]
    yield waiting, True


def _text_chunks(row: TextRow) -> Iterator[_TextChunk]:
    """Cuts that depend on the text alone, not on how it was read. Tokenizers split before a space anyway."""
    text, line = "", 1
    for chunk in row.chunks:
        text, start = text + chunk, 0
        while len(text) - start > _CHUNK_CHARACTERS:
            word = _LAST_WORD.match(text, start, start + _CHUNK_CHARACTERS)
            end = word.end() if word else start + _CHUNK_CHARACTERS
            yield _TextChunk(row, text[start:end], line=line, last=False)
            line, start = line + text.count("\n", start, end), end
        text = text[start:]
    if text:
        yield _TextChunk(row, text, line=line)
