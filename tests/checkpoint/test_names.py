"""What people paste as a model's name, and which file it selects."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.checkpoint.hub.names import HubName, parse_name
from headrace.checkpoint.hub.selection import choose_gguf
from headrace.errors import ModelError

PAGE = "https://huggingface.co/o/m"


@pytest.mark.parametrize(
    ("text", "revision", "quant"),
    [
        (" o/m\n", "main", None),
        ("o/m@v1.0", "v1.0", None),
        ("o/m@refs/pr/3:Q4_K_M", "refs/pr/3", "Q4_K_M"),
        ("o/m:Q4_K_M@dev", "dev", "Q4_K_M"),
        ("hf.co/o/m:Q8_0", "main", "Q8_0"),
        ("hf.co/o/m:latest", "main", None),
        ("www.huggingface.co/o/m/", "main", None),
        ("hf://o/m@dev/a.gguf", "dev", "a.gguf"),
        (PAGE, "main", None),
        (f"{PAGE}#usage", "main", None),
        (f"{PAGE}?show_file_info=a-Q4_0.gguf", "main", "a-Q4_0.gguf"),
        (f"{PAGE}/tree/dev", "dev", None),
        (f"{PAGE}/tree/main/UD-Q4_K_XL", "main", "UD-Q4_K_XL"),
        (f"{PAGE}/blob/main/config.json", "main", None),
        (f"{PAGE}/blob/refs%2Fpr%2F3/a%20b.gguf", "refs/pr/3", "a b.gguf"),
        (f"{PAGE}/resolve/main/Q8_0/a.gguf?download=true", "main", "Q8_0/a.gguf"),
    ],
)
def test_pasted_names(text, revision, quant):
    assert parse_name(text) == HubName("o/m", revision, quant)


@pytest.mark.parametrize(
    "text", ["m", "./o/m", "o/m.gguf", "a/b/c", "o/m@../x", "https://example.com/o/m", "qwen3:8b"]
)
def test_other_texts_are_not_hub_names(text):
    assert parse_name(text) is None


@pytest.mark.parametrize(
    "text", ["hf.co/datasets/o/m", "hf.co/spaces/o/m", "https://hf.co/o", f"{PAGE}/tree/..%2Fx"]
)
def test_other_pages_of_the_hub_are_refused(text):
    with pytest.raises(ModelError, match="not a model's page"):
        parse_name(text)


PIECES = [PAGE, "hf.co/", "hf://", "o/m", "/tree/", "/blob/", "main", ".gguf", "..", "%2F", "%00"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*PIECES, *"/@:?#[ \n"]) | st.text(max_size=2)).map("".join))
def test_any_text_gives_a_name_that_stays_inside_the_cache_or_one_error(text):
    with suppress(ModelError):
        if name := parse_name(text):
            parts = [*name.repo.split("/"), *name.revision.split("/")]
            assert all(part.isprintable() and part not in ("", ".", "..") for part in parts)


@pytest.mark.parametrize("draft", ["mtp", "dflash", "eagle3", "dspark"])
def test_a_draft_is_never_taken_for_the_model(draft):
    files = [f"{draft}-X-Q8_0.gguf", f"{draft}-X-Q4_0.gguf", "Q8_0/X-MTP-Q8_0-00002-of-00002.gguf"]
    assert choose_gguf(HubName("o/m", quant="Q8_0"), files) == files[2].replace("2-of", "1-of")
    with pytest.raises(ModelError, match="no Q4_0 file"):
        choose_gguf(HubName("o/m", quant="Q4_0"), files)


@pytest.mark.parametrize("quant", ["F16", "Q4_K", "K_M"])
def test_part_of_a_label_selects_nothing(quant):
    with pytest.raises(ModelError, match="BF16, Q4_K_M"):
        choose_gguf(HubName("o/m", quant=quant), ["X-BF16.gguf", "X-Q4_K_M.gguf"])
