"""Finding a model's files, and what is said when they are incomplete."""

import itertools
import json
import os
import shutil

import gguf
import numpy as np
import pytest
from support.forward import reference_logits
from support.refusals import assert_refused
from support.tiny_models import CONTAINERS, TinyModel, load_model, random_tokens

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.safetensors_files import read_index
from headrace.checkpoint.values import read_floats

INDEX = "model.safetensors.index.json"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def tiny(tmp_path):
    return TinyModel(tmp_path / "mes modèles [1]", "granitemoe")


def split(tiny, container):
    """What to open, and its three shards."""
    if container == "gguf":
        return tiny.write_gguf("split.gguf", shards=3), sorted(tiny.directory.glob("split-*"))
    folder = tiny.write_safetensors("split", shards=3)
    return folder, sorted(folder.glob("*.safetensors"))


def test_gguf_header_agrees_with_the_gguf_package(tiny):
    def add(writer):
        writer.add_custom_alignment(256)
        writer.add_array("test.floats", [0.5, -2.0])
        writer.add_int64("test.negative", -(2**40))

    path = tiny.write_gguf("model.gguf", edit=add)
    checkpoint, reader = open_checkpoint(path), gguf.GGUFReader(path)
    fields = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    assert dict(checkpoint.metadata) == fields
    assert len(checkpoint.tensors) == len(reader.tensors)
    for tensor in reader.tensors:
        np.testing.assert_array_equal(read_floats(checkpoint.tensors[tensor.name]), tensor.data)


@pytest.mark.parametrize("container", CONTAINERS)
def test_split_model_opens_from_any_shard_or_its_folder(tiny, container):
    _, shards = split(tiny, container)
    assert len(shards) == 3
    tokens = random_tokens(8)
    results = [reference_logits(load_model(path), tokens) for path in (*shards, shards[0].parent)]
    for logits in results:
        np.testing.assert_array_equal(
            logits, reference_logits(load_model(tiny.path(container)), tokens)
        )


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("damage", "phrases"),
    [
        (lambda path: path.unlink(), ["missing", "Download it"]),
        (lambda path: os.truncate(path, path.stat().st_size - 1024), ["truncated", "download it"]),
        (lambda path: os.truncate(path, 100), ["truncated"]),
        (lambda path: os.truncate(path, 0), ["truncated: it has 0 bytes"]),
        (lambda path: path.write_text(LFS_POINTER), ["Git LFS pointer", "git lfs pull"]),
        (lambda path: path.write_text("<!DOCTYPE html><html>"), ["web page"]),
        (lambda path: path.unlink() or os.mkfifo(path), ["not a regular file"]),
    ],
    ids=["missing", "cut", "header-cut", "empty", "lfs", "html", "pipe"],
)
def test_damaged_shard_is_named(tiny, container, damage, phrases):
    model, shards = split(tiny, container)
    damage(shards[1])
    assert_refused(model, shards[1], *phrases)


def test_gguf_shards_that_do_not_belong_together(tiny):
    first, shards = split(tiny, "gguf")
    shutil.copy(shards[1], shards[2])
    assert_refused(first, shards[2], "not shard 3 of 3")
    assert_refused(
        first.rename(first.with_name("renamed.gguf")), "one of 3 shards", "original names"
    )


def test_safetensors_shard_without_its_tensors(tiny):
    folder, shards = split(tiny, "safetensors")
    shutil.copy(shards[1], shards[2])
    assert_refused(folder, shards[2], "lacks")
    (folder / INDEX).unlink()
    assert_refused(folder, "both hold")


@pytest.mark.parametrize(
    "name", ["../outside", "sub/../../outside", "{}", "..\\outside", "C:x", "a\0"]
)
def test_index_cannot_point_outside_the_folder(tiny, name):
    folder, shards = split(tiny, "safetensors")
    outside = shards[0].rename(folder.parent / "outside")
    escaped = json.dumps(name.format(outside))
    index = (folder / INDEX).read_text().replace(f'"{shards[0].name}"', escaped)
    (folder / INDEX).write_text(index)
    assert_refused(folder, INDEX, "outside the model's folder")


def test_config_and_index_as_windows_saves_them(tiny):
    folder, _ = split(tiny, "safetensors")
    expected = open_checkpoint(folder)
    for name, quant_type in ("config.json", "utf-16"), (INDEX, "utf-8-sig"):
        (folder / name).write_text((folder / name).read_text(), quant_type, newline="\r\n")
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.config, checkpoint.tensors) == (expected.config, expected.tensors)


def test_extra_files_in_a_folder(tiny):
    folder, shards = split(tiny, "safetensors")
    stray = shutil.copy(shards[0], folder / "tuned.safetensors")
    assert_refused(stray, "not part of the model")

    single = shards[0].rename(folder / "model.safetensors")
    assert open_checkpoint(folder).files == (single,)
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(shards[0].name, single.name))
    assert set(open_checkpoint(folder).files) == {single, *shards[1:]}


def test_things_that_are_not_a_model(tiny):
    folder = tiny.directory
    for path in "", "granite", "models/absent.gguf", folder / "absent", "a\0b", "x" * 5000:
        assert_refused(path, "no model at")
    assert_refused(folder, "no config.json")
    (folder / "config.json").write_text("{}")
    (folder / "pytorch_model.bin").write_bytes(b"PK\3\4")
    assert_refused(folder, "no .safetensors file")
    assert_refused(folder / "pytorch_model.bin", "not a GGUF file")
    tiny.write_gguf("a.gguf")
    tiny.write_gguf("b.gguf")
    assert_refused(folder, "several GGUF models")


def test_a_draft_beside_a_model_is_passed_over(tiny):
    model = tiny.write_gguf("X-Q8_0.gguf")
    shutil.copy(model, tiny.directory / "mtp-X-Q8_0.gguf")
    assert open_checkpoint(tiny.directory).files == (model,)


def test_an_adapter_that_cannot_be_applied_is_not_ignored(tiny):
    (tiny.safetensors / "adapter_config.json").write_text("{}")
    assert_refused(tiny.safetensors, "LoRA adapter", "adapter_config.json")
    assert_refused(tiny.write_gguf("a.gguf", edit=lambda w: w.add_type("adapter")), "LoRA adapter")


def test_the_index_of_the_largest_supported_model_is_read(tmp_path):
    entries = (
        f'    "model.layers.{layer}.mlp.experts.{expert}.{matrix}_proj.{kind}": '
        f'"model-{layer:05}-of-00092.safetensors"'
        for layer, expert, matrix, kind in itertools.product(
            range(92),
            range(512),
            ("gate", "up", "down"),
            ("weight", "weight_scale", "weight_scale_2", "input_scale"),
        )
    )
    (tmp_path / INDEX).write_text('{"weight_map": {\n' + ",\n".join(entries) + "}}")
    assert (tmp_path / INDEX).stat().st_size > 50 << 20
    homes = read_index(tmp_path, has_single_file=False)
    assert len(homes) == 565_248 and len(set(map(id, homes.values()))) == 92
