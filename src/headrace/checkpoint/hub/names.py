"""Names of hub models, as people type and paste them."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs, urlsplit

from headrace.errors import ModelError

MAIN = "main"

_HOST = r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/"
_REVISION = r"\w[\w.+-]*(?:/\w[\w.+-]*)*"
_ID = re.compile(
    rf"(?:{_HOST})?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    rf"(?:@(?P<revision>{_REVISION}))?(?::(?P<quant>[^:@]+))?(?:@(?P<late>{_REVISION}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str = MAIN
    quant: str | None = None  # a label such as Q4_K_M, or a GGUF file's path in the repository

    def __str__(self) -> str:
        revision = "" if self.revision == MAIN else f"@{self.revision}"
        return self.repo + revision + (f":{self.quant}" if self.quant else "")


def parse_name(text: str) -> HubName | None:
    """None if the text is meant as something else, such as a path."""
    text = text.strip()
    on_the_hub = re.match(f"{_HOST}|hf://", text)
    match = _ID.fullmatch(text)
    if match and not match["repo"].endswith((".gguf", ".safetensors")):
        # Ollama puts this tag on any name that has none.
        quant = None if match["quant"] == "latest" else match["quant"]
        return HubName(match["repo"], match["revision"] or match["late"] or MAIN, quant)
    return _parse_url(text) if on_the_hub else None


def _parse_url(text: str) -> HubName:
    from huggingface_hub import parse_hf_uri

    url = re.sub(f"^{_HOST}", "https://huggingface.co/", text)
    try:
        place = parse_hf_uri(url)
        shown_file = parse_qs(urlsplit(url).query).get("show_file_info", [""])[0]
    except ValueError:
        place = None
    if not place or place.type != "model" or not re.fullmatch(_REVISION, place.revision or MAIN):
        raise ModelError(
            f"{text!r:.200} is not a model's page or file. Give its id, as owner/name."
        )
    path = (place.path_in_repo or shown_file).strip("/")
    # A folder stands for the quantisation inside it, and any other file for its repository.
    selects = path.lower().endswith(".gguf") or (path and "/tree/" in url)
    return HubName(place.id, place.revision or MAIN, path if selects else None)
