"""Whatever a Modelfile's blobs hold, a chat is rendered or refused by name."""

import json
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny_models import quick_model

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.modelfile import Modelfile
from headrace.errors import HeadraceError
from headrace.text.loading import load_text

KEYS = "role", "content", "temperature", "top_k", "stop", "num_predict", "seed", "mirostat"
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
VALUES = st.recursive(
    SCALARS | st.sampled_from(["user", "assistant", "system", "tool"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)
BLOBS = VALUES.map(lambda value: json.dumps(value).encode()) | st.binary(max_size=16)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(quick_model(tmp_path_factory.mktemp("modelfile"), "llama"))


@settings(max_examples=300, deadline=None)
@given(kind=st.sampled_from(["system", "messages", "params", "template"]), blob=BLOBS)
def test_any_blob(checkpoint, kind, blob):
    path = checkpoint.files[0].with_name("blob")
    path.write_bytes(blob)
    with suppress(HeadraceError):
        text = load_text(replace(checkpoint, modelfile=Modelfile.read({kind: path})))
        prompt = text.chat.prompt([{"role": "user", "content": "Why?"}])
        assert "Why?" in text.tokenizer.decode(prompt.token_ids)
