"""Running the tower in NumPy, on threads of its own. Its weights are read as they are needed."""

import math
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np

from headrace.arrays import Bytes, Floats, Ints
from headrace.checkpoint.open_files import OpenFiles
from headrace.checkpoint.slices import row_range
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.values import decode
from headrace.errors import InferenceError
from headrace.platform.memory import release_freed_memory
from headrace.sizes import MIB
from headrace.vision import maths
from headrace.vision.decoding import DECODING_BYTES
from headrace.vision.images import Image
from headrace.vision.tower import MERGE, Affine, Block, Tower

_MOST_THREADS = 16
_TILE_ROWS = 128  # of the widest activations, which a thread has two of
_TILE_NUMBERS = 1 << 18  # of weights, scores or merged rows, which it has several of
_THREAD_BYTES = 10 * MIB  # those, and what its BLAS packs
_LIBRARY_BYTES = 24 * MIB
_POLL_SECONDS = 0.002


def image_bytes(tower: Tower, most_tokens: int, threads: int) -> int:
    """The most RAM that decoding one image and encoding another take together."""

    def floats(*layers: Affine) -> int:
        return sum(math.prod(layer.weight.shape) for layer in layers)

    patches = MERGE**2 * most_tokens * tower.width
    stages = [
        math.prod(tower.positions.shape) + 4 * math.prod(tower.patch_kernels[0].shape),
        *(3 * patches + floats(block.qkv) for block in tower.blocks),
        *(floats(block.up, block.down) for block in tower.blocks),
        floats(tower.merger_up),
        floats(tower.merger_down) + most_tokens * tower.merger_down.weight.shape[0],
    ]
    pixels = 16 * most_tokens * tower.token_pixels**2  # a few copies, of up to four bytes each
    threads_bytes = min(threads, _MOST_THREADS) * _THREAD_BYTES
    return 4 * (patches + max(stages)) + pixels + threads_bytes + _LIBRARY_BYTES + DECODING_BYTES


class ImageEncoder:
    """One image at a time."""

    def __init__(self, tower: Tower, threads: int) -> None:
        self.tower = tower
        self._threads = min(threads, _MOST_THREADS)
        self._files = OpenFiles(tower.checkpoint)
        self._thread = ThreadPoolExecutor(1, "headrace-tower")

    def encode(self, image: Image) -> Generator[None, None, Floats]:
        """Yields every few milliseconds until it has each token's row. Closing it cancels."""
        cancelled = threading.Event()
        future = self._thread.submit(self._encode, image, cancelled)
        try:
            while wait([future], _POLL_SECONDS).not_done:
                yield
        finally:
            cancelled.set()
        return future.result()

    def close(self) -> None:
        self._thread.shutdown()
        self._files.close()

    def _encode(self, image: Image, cancelled: threading.Event) -> Floats:
        from threadpoolctl import threadpool_limits

        # Tiles are shared out here, since NumPy would run all but the products on one thread.
        with ThreadPoolExecutor(self._threads) as pool, threadpool_limits(1, "blas"):
            rows = _Pass(self.tower, self._read, pool, cancelled).run(image.pixels())
        release_freed_memory()
        if change := self._files.find_change():
            raise InferenceError(change)
        return rows

    def _read(self, tensor: Tensor) -> Floats:
        path, offset, nbytes = tensor.data.path, tensor.data.offset, tensor.data.nbytes
        data = os.pread(self._files.descriptor(path), nbytes, offset)
        if len(data) < nbytes:
            raise InferenceError(f"{path} has become shorter. Load the model again.")
        return decode(np.frombuffer(data, np.uint8), tensor.quant_type).reshape(tensor.shape)


class _Pass:
    """Patches are ordered token by token, so that the merger only has to reshape them."""

    def __init__(
        self,
        tower: Tower,
        read: Callable[[Tensor], Floats],
        pool: ThreadPoolExecutor,
        cancelled: threading.Event,
    ) -> None:
        self._tower, self._read, self._pool, self._cancelled = tower, read, pool, cancelled

    def run(self, pixels: Bytes) -> Floats:
        tower, side = self._tower, self._tower.patch_pixels
        rows, columns = (length // tower.token_pixels for length in pixels.shape[:2])
        row, column, down, across = np.indices((rows, columns, MERGE, MERGE), np.int32)
        places = np.stack([MERGE * row + down, MERGE * column + across], axis=-1).reshape(-1, 2)
        x = self._embed(pixels.reshape(MERGE * rows, side, MERGE * columns, side, 3), places)
        for block in tower.blocks:
            self._add(x, block.output, self._attend(block, x, places))
            self._feed_forward(block, x)
        merged = self._merge(x)
        embeddings = np.zeros((len(merged), tower.merger_down.weight.shape[0]), np.float32)
        self._add(embeddings, tower.merger_down, merged[None])
        return embeddings

    def _embed(self, patches: Bytes, places: Ints) -> Floats:
        tower, width, side = self._tower, self._tower.width, self._tower.patch_pixels
        # A still image is every frame, so the frames' kernels add up.
        kernel = np.zeros((width, side, side, 3), np.float32)
        for stored in tower.patch_kernels:
            frames = self._weights(stored).reshape(width, 3, -1, side, side)
            kernel += frames.sum(axis=2).transpose(0, 2, 3, 1)
        bias, table = self._weights(tower.patch_bias), self._weights(tower.positions)
        table = table.reshape(math.isqrt(len(table)), -1, width)
        mean, deviation = np.array([tower.mean, tower.deviation], np.float32) * 255
        x = np.empty((len(places), width), np.float32)

        def embed(rows: slice) -> None:
            own = (patches[places[rows, 0], :, places[rows, 1]] - mean) / deviation
            x[rows] = maths.linear(own.reshape(len(own), -1), kernel.reshape(width, -1), bias)
            x[rows] += maths.interpolate(table, places[rows], (patches.shape[0], patches.shape[2]))

        self._tiles(embed, len(x))
        return x

    def _attend(self, block: Block, x: Floats, places: Ints) -> Floats:
        """[head, patch, head_dim]."""
        heads, base = self._tower.heads, self._tower.rope_base
        norm, qkv = self._affine(block.attention_norm), self._affine(block.qkv)
        projected = np.empty((3, heads, len(x), x.shape[1] // heads), np.float32)
        queries, keys, values = projected

        def project(rows: slice) -> None:
            own = maths.linear(maths.layer_norm(x[rows], *norm), *qkv)
            projected[:, :, rows] = own.reshape(len(own), 3, heads, -1).transpose(1, 2, 0, 3)
            maths.rotate(projected[:2, :, rows], places[rows], base)

        def attend(rows: slice) -> None:
            for head in range(heads):
                queries[head, rows] = maths.attention(queries[head, rows], keys[head], values[head])

        self._tiles(project, len(x))
        self._tiles(attend, len(x), min(_TILE_ROWS, 2 * _TILE_NUMBERS // len(x)))
        return np.asarray(queries)

    def _add(self, total: Floats, layer: Affine, parts: Floats) -> None:
        """The layer's input is [part, row, column], with a row's parts side by side."""
        weights = self._affine(layer)

        def add(rows: slice) -> None:
            total[rows] += maths.linear(np.hstack([*parts[:, rows]]), *weights)

        self._tiles(add, len(total))

    def _feed_forward(self, block: Block, x: Floats) -> None:
        norm, up, down = map(self._affine, (block.mlp_norm, block.up, block.down))

        def add(rows: slice) -> None:
            hidden = maths.gelu_tanh(maths.linear(maths.layer_norm(x[rows], *norm), *up))
            x[rows] += maths.linear(hidden, *down)

        self._tiles(add, len(x))

    def _merge(self, x: Floats) -> Floats:
        norm, up = self._affine(self._tower.merger_norm), self._affine(self._tower.merger_up)
        tokens = x.reshape(-1, MERGE**2, x.shape[1])
        merged = x.reshape(len(tokens), -1)

        def merge(rows: slice) -> None:
            joined = maths.layer_norm(tokens[rows], *norm).reshape(-1, merged.shape[1])
            merged[rows] = maths.gelu(maths.linear(joined, *up))

        self._tiles(merge, len(merged), _TILE_NUMBERS // merged.shape[1])
        return merged

    def _affine(self, layer: Affine) -> tuple[Floats, Floats]:
        return self._weights(layer.weight), self._weights(layer.bias)

    def _weights(self, tensor: Tensor) -> Floats:
        if len(tensor.shape) == 1:
            return self._read(tensor)
        matrix = replace(tensor, shape=(tensor.shape[0], math.prod(tensor.shape[1:])))
        values = np.empty(matrix.shape, np.float32)

        def read(rows: slice) -> None:
            values[rows] = self._read(row_range(matrix, rows.start, len(values[rows])))

        self._tiles(read, len(values), _TILE_NUMBERS // values.shape[1])
        return values

    def _tiles(self, work: Callable[[slice], None], count: int, rows: int = _TILE_ROWS) -> None:
        """The cuts do not depend on the number of threads, so neither do the results."""
        rows = max(1, rows)

        def run(start: int) -> None:
            if self._cancelled.is_set():
                raise CancelledError
            work(slice(start, start + rows))

        list(self._pool.map(run, range(0, count, rows)))
