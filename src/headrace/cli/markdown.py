"""A reply's Markdown, drawn in the terminal as it arrives."""

from markdown_it import MarkdownIt
from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

from headrace.cli.reply import CONTROLS


class MarkdownChannel:
    """Finished blocks are printed once. Only the last one is redrawn as it grows."""

    def __init__(self) -> None:
        # Rich would drop what looks like HTML, such as List<int>, and a link's definition.
        self._parser = MarkdownIt(options_update={"html": False}).disable("reference")
        self._parser.enable(["table", "strikethrough"])
        self._console = Console()
        self._text = ""
        self._live = Live(console=self._console, transient=True, get_renderable=self._last_lines)

    def write(self, text: str) -> None:
        self._text += CONTROLS.sub("", text)
        self._live.start()
        if "\n" in text:
            lines = self._text.split("\n")
            tokens = self._parser.parse("\n".join(lines[:-1]))
            start = max((one.map[0] for one in tokens if one.map and not one.level), default=0)
            if start:
                self._text = "\n".join(lines[start:])
                self._console.print(self._rendered("\n".join(lines[:start])), "")

    def close(self) -> None:
        text, self._text = self._text, ""
        self._live.stop()
        if text:
            self._console.print(self._rendered(text))

    def _rendered(self, text: str) -> Markdown:
        markdown = Markdown("", hyperlinks=False)
        markdown.parsed = self._parser.parse(text)
        return markdown

    def _last_lines(self) -> RenderableType:
        lines = self._console.render_lines(self._rendered(self._text), pad=False)
        return SegmentLines(lines[-max(1, self._console.height - 2) :], new_lines=True)
