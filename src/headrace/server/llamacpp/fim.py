"""Fill-in-the-middle prompts, in the layout that llama.cpp gives them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from headrace.errors import PromptTooLongError
from headrace.frontend.job import Job
from headrace.frontend.processor import Processor
from headrace.server.http.errors import unsupported
from headrace.text import Tokenizer

# The prefix's, the suffix's and the middle's, for Qwen, Granite, DeepSeek and GLM.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
)
_REPOSITORY, _FILE = "<|repo_name|>", "<|file_sep|>"
_OTHER_ENDINGS = (_REPOSITORY, _FILE, "<|fim_pad|>", "<fim_pad>", "<reponame>", "<filename>")


@dataclass(frozen=True)
class Snippet:
    """A part of another file, which the model may draw on."""

    filename: str
    text: str


def fim_markers(tokenizer: Tokenizer) -> tuple[str, str, str] | None:
    return next((names for names in _SPELLINGS if tokenizer.controls.keys() >= {*names}), None)


def infilling(
    job: Job, processor: Processor, prefix: str, suffix: str, snippets: Sequence[Snippet] = ()
) -> Job:
    """`job` with the prompt for that gap. Snippets are left out, oldest first, to fit."""
    tokenizer, context = processor.text.tokenizer, processor.context
    if not (markers := fim_markers(tokenizer)):
        raise unsupported("suffix", "this model has no fill-in-the-middle tokens")
    guard, has_files = tokenizer.guard, tokenizer.controls.keys() >= {_REPOSITORY, _FILE}

    def encode(marked: str) -> list[int]:
        processor.check_length(len(marked))
        return tokenizer.encode_guarded(marked, context)

    gap = encode(f"{markers[0]}{guard(prefix)}{markers[1]}{guard(suffix)}{markers[2]}")
    opening = [] if tokenizer.bos is None else [tokenizer.bos]
    if snippets and has_files:
        opening += encode(f"{_REPOSITORY}myproject\n")
        gap = encode(f"{_FILE}filename\n") + gap
    room = context - context // 4 - len(opening) - len(gap)  # a quarter is for the reply
    others: list[int] = []
    for snippet in reversed(snippets):
        heading = f"{_FILE}{guard(snippet.filename)}\n" if has_files else "\n\n--- snippet ---\n\n"
        try:
            token_ids = encode(heading + guard(snippet.text))
        except PromptTooLongError:
            break
        if len(token_ids) + len(others) > room:
            break
        others = token_ids + others
    endings = tokenizer.controls.keys() & {*markers, *_OTHER_ENDINGS}
    stop_ids = job.stop_ids | {tokenizer.controls[name] for name in endings}
    return replace(job, prompt=[opening + others + gap], stop_ids=stop_ids)
