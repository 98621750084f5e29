"""The chat in a terminal."""

import sys
from collections.abc import Callable
from functools import partial

from headrace.cli.options import tell
from headrace.cli.reply import ReplyPrinter
from headrace.errors import InferenceError, RequestError
from headrace.frontend.history import Messages
from headrace.frontend.stream import Completion

_HELP = (
    "Type a message; Alt-Enter starts a new line. /reset forgets the conversation, "
    "Ctrl-C stops a reply, Ctrl-D quits."
)


class TerminalChat:
    """Made before the model loads, so that the memory plan counts what it imports."""

    def __init__(self, printer: ReplyPrinter, markdown: bool) -> None:
        self._printer = printer
        self._ask: Callable[[], str] = partial(input, "> ")
        if sys.stdout.isatty():
            self._ask = _line_editor()
            if markdown:
                from headrace.cli.markdown import MarkdownChannel

                printer.open_channel = MarkdownChannel

    def run(self, answer: Callable[[Messages], Completion]) -> None:
        self._printer.note(_HELP)
        messages: Messages = []
        while True:
            try:
                line = self._ask()
            except EOFError:
                return
            if line.strip() == "/reset":
                messages = []
            elif line.strip():
                messages = self._exchange(messages, line, answer)

    def _exchange(
        self, messages: Messages, line: str, answer: Callable[[Messages], Completion]
    ) -> Messages:
        asked = [*messages, {"role": "user", "content": line}]
        try:
            reply = answer(asked)
        except KeyboardInterrupt:
            self._printer.note("Stopped. That exchange is forgotten.")
        except (RequestError, InferenceError) as error:
            tell(f"headrace: {error} /reset starts afresh.")
        else:
            return [*asked[reply.dropped_messages :], {"role": "assistant", "content": reply.text}]
        return messages


def _line_editor() -> Callable[[], str]:
    """Its history is kept in memory only: a chat leaves nothing on disk."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda press: press.current_buffer.newline(copy_margin=False))
    return PromptSession[str]("> ", key_bindings=keys).prompt
