"""An embedding table that stays in its file."""

import os
from collections.abc import Sequence
from io import FileIO
from pathlib import Path

import numpy as np

from headrace.arrays import Floats
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.memory import Memory
from headrace.backends.cpu.weights import Weights
from headrace.errors import InferenceError, ModelError
from headrace.layers.ops import Embedding


class EmbeddingFile:
    """A table can be hundreds of shards, so they share open `files`, which the caller closes."""

    def __init__(self, embedding: Embedding, files: dict[Path, FileIO]) -> None:
        self._table = table = embedding.table
        self._row_ids = embedding.row_ids
        self._weights = Weights(Memory(threads=1))
        if table.scales:
            self._weights.keep(table.scales.data)
        self._matrix = self._weights.matrix(table, embedding.scale)
        try:
            path = table.data.path
            self._file = files[path] = files.get(path) or FileIO(path)
        except OSError as error:
            raise ModelError(self._complaint(error.strerror)) from error

    def rows(self, runner: _kernels.Runner, tokens: Sequence[int], out: Floats | None) -> Floats:
        ids = self._row_ids(tokens)
        rows = np.empty((len(ids), self._table.shape[1]), np.float32) if out is None else out
        offset, table = self._table.data.offset, _kernels.Table(rows)
        if failure := runner.read_rows(self._matrix, self._file.fileno(), offset, ids, table):
            cause = os.strerror(failure) if failure > 0 else "the file has become shorter"
            raise InferenceError(self._complaint(cause))
        return rows

    def _complaint(self, cause: str | None) -> str:
        path = self._table.data.path
        return f"Cannot read embeddings from {path}: {cause}; check the file and its disk"
