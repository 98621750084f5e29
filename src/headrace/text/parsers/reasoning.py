"""Telling a reply's reasoning from its answer."""

from dataclasses import dataclass

from headrace.text.parsers.reader import Reader
from headrace.text.parsers.scanner import Reading
from headrace.text.templates.conversation import Message


@dataclass(frozen=True)
class ReasoningParser:
    """Reasoning between two tags, at the start of the reply."""

    opener: str
    closer: str
    padding: str = ""  # what a template writes around the closer of empty reasoning
    answer_opener: str = ""  # what comes before an answer that is not a call

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer, self.answer_opener)

    def read(self, reply: Reader, may_think: bool) -> Reading[None]:
        """The whole reply."""
        if may_think and not reply.thinking:
            space = yield from reply.scanner.span()
            reply.thinking = yield from reply.scanner.take(self.opener)
            reply.content("" if reply.thinking else space)
        if reply.thinking:
            yield from reply.read_reasoning(self.closer)
        yield from reply.read_answer()

    def switched_off(self, prompt: str) -> str:
        """For a template that cannot be told not to think."""
        if not prompt.rstrip().endswith(self.opener):
            return prompt
        return f"{prompt.rstrip()}{self.padding}{self.closer}{self.padding}"

    def is_off(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closer)

    def recalled(self, message: Message) -> Message:
        """A past reply, with its `reasoning_content` where the template looks for it."""
        return message


THINK_TAGS = ReasoningParser("<think>", "</think>", padding="\n\n")
