"""The real compilers on the kernels, for GPUs that need not be present.

`pytest -m slow tests/cuda/test_compile.py` compiles all of them for every supported architecture.
"""

from functools import partial

import pytest
from support.cuda import gpu_runner, wide_model
from support.emulation import TARGETS, EmulatedDevice
from support.forward import prefill
from support.random_tensors import SCALINGS, TensorFile
from support.real_sizes import FLASH_NEXT, GLM, REAL_SIZES, latent_model
from support.tiny_models import ARCHITECTURES, TinyModel, load_model

from headrace.backends.cuda.ops.gemm.launch import Gemm, Matrix, form_of, multiply
from headrace.backends.cuda.runtime import compiler, kernel_cache
from headrace.backends.cuda.runtime.kernel import CudaKernel
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.checkpoint.quant_types import WEIGHT_TYPES, QuantType
from headrace.errors import DeviceError

END_ROUNDS = CudaKernel("prefetch.cuh", "EndRounds", ("rounds", "clock"))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


class ListingDevice(EmulatedDevice):
    def __init__(self, target):
        super().__init__()
        self.target, self.kernels = target, {}

    def load(self, kernels, report):
        self.kernels |= dict.fromkeys(kernels)

    def launch(self, *arguments, **options):
        pass


def kernels_of(model, target, **options):
    device = ListingDevice(target)
    with gpu_runner(model, device, cpu_share=0.5, **options) as runner:
        prefill(runner, [1] * 80)
    return list(device.kernels)


def matrix_kernels(folder, target, work):
    file, launcher = TensorFile(folder / "weights"), Launcher(ListingDevice(target), print)
    for quant_type in WEIGHT_TYPES:
        for scaling in SCALINGS.get(quant_type, [None]):
            form = form_of(file.matrix(32, 2048, quant_type, scaling=scaling))._replace(rows=5120)
            product = Gemm(Matrix(form._replace(nbytes=form.nbytes * 160), 0), 0, 0, 0)
            for tokens, kind in work:
                run = partial(multiply, launcher, "", [product], tokens, kind)
                yield launcher.rehearse(run)[0].kernel


def check(kernels, target):
    binaries = kernel_cache.binaries(list(dict.fromkeys(kernels)), target, print)
    assert set(binaries) == set(kernels)
    assert all(binary.image.startswith(b"\x7fELF") for binary in binaries.values())


def test_one_kernel_of_each_kind_compiles(tmp_path):
    """For the oldest GPUs and for the first that overlap kernels, in turn."""

    def kind(kernel):
        if not isinstance(kernel, CudaKernel):
            return kernel.function, dict(kernel.constants).get("SPLIT")
        words = "Gemv", "GemvFloat", "Gemm", "Dot", "EXPERTS"
        return kernel.struct.partition("<")[0], *(word in kernel.struct for word in words)

    model = load_model(TinyModel(tmp_path, "qwen35moe", QuantType.Q8_0).gguf)
    for turn, target in enumerate((TARGETS[75], TARGETS[90])):
        kinds = {kind(kernel): kernel for kernel in kernels_of(model, target, slots=0.9)}
        assert len(kinds) > 20
        check(list(kinds.values())[turn::2], target)


@pytest.mark.slow
@pytest.mark.parametrize("capability", TARGETS)
def test_every_kernel_compiles(tmp_path, capability):
    target = TARGETS[capability]
    kernels = list(matrix_kernels(tmp_path, target, [(1, "step"), (8, "step"), (64, "prompt")]))
    wide = wide_model(tmp_path, QuantType.Q8_0)
    kernels += kernels_of(wide, target, slots=0.9, sequences=32)
    kernels += kernels_of(wide, target, kv_type="q8")
    kernels += kernels_of(wide, target, slots=0.9, ram=0.6)
    for architecture in ARCHITECTURES:
        kernels += kernels_of(load_model(TinyModel(tmp_path, architecture).gguf), target)
    check(kernels, target)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm", "flash-next", *REAL_SIZES])
def test_real_heads_fit_turings_shared_memory(tmp_path, name):
    if name == "glm":
        model = latent_model(tmp_path, GLM)
    elif name == "flash-next":
        model = load_model(TinyModel(tmp_path, "qwen4exp", QuantType.Q8_0, **FLASH_NEXT).gguf)
    else:
        model = load_model(TinyModel(tmp_path, name, QuantType.Q8_0, **REAL_SIZES[name]).gguf)
    options = {"context": 4096, "slots": 0.9}
    kernels = [
        k for kv in ("f16", "q8") for k in kernels_of(model, TARGETS[75], kv_type=kv, **options)
    ]
    check([k for k in kernels if not getattr(k, "struct", "").startswith("Matmul")], TARGETS[75])


def test_the_cache_survives_damage_and_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(
        kernel_cache,
        "_compile_apart",
        lambda kernels, target: [compiler.compile_kernel(kernel, target) for kernel in kernels],
    )

    def messages():
        said = []
        (binary,) = kernel_cache.binaries([END_ROUNDS], TARGETS[90], said.append).values()
        assert binary.image.startswith(b"\x7fELF")
        return " ".join(said)

    assert "Compiling 1" in messages()
    assert not messages()
    (entry,) = (tmp_path / "cache" / "headrace").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert "Compiling 1" in messages()
    assert not messages()
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))
    assert "the next start compiles again" in messages()


@pytest.mark.parametrize("fields", [("clock", "rounds"), ("rounds",), ("rounds", "time")])
def test_arguments_that_differ_from_the_kernels_do_not_compile(fields):
    with pytest.raises(DeviceError, match=r'out of place|is missing|no (member|field) "time"'):
        compiler.compile_kernel(END_ROUNDS._replace(fields=fields), TARGETS[90])


def test_a_failed_compilation_says_why():
    with pytest.raises(DeviceError, match=r"NoSuchKernel.*undefined"):
        check([CudaKernel("expert_slots.cuh", "NoSuchKernel")], TARGETS[90])


@pytest.mark.parametrize("tiers", [{}, {"slots": 0}, {"slots": 0.9, "ram": 0.6}])
def test_no_prompt_waits_for_the_compiler(tmp_path, tiers):
    """With few slots a prompt takes its experts in waves, and only the first has the shared one."""
    model = load_model(TinyModel(tmp_path, "qwen35moe", QuantType.Q8_0).gguf)
    device = ListingDevice(TARGETS[90])
    with gpu_runner(model, device, cpu_share=0.5, context=4096, **tiers) as runner:
        prepared = set(device.kernels)
        for tokens in 1, 5, 70, 80, 150:
            prefill(runner, [1] * tokens)
        prefill(runner, [1] * 70, start=3000)
    assert set(device.kernels) == prepared
