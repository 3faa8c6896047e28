"""Tokenizes rows into documents: runs of tokens that fit in a sequence, each token flagged if it is a label."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import chain, groupby, takewhile
from typing import NamedTuple, cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from fullpipe.data.chat.history import ChatSplitter
from fullpipe.data.chat.labels import LabelledText, Span, TurnFormat
from fullpipe.data.chat.template import TemplateError
from fullpipe.data.rows import ChatRow, CompletionRow, Row, TextRow, TokenizedRow
from fullpipe.data.store import LABEL_BIT, START_BIT, Tokens
from fullpipe.data.tokenizing import Place, Tokenized, WordCache, tokenize_texts
from fullpipe.errors import FullpipeError

# A tokenizer needs about a hundred times a text's size in memory, so it gets the text in chunks.
_CHUNK_CHARACTERS = 1 << 14
_BATCH_CHARACTERS, _BATCH_CHUNKS = 1 << 18, 512
_LONGEST_TOKEN = 256
_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)

_Locate = Callable[[int], Place] | None


class Document(NamedTuple):
    """The flagged tokens of one row, or of a piece of it. `where` is the row's file and line, for messages."""

    where: str
    tokens: Tokens
    starts_row: bool
    stands_alone: bool  # it may go to the held-out split without the document before it
    overflow: str = ""  # "cut" (truncated) or "split", on the first document of a row that is too long
    notes: Sequence[str] = ()  # what was dropped or is unused, on the row's first document
    stop_tokens: Sequence[int] = ()  # on which its labelled answers end
    is_text: bool = False  # it is a chunk of plain text, which `Encoder.split` divides into sequences

    @property
    def num_labels(self) -> int:
        return int((self.tokens >= LABEL_BIT).sum())


Encode = Callable[[Iterable[Row]], Iterator[Document]]


class _TextChunk(NamedTuple):
    """The text of one tokenizer input: a chunk of plain text, or a rendered row with the spans that are labelled."""

    row: Row
    text: str
    spans: Iterable[Span] = ()
    line: int = 1
    last: bool = True
    notes: Sequence[str] = ()


class Encoder:
    """The tokenizer and labeller that turns rows of any kind into documents of at most `seq_len` tokens."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, seq_len: int, vocabulary: int | None, stop_tokens: Sequence[int] = ()
    ) -> None:
        if seq_len < 2:
            raise FullpipeError(
                f"a sequence of {seq_len} token(s) has nothing to predict; use a --seq-len of 2 or more."
            )
        self._tokenizer = tokenizer
        self._tokenize_texts: Callable[[list[str], bool], list[Tokenized]] = partial(tokenize_texts, tokenizer)
        self.seq_len = seq_len
        self._vocabulary = vocabulary
        self._stop_tokens = stop_tokens
        self._turn_format = cache(partial(TurnFormat, tokenizer, stop_tokens))
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._bos = np.array([bos] if tokenizer.encode("")[:1] == [bos] else [], np.uint32)
        self._eos = np.array([] if eos is None else [eos | LABEL_BIT], np.uint32)

    def cache_words(self) -> None:
        """Tokenizes each distinct word only once from now on, which is the faster way on a single thread."""
        self._tokenize_texts = WordCache(self._tokenizer).tokenize

    def tokenize(self, rows: Iterable[Row]) -> Iterator[Document]:
        """Yields the rows' documents, truncated at `seq_len`. Plain text comes in chunks, for `split` to divide."""
        starts_row, row_documents = True, list[Document]()
        chunks = (chunk for row in rows for chunk in self._row_chunks(row))
        for chunk, (tokens, locate) in self._encode_in_batches(chunks):
            if not isinstance(chunk.row, TextRow):
                row_documents.append(self._unsplit_document(chunk, tokens, locate))
                if chunk.last:
                    yield from _link_row_documents(row_documents)
                    row_documents = []
                continue
            self._check_vocabulary(tokens, chunk)
            tokens |= LABEL_BIT
            if starts_row and self._starts_with_bos(tokens):
                tokens = tokens[len(self._bos) :]  # the text spells out its own BOS
            tokens = self._with_eos(tokens, chunk) if chunk.last else tokens
            if len(tokens):
                self._check_vocabulary(np.concatenate([self._bos, tokens[-1:]]), chunk)
                if starts_row and not len(self._bos):
                    tokens[0] %= START_BIT
                row, stops = chunk.row, (self._eos % START_BIT).tolist()
                yield Document(row.where, tokens, starts_row, row.whole_file, "", row.notes, stops, is_text=True)
            starts_row = chunk.last or (starts_row and not len(tokens))

    def split(self, documents: Iterable[Document]) -> Iterator[Document]:
        """Divides the plain text from `tokenize` into documents of `seq_len` tokens, each with its BOS."""
        width, rows = self.seq_len - len(self._bos), 0

        def row_number(document: Document) -> int:
            nonlocal rows
            rows += document.starts_row
            return rows

        for _, row in groupby(documents, row_number):
            first = next(row)
            chunks = chain([first], row)  # noqa: B031
            if not first.is_text:
                yield from chunks
                continue
            for number, (tokens, is_last) in enumerate(_fixed_length_runs((chunk.tokens for chunk in chunks), width)):
                yield first._replace(
                    tokens=_mark_document_start(np.concatenate([self._bos, tokens])),
                    starts_row=not number,
                    stands_alone=not number or first.stands_alone,
                    overflow="" if number or is_last else "split",
                    notes=() if number else first.notes,
                )

    def _unsplit_document(self, chunk: _TextChunk, tokens: Tokens, locate: _Locate) -> Document:
        """Returns the labelled and truncated document of a chat, a prompt with completion, or a pre-tokenized row."""
        row = chunk.row
        notes = [*row.notes, *chunk.notes]
        stops = set[int]()
        for span, first, last in self._token_ranges(chunk, locate):
            if first >= self.seq_len:
                break
            tokens[first:last] |= LABEL_BIT
            if span.stop is None:
                notes.append("the chat template ends an answer with no token on which the model stops")
            elif span.stop and last <= self.seq_len:
                stops.add(self._token_id(span.stop))
        if isinstance(row, CompletionRow) and chunk.spans:
            bos = self._bos[:0] if self._starts_with_bos(tokens) else self._bos
            tokens = np.concatenate([bos, self._with_eos(tokens, chunk)])
            stops.update((self._eos % START_BIT).tolist() if len(tokens) <= self.seq_len else ())
        if isinstance(row, TokenizedRow):
            tokens = np.array(row.ids, np.uint32) | np.array(row.loss_mask, np.uint32) * np.uint32(LABEL_BIT)
            kept = tokens[: self.seq_len]
            stops = self._known_stop_tokens & set((kept[kept >= LABEL_BIT] % START_BIT).tolist())
            if any(row.loss_mask) and not stops and len(tokens) <= self.seq_len:
                notes.append("no stop token is labelled, and none is added to input_ids")
        overflow = "cut" if len(tokens) > self.seq_len else ""
        tokens = _mark_document_start(tokens[: self.seq_len].copy())
        self._check_vocabulary(tokens, chunk)
        return Document(row.where, tokens, True, True, overflow, list(dict.fromkeys(notes)), sorted(stops))

    def _token_ranges(self, chunk: _TextChunk, locate: _Locate) -> Iterator[tuple[Span, int, int]]:
        """Yields each labelled span with the start and end of the tokens that it touches."""
        if locate:
            for span in chunk.spans:
                yield span, locate(span.start).ended, max(locate(span.end))
            return
        # A slow tokenizer has no offsets. Counting tokens span by span keeps the time linear.
        previous, done = Span(0, 0), 0
        for span in chunk.spans:
            texts = (chunk.text[previous.start : end] for end in (previous.end, span.start, span.end))
            known, first, last = map(self._count_tokens, texts)
            yield span, done + first - known, done + last - known
            previous, done = span, done + last - known

    @cached_property
    def _known_stop_tokens(self) -> set[int]:
        """The ids that count as stop tokens in pre-tokenized rows: those that the model or its template names."""
        known = {*(self._tokenizer.added_tokens_decoder.keys() & self._stop_tokens), *(self._eos % START_BIT).tolist()}
        with suppress(FullpipeError):  # there may be no template
            if token := self._turn_format(tools=False, scored=False).end_of_turn:
                known.add(self._token_id(token))
        return known

    def _token_id(self, token: str) -> int:
        return cast(int, self._tokenizer.convert_tokens_to_ids(token))

    def _starts_with_bos(self, tokens: Tokens) -> bool:
        return np.array_equal(tokens[: len(self._bos)] % START_BIT, self._bos)

    def _with_eos(self, tokens: Tokens, chunk: _TextChunk) -> Tokens:
        """Returns the tokens with a labelled EOS appended, unless the text already ends with it."""
        closed = not len(self._eos) or chunk.text.rstrip().endswith(self._tokenizer.eos_token)
        return tokens if closed else np.concatenate([tokens, self._eos])

    def _check_vocabulary(self, tokens: Tokens, chunk: _TextChunk) -> None:
        """Raises FullpipeError, naming the row, if a token lies outside the model's vocabulary."""
        ids = tokens % START_BIT
        if self._vocabulary is None or ids.max(initial=0) < self._vocabulary:
            return
        index = int((ids >= self._vocabulary).argmax())
        where, token = chunk.row.where, int(ids[index])
        if token >= len(self._tokenizer):
            raise FullpipeError(
                f"{where}: token {token} is outside the model's vocabulary of {self._vocabulary}; "
                "make the input_ids with the model's own tokenizer."
            )
        word = str(self._tokenizer.decode([token]))
        if isinstance(chunk.row, TextRow) and chunk.row.whole_file:
            line = chunk.line + str(self._tokenizer.decode(ids[:index].tolist())).count("\n")
            where = f"{where}, line {line}"
        raise FullpipeError(
            f"{where}: token {token} ({word!r}) is outside the model's vocabulary of {self._vocabulary}; "
            "add --resize-embeddings, or use the model's own tokenizer."
        )

    def _row_chunks(self, row: Row) -> Iterator[_TextChunk]:
        """Yields the texts to tokenize for one row. Text that cannot lie within `seq_len` tokens is dropped early."""
        longest = self.seq_len * _LONGEST_TOKEN
        if isinstance(row, TextRow):
            yield from _text_chunks(row)
        elif isinstance(row, ChatRow):
            rendered = self._label_chat(row)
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

    def _label_chat(self, chat: ChatRow) -> list[LabelledText]:
        """Returns the chat's labelled texts: one, or several if the template rewrites earlier turns."""
        if not self._tokenizer.chat_template:
            raise FullpipeError(
                f"{chat.where}: the row is a chat, but the tokenizer has no chat template; "
                "give --chat-template a file or an instruct model's name, or use rows of prompt and completion."
            )
        try:
            format = self._turn_format(tools="tools" in chat.variables, scored=chat.use == "scored")
            return ChatSplitter(format, chat, lambda text: self._count_tokens(text) >= self.seq_len).label()
        except TemplateError as error:
            raise FullpipeError(f"{chat.where}: the chat template refuses the row: {error}.") from None

    def _encode_in_batches(self, chunks: Iterator[_TextChunk]) -> Iterator[tuple[_TextChunk, Tokenized]]:
        batch, size = [], 0
        for chunk in chunks:
            batch.append(chunk)
            size += len(chunk.row.ids if isinstance(chunk.row, TokenizedRow) else chunk.text)
            if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_CHUNKS:
                yield from self._encode_batch(batch)
                batch, size = [], 0
        if batch:
            yield from self._encode_batch(batch)

    def _encode_batch(self, chunks: list[_TextChunk]) -> Iterator[tuple[_TextChunk, Tokenized]]:
        results = self._tokenize_texts([chunk.text for chunk in chunks], any(chunk.spans for chunk in chunks))
        return zip(chunks, results, strict=True)

    def _count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _link_row_documents(documents: list[Document]) -> list[Document]:
    """Returns one row's labelled documents, marked to be held out together. The first carries the row's notes."""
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
    """Flags the first token as a document's start, in place, and unlabels it, since nothing precedes it."""
    tokens[:1] = tokens[:1] % START_BIT | START_BIT
    return tokens


def _fixed_length_runs(chunks: Iterable[Tokens], width: int) -> Iterator[tuple[Tokens, bool]]:
    """Yields the chunks' tokens in runs of `width`, each with whether it is the last."""
    pending = np.zeros(0, np.uint32)
    for chunk in chunks:
        pending = np.concatenate([pending, chunk])
        while len(pending) > width:
            yield pending[:width], False
            pending = pending[width:]
    yield pending, True


def _text_chunks(row: TextRow) -> Iterator[_TextChunk]:
    """Cuts a text before spaces, where tokenizers split anyway. The cuts do not depend on how the file was read."""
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
