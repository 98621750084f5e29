"""The generator's layouts, as sparse files, against the published files' censuses."""

import errno
import hashlib
from collections import Counter
from subprocess import CalledProcessError

import gguf
import numpy as np
import pytest
from support.synthetic import hollow

from benchmarks.synthetic import yardstick
from benchmarks.synthetic.files import Gguf
from benchmarks.synthetic.quantise import quantise
from benchmarks.synthetic.tensors import Tensor, normal, rng_for
from headrace.checkpoint import open_checkpoint
from headrace.models import build_model
from headrace.text import load_text

# The tensors' bytes and some of their types, from llama.cpp's logs and the files' headers.
PUBLISHED = {
    "flash-next": (66.41e9, {"BF16": 483, "F32": 292, "F16": 1}),
    "gemma4": (15.63 * 2**30, {"F32": 392, "Q4_K": 192, "Q5_0": 32, "Q8_0": 28, "Q6_K": 14}),
    "gpt-oss": (59.02 * 2**30, {"F32": 433, "Q8_0": 146, "MXFP4": 108}),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_model_has_the_published_layout(name, tmp_path):
    checkpoint, (nbytes, census) = open_checkpoint(hollow(tmp_path, name)), PUBLISHED[name]
    tensors = checkpoint.tensors.values()
    assert sum(tensor.nbytes for tensor in tensors) == pytest.approx(nbytes, rel=1e-3)
    assert Counter(tensor.quant_type.name for tensor in tensors).items() >= census.items()
    assert not build_model(checkpoint).notes


def test_the_mtp_block_has_the_published_size(tmp_path):
    checkpoint = open_checkpoint(hollow(tmp_path, "yardstick", "--mtp"))
    block = [tensor for name, tensor in checkpoint.tensors.items() if name.startswith("blk.40.")]
    assert sum(tensor.nbytes for tensor in block) == pytest.approx(528_858_432, abs=2000)
    assert build_model(checkpoint).mtp


def test_the_nvfp4_folder_loads(tmp_path):
    model = build_model(open_checkpoint(hollow(tmp_path, "27b-nvfp4", "--layers=4", "--shards=3")))
    assert len(model.layers) == 4 and model.mtp


def test_the_folders_words_encode_to_their_ids_as_goldens_need(tmp_path):
    tokenizer = load_text(open_checkpoint(hollow(tmp_path, "27b-nvfp4", "--layers=1"))).tokenizer
    opening = tokenizer.encode("Water boils\n")
    assert tokenizer.encode("Water boils\n w257 w25700 w248319") == [*opening, 257, 25700, 248319]


@pytest.mark.parametrize(
    ("model", "taken"), [("27b", "model.gguf"), ("27b-nvfp4", "model.gguf/config.json")]
)
def test_a_file_that_exists_is_never_replaced(tmp_path, capfd, model, taken):
    (tmp_path / taken).parent.mkdir(exist_ok=True)
    (tmp_path / taken).write_text("real")
    with pytest.raises(CalledProcessError):
        hollow(tmp_path, model, "--layers=1")
    assert "exists already" in capfd.readouterr().err and (tmp_path / taken).read_text() == "real"


def test_a_write_that_fails_leaves_no_file(tmp_path):
    def full_disk(rng):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = Gguf("any", "llama", {}, 1024, [Tensor("any", (32,), 0, full_disk)])
    with pytest.raises(OSError, match="No space"):
        model.write(tmp_path / "model.gguf", shards=2)
    assert not list(tmp_path.iterdir())


def test_the_yardsticks_bytes_do_not_change():
    """Those of its small tensors; the digest is of the 0.1.0 release's file."""
    digest = hashlib.sha256()
    for tensor in yardstick.model(4, mtp=False).tensors:
        if tensor.nbytes < 3 << 20:
            digest.update(tensor.make(rng_for(tensor.name)).tobytes())
    assert digest.hexdigest()[:16] == "f40a801c75742ce3"


@pytest.mark.parametrize(
    ("name", "error"), [("Q3_K", 0.21), ("Q4_K", 0.12), ("Q5_K", 0.07), ("Q6_K", 0.04)]
)
def test_k_quants_are_read_back(name, error):
    values, type_ = normal(rng_for(name), 8, 512), gguf.GGMLQuantizationType[name]
    assert np.std(gguf.dequantize(quantise(values, type_, 1.0), type_) - values) < error
