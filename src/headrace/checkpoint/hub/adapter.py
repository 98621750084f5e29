"""A PEFT adapter on the hub. It is small, so it is fetched whole before anything is checked."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from headrace.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from headrace.checkpoint.hub.names import HubName
from headrace.checkpoint.hub.remote import explained
from headrace.errors import ModelError

_FILES = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, "tokenizer_config.json", "chat_template.jinja"]


def fetch_adapter(name: HubName) -> Path:
    """As with models, the hub is not asked about one that the cache holds."""
    if name.quant:
        raise ModelError(f"Download the adapter {name}, and give the path of its GGUF file.")

    def snapshot(*, offline: bool) -> Path:
        found = snapshot_download(
            name.repo, revision=name.revision, allow_patterns=_FILES, local_files_only=offline
        )
        return Path(found)

    with suppress(errors.LocalEntryNotFoundError):
        if all((snapshot(offline=True) / file).exists() for file in _FILES[:2]):
            return snapshot(offline=True)
    with explained(name.repo, "its adapter"), disable_progress_bars():
        return snapshot(offline=False)
