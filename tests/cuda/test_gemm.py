"""Every encoding through both matrix kernels, against NumPy."""

from contextlib import closing

import numpy as np
import pytest
from support.cuda import put
from support.emulation import TARGETS, EmulatedDevice
from support.random_tensors import SCALINGS, TensorFile, odd_shape

from headrace.backends.cuda.loaded import unsupported
from headrace.backends.cuda.ops.gemm import gemm
from headrace.backends.cuda.ops.gemm.launch import Gemm, multiply, tile
from headrace.backends.cuda.runtime.arena import Arena
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.cuda.weights import Weights
from headrace.backends.reference.maths import activate
from headrace.checkpoint.quant_types import WEIGHT_TYPES, QuantType
from headrace.checkpoint.values import read_floats
from headrace.layers.ops import GEGLU, SWIGLU, Linear

FORMATS = [
    (quant_type, scaling)
    for quant_type in WEIGHT_TYPES
    for scaling in SCALINGS.get(quant_type, [None])
]


def check(
    device, matrix, token_counts, epilogue="STORE", up=None, activation=SWIGLU, bias=None, margin=2
):
    rng = np.random.default_rng(0)
    rows, columns = matrix.shape
    arena, launcher = Arena(device, 64 << 20), Launcher(device, print)
    weights = Weights(arena)
    loaded = {tensor: weights.matrix(Linear(tensor, bias)) for tensor in (matrix, up) if tensor}
    arena.load()
    plain = Gemm(loaded[matrix], 0, 0, 0, epilogue, 0.5, loaded.get(up), activation=activation)
    needed = launcher.rehearse(
        lambda: [multiply(launcher, "", [plain], n, s) for n, s in token_counts]
    )
    device.load([launch.kernel for launch in needed], print)
    for tokens, kind in token_counts:
        inputs = rng.standard_normal((tokens, columns)).astype(np.float16)
        # A margin on each side shows a stray write.
        before = rng.standard_normal((tokens + 1, rows + margin)).astype(
            np.float16 if up else np.float32
        )
        output = put(arena, before)
        product = plain._replace(
            inputs=put(arena, inputs), output=output, output_stride=before.strides[0]
        )
        multiply(launcher, "test", [product], tokens, kind)
        result = device.download(output, before.nbytes).view(before.dtype).reshape(before.shape)

        offsets = read_floats(bias) if bias else 0
        sides = [0.5 * (inputs.astype(np.float64) @ read_floats(t).T + offsets) for t in loaded]
        expected = activate(activation, *sides) if up else sides[0]
        added = before[:tokens, :rows] * (epilogue == "ADD")
        assert (
            np.abs(result[:tokens, :rows] - added - expected).max() < 2e-3 * np.abs(expected).max()
        )
        assert np.array_equal(result[tokens:], before[tokens:])
        assert np.array_equal(result[:, rows:], before[:, rows:])
    return [launch.kernel for launch in needed]


@pytest.mark.parametrize(("quant_type", "scaling"), FORMATS, ids=lambda x: getattr(x, "name", x))
def test_encoding(new_device, tmp_path, quant_type, scaling):
    file = TensorFile(tmp_path / "weights", gap=3)
    shape = odd_shape(quant_type, scaling, 141 if scaling == "block" else 21, 2)
    matrix = file.matrix(*shape, quant_type, scaling=scaling)
    with closing(new_device()) as device:
        check(device, matrix, [(1, "step"), (3, "step"), (11, "prompt")])


@pytest.mark.parametrize("epilogue", ["ADD", "GATE"])
def test_epilogues_at_every_batch_size(new_device, tmp_path, epilogue):
    file = TensorFile(tmp_path / "weights")
    matrix = file.matrix(133, 256, QuantType.Q4_K)
    up = file.matrix(133, 256, QuantType.Q6_K) if epilogue == "GATE" else None
    with closing(new_device()) as device:
        check(
            device,
            matrix,
            [(1, "step"), (16, "step"), (40, "step"), (70, "prompt"), (45, "short prompt")],
            epilogue,
            up,
        )


def test_biases_and_gelu(new_device, tmp_path):
    file, counts = TensorFile(tmp_path / "weights"), [(3, "step"), (9, "prompt")]
    gate, up = (file.matrix(29, 256, QuantType.Q8_0) for _ in range(2))
    with closing(new_device()) as device:
        check(device, gate, counts, "ADD", bias=file.vector(29, 0, 1))
        check(device, gate, counts, "GATE", up, GEGLU, file.vector(29, 0, 1))
        check(device, file.matrix(29, 256), counts[:1], bias=file.vector(29, 0, 1))


@pytest.mark.parametrize("tiles_each", [0.9, 2.4, 13])
def test_tilings_for_few_and_many_rows(new_device, tmp_path, tiles_each):
    file = TensorFile(tmp_path / "weights")
    with closing(new_device()) as device:
        rows = int(16 * tiles_each * device.target.multiprocessors)
        matrix = file.matrix(
            rows,
            2304 if tiles_each < 3 else 512,
            QuantType.NVFP4,
            scaling=SCALINGS[QuantType.NVFP4][0],
        )
        check(device, matrix, [(2, "step"), (7, "step"), (19, "step")])


def test_plain_floats_of_few_and_many_rows(new_device, tmp_path):
    file = TensorFile(tmp_path / "weights")
    with closing(new_device()) as device:
        check(device, file.matrix(7, 2336, QuantType.F32), [(1, "step"), (19, "step")])
        check(device, file.matrix(520, 160, QuantType.BF16), [(3, "step")])


def test_rows_longer_than_the_pipeline(new_device, tmp_path):
    file = TensorFile(tmp_path / "weights")
    with closing(new_device()) as device:
        check(device, file.matrix(16, 27 * 256, QuantType.Q8_0), [(2, "step"), (2, "prompt")])


@pytest.mark.parametrize("quant_type", [QuantType.Q4_K, QuantType.Q6_K, QuantType.Q8_0], ids=str)
@pytest.mark.parametrize(("panels", "tiles_each"), [(8, 0.9), (15, 0.9), (9, 4)])
def test_bulk_copies(new_device, tmp_path, quant_type, panels, tiles_each):
    """Rows that are aligned and rows that are not, with last runs and pipelines of any length."""
    file = TensorFile(tmp_path / "weights")
    with closing(new_device()) as device:
        if isinstance(device, EmulatedDevice):
            device.target = device.target._replace(capability=90)
        elif not device.target.copies_in_bulk:
            pytest.skip("this GPU has no bulk copies")
        rows = int(16 * tiles_each * device.target.multiprocessors)
        matrix = file.matrix(rows, 256 * panels, quant_type)
        kernels = check(device, matrix, [(2, "step"), (7, "step")])
    assert all(kernel.struct.endswith("true>>") for kernel in kernels)


@pytest.mark.parametrize("capability", [75, 80, 86])
def test_a_prompt_on_each_kind_of_card(new_device, tmp_path, monkeypatch, capability):
    """With rows enough that a block takes several lots, and with items of one slice and of all."""
    file = TensorFile(tmp_path / "weights")
    with closing(new_device()) as device:
        if isinstance(device, EmulatedDevice):
            device.target = TARGETS[capability]
        elif device.target.capability != capability:
            pytest.skip("this is another kind of card")
        device.target = device.target._replace(multiprocessors=1)
        monkeypatch.setattr(gemm, "LEAST_WAVES", 1)
        tile.cache_clear()
        check(device, file.matrix(300, 352, QuantType.Q8_0), [(137, "prompt")])
        tile.cache_clear()


def on_hopper(device, multiprocessors):
    if not (isinstance(device, EmulatedDevice) or device.target.has_warpgroups):
        pytest.skip("this GPU has no warpgroups")
    device.target = TARGETS[90]._replace(multiprocessors=multiprocessors)
    return closing(device)


@pytest.mark.parametrize("margin", [2, 8])
@pytest.mark.parametrize(
    ("quant_type", "columns", "epilogue"),
    [
        (QuantType.Q4_K, 768, "GATE"),
        (QuantType.Q8_0, 608, "ADD"),
        (QuantType.BF16, 96, "STORE"),
    ],
)
def test_warpgroups_go_from_job_to_job(new_device, tmp_path, quant_type, columns, epilogue, margin):
    """With two panels of weights in flight, one and none, and results stored singly or together."""
    file = TensorFile(tmp_path / "weights")
    rows = 136 if epilogue == "GATE" else 264
    matrix, up = (file.matrix(rows, columns, quant_type) for _ in range(2))
    with on_hopper(new_device(), 3) as device:
        up, bias = up if epilogue == "GATE" else None, file.vector(rows, 0, 1)
        check(device, matrix, [(131, "prompt")], epilogue, up, bias=bias, margin=margin)


@pytest.mark.parametrize(("rows", "panels"), [(24, 8), (24, 9), (100, 32), (2310, 8)])
def test_a_large_card_shares_out_a_wide_step(new_device, tmp_path, rows, panels):
    matrix = TensorFile(tmp_path / "weights").matrix(rows, 256 * panels, QuantType.Q4_K)
    with on_hopper(new_device(), 3) as device:
        if rows > 1000 and isinstance(device, EmulatedDevice):
            pytest.skip("too slow to emulate")
        check(device, matrix, [(40, "step")])


def test_warpgroups_take_transposed_weights(new_device, tmp_path):
    file, kind = TensorFile(tmp_path / "weights"), QuantType.AWQ4
    with on_hopper(new_device(), 1) as device:
        check(
            device, file.matrix(64, 384, kind, scaling=SCALINGS[kind][0]), [(9, "prompt")], margin=8
        )


@pytest.mark.parametrize("columns", [96, 1056, 4128])
def test_a_lone_token_by_short_and_long_rows(new_device, tmp_path, columns):
    """Each warp goes round its stages more than once."""
    file = TensorFile(tmp_path / "weights")
    gate, up = (file.matrix(117, columns, each) for each in (QuantType.Q8_0, QuantType.Q4_1))
    with closing(new_device()) as device:
        device.target = device.target._replace(shared_bytes=60 << 10, multiprocessors=1)
        kernels = check(device, gate, [(1, "step")], "ADD") + check(
            device, gate, [(1, "step")], "GATE", up
        )
    assert all("Dot<" in kernel.struct for kernel in kernels)


def test_a_width_without_a_kernel_names_the_tensor(tmp_path):
    matrix = TensorFile(tmp_path / "weights").matrix(8, 40, QuantType.F16)
    assert f"{matrix.name} (F16)" in unsupported(Linear(matrix))
