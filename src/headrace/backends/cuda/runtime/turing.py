"""Triton's kernels for Turing (sm_75).

For these GPUs Triton does without the tensor cores, and its kernels then spill by the kilobyte. So
they are compiled for sm_80 with no pipeline, and the few instructions that Turing lacks are
replaced in the PTX. The assembler refuses any other.
"""

import re
import subprocess
import tempfile
from pathlib import Path

from headrace.errors import DeviceError

CAPABILITY, STAND_IN = 75, 80
_SHORT_MMA = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
_OPERAND = r"\s*([^\s,;{}]+)\s*"
_VECTOR = r"\s*(\{[^}]*\})\s*"
_REPLACEMENTS = {
    rf"\.target sm_{STAND_IN}": f".target sm_{CAPABILITY}",
    # The first two words of A and the first of B are the first eight columns.
    rf"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.f16\.f16\.f32{_VECTOR},"
    rf"\s*\{{{','.join([_OPERAND] * 4)}\}}\s*,\s*\{{{_OPERAND},{_OPERAND}\}}\s*,{_VECTOR};": (
        rf"{_SHORT_MMA} \1, {{\2, \3}}, {{\6}}, \8; {_SHORT_MMA} \1, {{\4, \5}}, {{\7}}, \1;"
    ),
    rf"cvt\.rn\.f16x2\.f32{_OPERAND},{_OPERAND},{_OPERAND};": (
        r"{ .reg .b16 high, low; cvt.rn.f16.f32 high, \2; cvt.rn.f16.f32 low, \3; "
        r"mov.b32 \1, {low, high}; }"
    ),
}


def assemble(ptx: str, ptxas: str) -> bytes:
    for pattern, replacement in _REPLACEMENTS.items():
        ptx = re.sub(pattern, replacement, ptx)
    with tempfile.TemporaryDirectory() as folder:
        source, image = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [ptxas, f"--gpu-name=sm_{CAPABILITY}", str(source), "-o", str(image)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise DeviceError(f"Triton's code does not suit sm_{CAPABILITY}: {done.stderr[:500]}")
        return image.read_bytes()
