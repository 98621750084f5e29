"""The GPU tests while the GPU poses as a small card (benchmarks/pose)."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# Matrix products, attention of both kinds, the delta rule, routing and prefetching.
QUICK = (
    "test_gemm.py::test_epilogues_at_every_batch_size[gpu-GATE]",
    "test_gemm.py::test_encoding[gpu-AWQ4-g128]",
    "test_latent.py::test_on_the_gpu[gpu-sizes0-62-f16-False]",
    "test_prefetch.py::test_staging_in_turn_with_the_step",
    "test_real_sizes.py::test_a_step_can_be_taken_back_and_a_sequence_copied[gpu]",
)
PINNING = """
from headrace.backends.cuda.runtime.driver import Device
import numpy as np
device, ram = Device(), np.ones((3, 1 << 20), np.uint8)
def pins(part): return device.pin(part.ctypes.data, part.nbytes, read_only=False) is not None
print(device.target.capability, device.target.multiprocessors, pins(ram), pins(ram[0]))
"""


def posed(pose, *arguments):
    folders = str(HERE.parents[1] / "benchmarks" / "pose"), os.environ.get("PYTHONPATH", ".")
    env = os.environ | {"POSE": pose, "PYTHONPATH": os.pathsep.join(folders)}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)


@pytest.mark.gpu
@pytest.mark.parametrize("test", QUICK)
def test_turing(real_gpu, test):
    done = posed("sm=75", "-m", "pytest", "-q", "-p", "no:benchmark", f"{HERE}/{test}")
    assert "1 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.gpu
def test_the_card_and_the_pinning_limit_are_as_posed(real_gpu):
    done = posed("sm=86 multiprocessors=16 pinned_gib=0.002", "-c", PINNING)
    assert done.stdout.split() == ["86", "16", "False", "True"], done.stderr


@pytest.mark.parametrize("pose", ["", "sm=70", "sm=86 link=6"])
def test_nothing_runs_unposed_by_mistake(pose):
    done = posed(pose, "-c", "print('ran')")
    assert (done.returncode, done.stdout) == (2, "")
    assert "cannot pose" in done.stderr
