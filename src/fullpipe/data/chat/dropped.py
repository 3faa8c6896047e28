"""What a template leaves out of a chat: refused if an answer consists of it or depends on it, and else named."""

from collections.abc import Collection

from fullpipe.data.chat.tracing import Piece, Trace
from fullpipe.data.rows import Chat
from fullpipe.errors import FullpipeError

_CONTEXT = ("the content", "the tool_calls", "the tools", "the documents")


def check_dropped(chat: Chat, trace: Trace, kept: Collection[int], learned: Collection[int]) -> list[str]:
    """Notes on the pieces that are not among `kept`. Messages after the last of the `learned` answers do not count."""
    last = max(learned, default=-2)
    lost = [piece for number, piece in enumerate(trace.pieces) if number not in kept and piece.message <= last]
    present = {trace.pieces[number][:2] for number in kept} if lost else set()
    for piece in lost:
        if piece.spoken and piece.message in learned and chat.use != "scored":
            needed = _is_answer(piece, (piece.message, "the tool_calls") in present)
        else:
            needed = piece[:2] not in present and _is_context(piece, chat, trace)
        if needed:
            raise _refusal(piece, chat)
    for index, name, usual in trace.misnamed:
        if index in learned and chat.use != "scored":
            raise FullpipeError(
                f"{chat.where}: the chat template drops the field {name!r} of an answer, so the model would be trained "
                f"without it; rename it to {usual}, or remove it from the data."
            )
    return [
        f"the chat template drops {field}" + (f" of {chat.messages[index]['role']} messages" if index >= 0 else "")
        for index, field in [*(piece[:2] for piece in lost), *trace.unread]
    ]


def _is_answer(piece: Piece, has_call: bool) -> bool:
    """Some formats have no place for text beside a call, so their models never write any."""
    if piece.field == "the content":
        return not has_call
    return piece.field in ("the reasoning", "the tool_calls") and not piece.is_detail


def _is_context(piece: Piece, chat: Chat, trace: Trace) -> bool:
    if piece.field == "the tools":  # some files also spell them out in the system prompt
        opening = " ".join(str(message["content"]) for message in chat.messages[: trace.answers[0]])
        names = (tool.get("function", tool).get("name") for tool in chat.variables["tools"] if isinstance(tool, dict))
        return not all(str(name) in opening for name in names)
    return piece.field in _CONTEXT and not (piece.spoken and piece.field == "the content")


def _refusal(piece: Piece, chat: Chat) -> FullpipeError:
    what = piece.field
    if piece.message >= 0:
        part = "a part of " * (piece.field == "the content" and piece.end < len(piece.text.rstrip()))
        what = f"{part}{what} of a message from the {chat.messages[piece.message]['role']}"
    is_reasoning = piece.field == "the reasoning"
    several = chat.use == "compared" and piece.spoken and 0 <= piece.message < len(chat.messages) - 1
    return FullpipeError(
        f"{chat.where}: the chat template drops {what} ({piece.text!r:.60}), so the model would be trained without it; "
        + "end the row after that answer, " * several
        + "turn reasoning on in the row's chat_template_kwargs if the template has a switch, " * is_reasoning
        + "give --chat-template a template that writes it, or remove it from the data."
    )
