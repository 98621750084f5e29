"""A model and a context of llama.cpp, through llama-cpp-python's bindings of its C API."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import llama_cpp as llama
import numpy as np

PENALTY_WINDOW = 64  # llama-server's


class Override(ctypes.Structure):
    _fields_ = [("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p)]


class Model:
    """What is not mapped is read, into pinned memory if there is a GPU. -1 layers means all."""

    def __init__(
        self, path: str, gpu_layers: int, *, experts_in_ram: bool = False, mapped: bool = False
    ) -> None:
        params = llama.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        params.load_mode = llama.LLAMA_LOAD_MODE_MMAP if mapped else llama.LLAMA_LOAD_MODE_NONE
        params.lazy_mode = llama.LLAMA_LAZY_MODE_ON  # n-gram tables stay in the file
        params.use_extra_bufts = not mapped  # repacking would copy a mapped file into memory
        if experts_in_ram:
            cpu_buffer_type = llama.llama_cpp._lib.ggml_backend_cpu_buffer_type
            cpu_buffer_type.restype = ctypes.c_void_p
            self._overrides = (Override * 2)((rb"\.ffn_\w+_exps\.weight", cpu_buffer_type()))
            params.tensor_buft_overrides = ctypes.addressof(self._overrides)
        self.handle = llama.llama_model_load_from_file(path.encode(), params)
        if not self.handle:
            raise SystemExit(f"llama.cpp could not load {path}")
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.handle))
        self.layers = llama.llama_model_n_layer(self.handle)
        self.nbytes = llama.llama_model_size(self.handle)

    def close(self) -> None:
        llama.llama_model_free(self.handle)


@dataclass(frozen=True)
class Settings:
    context: int
    sequences: int
    chunk: int
    threads: int
    cache_bytes: int = 0  # on the GPU, for experts that are in RAM


class Context:
    def __init__(self, model: Model, settings: Settings) -> None:
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_seq_max = settings.context, settings.sequences
        params.n_batch = params.n_ubatch = settings.chunk
        params.n_outputs_max = settings.sequences
        params.n_threads = params.n_threads_batch = settings.threads
        params.moe_cache_size = settings.cache_bytes
        params.swa_full = False  # as in llama-server; otherwise a window takes the whole context
        self.model, self.settings = model, settings
        self.handle = llama.llama_init_from_model(model.handle, params)
        if not self.handle:
            raise SystemExit(f"llama.cpp refused {settings}")

    def close(self) -> None:
        llama.llama_free(self.handle)

    def clear(self) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self.handle), True)
        llama.llama_synchronize(self.handle)

    def prefill(self, tokens: Sequence[int], sequence: int, start: int = 0) -> None:
        """Leaves logits in the last row."""
        for at in range(0, len(tokens), self.settings.chunk):
            chunk = tokens[at : at + self.settings.chunk]
            places = np.arange(at, at + len(chunk))
            self._decode(chunk, start + places, sequence, places == len(tokens) - 1)

    def step(self, tokens: Sequence[int], position: int) -> None:
        """One token for each sequence."""
        self._decode(tokens, position, np.arange(len(tokens)), True)

    def _decode(
        self,
        tokens: Sequence[int],
        positions: np.ndarray | int,
        sequences: np.ndarray | int,
        wants_logits: np.ndarray | bool,
    ) -> None:
        count = len(tokens)
        owners = np.full(count, sequences, np.int32)
        columns = {
            "token": np.array(tokens, np.int32),
            "pos": np.full(count, positions, np.int32),
            "n_seq_id": np.ones(count, np.int32),
            "seq_id": owners.ctypes.data + owners.itemsize * np.arange(count),
            "logits": np.full(count, wants_logits, np.int8),
        }
        kinds = dict(llama.llama_batch._fields_)
        pointers = {name: ctypes.cast(c.ctypes.data, kinds[name]) for name, c in columns.items()}
        if status := llama.llama_decode(self.handle, llama.llama_batch(count, **pointers)):
            raise SystemExit(f"llama_decode failed with status {status}")


class Sampler:
    """llama-server's default chain, which runs on the CPU. Greedy choices take a quicker way."""

    def __init__(self, context: Context, sampling: dict[str, float]) -> None:
        self._context, self._chain = context, None
        if sampling:
            size, presence = context.model.vocabulary, sampling.get("presence_penalty", 0)
            self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
            for link in (
                llama.llama_sampler_init_penalties(size, PENALTY_WINDOW, 1, 0, presence),
                llama.llama_sampler_init_top_k(sampling.get("top_k", 0)),
                llama.llama_sampler_init_top_p(sampling.get("top_p", 1), 1),
                llama.llama_sampler_init_temp(sampling["temperature"]),
                llama.llama_sampler_init_dist(0),
            ):
                llama.llama_sampler_chain_add(self._chain, link)

    def draw(self, row: int) -> int:
        if self._chain:
            return llama.llama_sampler_sample(self._chain, self._context.handle, row)
        logits = llama.llama_get_logits_ith(self._context.handle, row)
        return int(np.ctypeslib.as_array(logits, (self._context.model.vocabulary,)).argmax())

    def close(self) -> None:
        if self._chain:
            llama.llama_sampler_free(self._chain)
