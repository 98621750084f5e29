"""Time the GPU's matrix kernels, one row for each encoding, on random bytes.

Decode multiplies one token by a matrix too large for any cache; prefill multiplies 2,048 tokens by
its first 8,192 rows. Each figure is the mean of ten launches.
"""

import argparse
from contextlib import closing
from functools import partial

import numpy as np

from headrace.backends.cpu.probe import COLUMNS, random_matrix
from headrace.backends.cuda.ops.gemm.launch import Gemm, Matrix, form_of, multiply
from headrace.backends.cuda.runtime.arena import Arena
from headrace.backends.cuda.runtime.driver import Device
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.checkpoint.quant_types import WEIGHT_TYPES, QuantType
from headrace.cli.options import tell
from headrace.measure.tables import table

WEIGHT_BYTES, NOISE_BYTES = 256 << 20, 16 << 20
PREFILL_TOKENS, PREFILL_ROWS = 2048, 8192
LAUNCHES = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encodings", nargs="*", type=QuantType.__getitem__, help="default: all")
    quant_types = parser.parse_args().encodings or WEIGHT_TYPES
    with closing(Device()) as device:
        arena, launcher = Arena(device, 3 * WEIGHT_BYTES), Launcher(device, tell)
        random = np.random.default_rng(0)
        codes, scales = arena.take(WEIGHT_BYTES), arena.take(WEIGHT_BYTES // 8)
        # In this range every way of reading the bytes as a float gives an ordinary number.
        noise = random.integers(0x30, 0x50, NOISE_BYTES, np.uint8)
        for address in range(codes, scales + WEIGHT_BYTES // 8, NOISE_BYTES):
            device.upload(address, noise)
        inputs = arena.take(2 * PREFILL_TOKENS * COLUMNS)
        device.upload(inputs, random.standard_normal((PREFILL_TOKENS, COLUMNS)).astype(np.float16))
        outputs = arena.take(4 * PREFILL_TOKENS * PREFILL_ROWS)

        def launch(form, tokens: int) -> None:
            product = Gemm(Matrix(form, codes, scales, zeros=codes), inputs, outputs, 4 * form.rows)
            multiply(launcher, "", [product], tokens, "step" if tokens == 1 else "prompt")

        def seconds(form, tokens: int) -> float:
            first, last = device.new_event(timed=True), device.new_event(timed=True)
            launch(form, tokens)
            device.record(first)
            for _ in range(LAUNCHES):
                launch(form, tokens)
            device.record(last)
            device.synchronize()
            return device.seconds_between(first, last) / LAUNCHES

        def forms(quant_type: QuantType) -> list:
            fitting = WEIGHT_BYTES // quant_type.nbytes(COLUMNS) // 128 * 128
            return [form_of(random_matrix(quant_type, rows)) for rows in (fitting, PREFILL_ROWS)]

        work = [
            job
            for each in quant_types
            for job in zip(forms(each), (1, PREFILL_TOKENS), strict=True)
        ]
        device.load([launcher.rehearse(partial(launch, *job))[0].kernel for job in work], tell)
        rows = []
        for quant_type in quant_types:
            large, small = forms(quant_type)
            decode, prefill = seconds(large, 1) * 1e9, seconds(small, PREFILL_TOKENS) * 1e12
            rates = large.nbytes / decode, large.rows * COLUMNS / decode
            products = PREFILL_ROWS * COLUMNS * PREFILL_TOKENS / prefill
            rows.append([quant_type.name, *(f"{rate:,.0f}" for rate in (*rates, products))])
    header = ["Encoding", "Decode, GB/s", "Decode, G weights/s", "Prefill, T multiply-adds/s"]
    print(f"{device.name}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
