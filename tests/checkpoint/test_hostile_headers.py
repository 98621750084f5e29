"""Whatever a header says, it yields ranges inside the file or a one-line ModelError, quickly."""

import json
import math
import os
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.random_modules import quantization_config
from support.random_tensors import SCALINGS
from support.refusals import assert_refused
from support.tiny_models import TinyModel
from support.tiny_safetensors import scaled_entries

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.quant_types import TRANSPOSED_TYPES, QuantType
from headrace.checkpoint.recipe import read_recipe
from headrace.checkpoint.safetensors_header import DTYPE_BYTES, Entry
from headrace.checkpoint.scaled import join_entries
from headrace.checkpoint.tensor import Extent
from headrace.errors import ModelError
from headrace.models import build_model

EXAMPLES = int(os.environ.get("HEADRACE_FUZZ_EXAMPLES", 200))
fuzz = settings(max_examples=EXAMPLES, deadline=None, derandomize=True, database=None)
EDGES = st.sampled_from([0, 1, 2, 8, 9, 31, 66, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | EDGES | st.integers() | st.floats() | st.text(max_size=4)
    | st.sampled_from(["U8", "F8_E4M3", "F32", "linear", "llama3", "llama"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)  # fmt: skip


def assert_safe(path):
    try:
        checkpoint = open_checkpoint(path)
        dict(checkpoint.metadata)
        model = build_model(checkpoint)
    except ModelError as error:
        assert str(error).isprintable()
        return
    stage, _ = model.stages()
    matrices = [linear.weight for op in stage.ops for linear in op.linears]
    for moe in stage.moes:
        matrices += moe.experts.matrices(len(moe.experts) - 1)
    for matrix in matrices:
        rows, columns = matrix.shape
        assert rows * columns > 0
        assert_ranges_fit(matrix)
        for extent in matrix.extents:
            assert 0 < extent.offset <= extent.path.stat().st_size - extent.nbytes


def rewrite(path, data):
    path.unlink()  # overwriting would make ext4 wait for the disk
    path.write_bytes(data)


def patch(path, offset, data):
    """Return the bytes that were there."""
    with path.open("r+b") as file:
        file.seek(offset)
        old = file.read(len(data))
        file.seek(offset)
        file.write(data)
    return old


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    path = TinyModel(folder, "qwen35moe", QuantType.Q8_0, num_hidden_layers=2, vocab_size=264).gguf
    return path, min(tensor.data.offset for tensor in open_checkpoint(path).tensors.values())


@fuzz
@given(st.randoms(use_true_random=True), EDGES, st.sampled_from([1, 4, 8]))
def test_fuzzed_gguf(gguf_file, random, number, width):
    path, header_bytes = gguf_file
    offset = random.randrange(header_bytes)
    old = patch(path, offset, number.to_bytes(8, "little")[:width])
    try:
        assert_safe(path)
    finally:
        patch(path, offset, old)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    options = {"num_hidden_layers": 2, "num_experts": 3}
    folder = TinyModel(tmp_path_factory.mktemp("nvfp4"), "qwen35moe", QuantType.NVFP4, **options)
    return folder.safetensors


@fuzz
@given(
    st.randoms(use_true_random=True),
    st.sampled_from(["dtype", "shape", "data_offsets", "all", "axes"]),
    JSON_VALUES,
)
def test_fuzzed_safetensors(folder, random, field, value):
    path = folder / "model.safetensors"
    original = path.read_bytes()
    end = 8 + int.from_bytes(original[:8], "little")
    header = json.loads(original[8:end])
    name = random.choice(list(header)[1:])
    if field == "all":
        header[name] = value
    elif field == "axes":
        header[name]["shape"].insert(random.randrange(3), 1)
        random.shuffle(header[name]["shape"])
    else:
        header[name][field] = value
    rewrite(path, string(json.dumps(header).encode()) + original[end:])
    try:
        assert_safe(folder)
    finally:
        rewrite(path, original)


@fuzz
@given(st.randoms(use_true_random=True), JSON_VALUES)
def test_fuzzed_config(folder, random, value):
    path = folder / "config.json"
    original = path.read_bytes()
    config = json.loads(original)
    extra = "rope_type", "factor", "text_config", "rope_parameters", "quantization_config"
    rewrite(path, json.dumps(config | {random.choice([*config, *extra]): value}).encode())
    try:
        assert_safe(folder)
    finally:
        rewrite(path, original)


MODULES = [(e, s) for e in SCALINGS for s in SCALINGS[e]]
SIZES = st.sampled_from([0, 1, 2, 3, 4, 8, 12, 16, 32, 64, 96, 128])
RECIPE_KEYS = [
    "quant_method",
    "version",
    "format",
    "checkpoint_format",
    "packing_format",
    "desc_act",
    "dynamic",
    "config_groups",
    "weight_block_size",
]
RECIPE_VALUES = (
    JSON_VALUES
    | st.sampled_from(["awq", "gptq", "gptq_v2", "auto-round", "auto_round", [1, 32], [32, 32]])
    | st.builds(
        lambda bits, size: {
            "g": {"weights": {"type": "int", "num_bits": bits, "group_size": size}}
        },
        SIZES | JSON_VALUES,
        SIZES | JSON_VALUES,
    )
)


@settings(fuzz, max_examples=3 * EXAMPLES)
@given(st.sampled_from(MODULES), st.data())
def test_fuzzed_quantised_modules(module, data):
    """Every entry's size fits its shape, so only the joining of entries can stop these."""
    rng = np.random.default_rng(0)
    stored = scaled_entries("m.weight", rng.normal(size=(16, 128)), *module, rng)
    fields = {name: [dtype, list(shape)] for name, (dtype, shape, _) in stored.items()}
    for name in data.draw(st.lists(st.sampled_from(sorted(fields)), max_size=3, unique=True)):
        shape = fields[name][1]
        match data.draw(st.sampled_from(["axis", "axis", "shape", "dtype", "drop"])):
            case "axis" if shape:
                shape[data.draw(st.integers(0, len(shape) - 1))] = data.draw(SIZES)
            case "dtype":
                fields[name][0] = data.draw(st.sampled_from(sorted(DTYPE_BYTES)))
            case "drop":
                del fields[name]
            case _:
                shape[:] = data.draw(st.lists(SIZES, max_size=4))
    entries = {
        name: Entry(dtype, tuple(shape), Extent(Path(), 8, math.prod(shape) * DTYPE_BYTES[dtype]))
        for name, (dtype, shape) in fields.items()
    }
    changes = data.draw(st.dictionaries(st.sampled_from(RECIPE_KEYS), RECIPE_VALUES, max_size=1))
    try:
        recipe = read_recipe(
            Path(), {"quantization_config": quantization_config(*module) | changes}
        )
    except ModelError as error:
        assert str(error).isprintable()
        return
    tensors, unreadable = join_entries(entries, recipe)
    assert all(reason.isprintable() for reason in unreadable.values())
    for tensor in tensors.values():
        assert_ranges_fit(tensor)


def assert_ranges_fit(tensor):
    *stack, rows, columns = 1, 1, *tensor.shape
    count, scales = math.prod(stack), tensor.scales
    assert columns % tensor.quant_type.block_weights == 0
    assert tensor.data.nbytes == count * rows * tensor.quant_type.nbytes(columns)
    if scales:
        across = -(-columns // scales.tile_columns)
        tiles = count * -(-rows // scales.tile_rows) * across
        assert scales.data.nbytes == scales.quant_type.nbytes(tiles)
    if tensor.zeros:
        lines = count * -(-rows * tensor.quant_type.bits // 32)
        assert tensor.zeros.data.nbytes == 4 * lines * across
    assert tensor.quant_type not in TRANSPOSED_TYPES or (tensor.zeros and rows % 8 == 0)


def string(text):
    return struct.pack("<Q", len(text)) + text


def gguf_start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def one_key(kind, value, key=b"key"):
    return gguf_start(keys=1) + string(key) + struct.pack("<I", kind) + value


def tensor(shape, offset=0, kind=0, name=b"t"):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


ABSURD_GGUF = {
    "tensors": gguf_start(tensors=2**62),
    "keys": gguf_start(keys=2**62),
    "appears twice": gguf_start(keys=1000),
    "big-endian": gguf_start(version=3 << 24),
    "bytes in one string": one_key(8, struct.pack("<Q", 2**33)),
    "array items": one_key(9, struct.pack("<IQ", 8, 2**30)),
    "over 64 MiB": one_key(9, struct.pack("<IQQ", 8, 2, 2**64 - 1)),
    "nested": one_key(9, struct.pack("<IQ", 9, 1) * 10_000),
    "alignment": one_key(4, bytes(4), b"general.alignment"),
    "dimensions": gguf_start(1) + string(b"t") + struct.pack("<I", 2**31),
    "on one axis": gguf_start(1) + tensor([2**63, 2]),
    "truncated": gguf_start(1) + tensor([2**32, 2**32]),
    "needs at least": gguf_start(1) + tensor([32], offset=2**64 - 32),
    "misaligned": gguf_start(1) + tensor([100], kind=12),
    "absurd size": one_key(9, struct.pack("<IQ", 12, 2_000_000), b"general.architecture"),
    "overlap": gguf_start(2) + tensor([64]) + tensor([64], offset=32, name=b"u"),
}
ABSURD_SAFETENSORS = {
    "claims a safetensors header": struct.pack("<Q", 2**31),
    "not a JSON object": string(b'{"a":' * 100_000),
    "too many": string(b"[" + b"{}," * 5_000_000 + b"{}]"),
    "not all are ASCII": string(f'{{"{"x" * 20_000_000}🙂": 1}}'.encode()),
    "malformed": string(b'{"t":{"dtype":"F32","shape":[-1,-1],"data_offsets":[0,4]}}'),
    "does not match": string(b'{"t":{"dtype":"F32","shape":[4294967296],"data_offsets":[0,0]}}'),
}


def assert_refused_cheaply(path, start, phrase):
    """The file is as large as a model, so that its size alone does not give the lie away."""
    path.write_bytes(start)
    os.truncate(path, 1 << 34)
    tracemalloc.start()
    try:
        assert_refused(path, path, phrase)
        assert tracemalloc.get_traced_memory()[1] < 110e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("phrase", ABSURD_GGUF)
def test_absurd_gguf(tmp_path_factory, phrase):
    path = tmp_path_factory.mktemp("absurd") / "model.gguf"
    assert_refused_cheaply(path, ABSURD_GGUF[phrase], phrase)


@pytest.mark.parametrize("phrase", ABSURD_SAFETENSORS)
def test_absurd_safetensors(tmp_path, phrase):
    (tmp_path / "config.json").write_text("{}")
    assert_refused_cheaply(tmp_path / "model.safetensors", ABSURD_SAFETENSORS[phrase], phrase)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_absurd_json_file(tmp_path, name):
    (tmp_path / "config.json").write_text("{}")
    assert_refused_cheaply(tmp_path / name, b"{}", "too large")


def test_absurd_shard_count(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    index = {"weight_map": {str(number): str(number) for number in range(5000)}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(tmp_path, "claims 5,000 shards")


def test_safetensors_shards_that_are_absurd_only_together(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for number in range(16):
        (tmp_path / f"{number}.safetensors").write_bytes(struct.pack("<Q", 10 << 20))
    assert_refused(tmp_path, "headers in all")


def test_gguf_shards_that_are_absurd_only_together(tmp_path):
    for number in range(2):
        keys = {b"split.no": number, b"split.count": 2}
        header = gguf_start(9000, len(keys))
        header += b"".join(string(key) + struct.pack("<II", 4, n) for key, n in keys.items())
        header += b"".join(tensor([8], 32 * i, name=b"%d.%d" % (number, i)) for i in range(9000))
        path = tmp_path / f"model-{number + 1:05}-of-00002.gguf"
        path.write_bytes(header + bytes(32 * 9001))
    assert_refused(path, "claim 18,000 tensors")
