"""This folder's tests again, on kernels built with sanitizers and for Arm."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMPILER = os.environ.get("CXX", "c++")
ARM_PYTHON = os.environ.get("HEADRACE_ARM_PYTHON")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]


def build_package(folder, *options):
    """Returns a folder that holds the package, with extensions built under these CMake options."""
    build, package = folder / "build", folder / "site" / "headrace"
    python = f"-DPython_EXECUTABLE={sys.executable}"
    subprocess.run(["cmake", "-S", ROOT, "-B", build, python, *options], check=True)
    subprocess.run(["cmake", "--build", build, "--parallel", str(os.cpu_count())], check=True)
    shutil.copytree(ROOT / "src/headrace", package, ignore=shutil.ignore_patterns("*.so"))
    for name, place in ("kernels", "backends/cpu"), ("store", "experts"):
        (built,) = (build / "native" / name).glob("*.so")
        shutil.copy(built, package / place / f"_{name}.so")
    return package.parent


def count_passing(python, site, *options, **environment):
    # Without site-packages' hooks, an editable install cannot stand in for the build under test.
    script = f"""
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
sys.path.insert(0, {str(site)!r})
from headrace.backends.cpu import _kernels
assert _kernels.__file__.startswith(sys.path[0]), _kernels.__file__
import pytest
sys.exit(pytest.main(sys.argv[1:]))
"""
    options = "tests/cpu", "-q", "-rf", "--capture=sys", "-p", "no:cacheprovider", *options
    result = subprocess.run(
        [*python, "-c", script, *options],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    print(result.stdout.splitlines()[-1])
    return int(re.search(r"(\d+) passed", result.stdout)[1])


def library(name):
    return subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()


def test_the_kernels_are_clean_under_the_address_and_undefined_sanitizers(tmp_path):
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    site = build_package(tmp_path, f"-DCMAKE_CXX_FLAGS={flags}")
    # Python does not link the C++ library, whose exceptions the sanitizer must find at start-up.
    preload = f"{library('libasan.so')} {library('libstdc++.so')}"
    environment = {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}
    assert count_passing([sys.executable], site, **environment) > 100


def test_the_thread_pool_is_clean_under_the_thread_sanitizer(tmp_path):
    kernels, program = ROOT / "native/kernels", tmp_path / "stress"
    sources = Path(__file__).with_name("pool_stress.cpp"), kernels / "pool.cpp"
    flags = "-std=c++20", "-O1", "-pthread", "-fsanitize=thread", f"-I{kernels}"
    subprocess.run([COMPILER, *flags, *sources, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(not ARM_PYTHON, reason="set HEADRACE_ARM_PYTHON; see CONTRIBUTING.md")
def test_the_neon_kernels_pass_under_emulation(tmp_path):
    python = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu", ARM_PYTHON]
    query = "import sysconfig; print(sysconfig.get_path('include'))"
    headers = subprocess.check_output([*python, "-c", query], text=True).strip()
    site = build_package(
        tmp_path,
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        f"-DPython_INCLUDE_DIR={headers}",
    )
    assert count_passing(python, site, "-k", "neon") > 100
