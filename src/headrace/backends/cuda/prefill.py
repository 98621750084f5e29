"""A prompt's pass: launches chunk by chunk, in memory that it borrows."""

from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from headrace.arrays import Floats
from headrace.backends.cuda.batch import ROW, Chunk, DeviceBatch, set_rotary
from headrace.backends.cuda.loaded import padded
from headrace.backends.cuda.runtime.kernel import ceil_div
from headrace.backends.placement import PAGE_TOKENS
from headrace.backends.protocol import Inputs, Span
from headrace.errors import InferenceError
from headrace.layers.trace import Trace

if TYPE_CHECKING:
    from headrace.backends.cuda.backend import CudaBackend

# How far the host may run ahead of the GPU: enough to keep it busy, and little enough that steps
# and cancellation do not wait long.
CHUNKS_IN_FLIGHT = 3


class CudaPrefill:
    """Its memory ends at `end`. A short prompt is padded to `short_rows`."""

    def __init__(
        self,
        backend: "CudaBackend",
        span: Span,
        longest_chunk: int,
        end: int,
        clock: int,
        cpu_share: float = 0.0,
        short_rows: int | None = None,
    ) -> None:
        self._backend = backend
        self._device = backend.launcher.device
        self._span = span
        self._clock = clock
        self._cpu_share = cpu_share
        self.waits_for_host = bool(backend.host and (cpu_share or backend.host.serves_fetches))
        self._failure: InferenceError | None = None
        self._width = backend.placement.stage.stream_width
        self._short_rows = short_rows
        sizes = backend.loaded.pass_sizes(short_rows or span.length, short_rows or longest_chunk)
        starts = accumulate(sizes[:-1], initial=end - sum(sizes))
        self.address, self._rows, self._clock_address, self._page_table, self._workspace = starts

    def upload_rows(self) -> None:
        """Call once nothing else uses the memory."""
        span = self._span
        rows = np.zeros((span.length, ROW.size // 4), np.int32)
        rows[:, 0], rows[:, 3:6] = np.arange(span.start, span.end), span.state
        rows[0, 4] = span.state if span.start else -1
        if span.images:
            set_rotary(rows, span)
        self._device.upload(self._rows, rows)
        self._device.upload(self._clock_address, np.array([self._clock], np.int32))
        pages = span.pages[: ceil_div(span.end, PAGE_TOKENS)]
        self._device.upload(self._page_table, np.array(pages, np.int32))

    def room_for_embeddings(self, tokens: int) -> Floats:
        self._device.await_event(self._backend.inputs_sent)
        return self._backend.loaded.embeddings[:tokens]

    def run(self, trace: Trace, chunk: Span, inputs: Inputs) -> None:
        self._raise_failure()
        streamed, span = self._backend.streamed, self._span
        visiting = streamed if streamed and trace in streamed.overlays else None
        if visiting and chunk.start == span.start:
            visiting.bring(trace, span)
        self.launch(trace, chunk, inputs)
        if streamed:
            streamed.store_caches()
        if visiting and chunk.end == span.end:
            visiting.send_back(trace, span)
        events = self._backend.chunks_done
        events.append(event := events.pop(0))
        self._device.await_event(event)
        self._device.record(event)

    def settle(self) -> None:
        """Call before a step, so that it is not blamed for what went wrong with this pass."""
        try:
            if self.waits_for_host:
                self._backend.finish()
        except InferenceError as failure:
            self._failure = failure

    def launch(self, trace: Trace, chunk: Span, inputs: Inputs) -> None:
        program, stream = self._backend.loaded.prefills[trace], self._stream(chunk.start)
        batch = DeviceBatch(
            launcher=self._backend.launcher,
            tokens=chunk.length,
            padded_tokens=padded(chunk.length),
            rows=self._rows + ROW.size * (chunk.start - self._span.start),
            page_table=self._page_table,
            clock=self._clock_address,
            workspace=self._workspace,
            external=dict.fromkeys(program.external, stream),
            slots=self._backend.slots,
            cpu_share=self._cpu_share,
            chunk=Chunk(chunk, self._span.end - chunk.end, self._span.length, self._clock),
        )
        padding = (self._short_rows or chunk.length) - chunk.length
        for value, rows in inputs.items():
            self._device.upload(address := batch[program.inputs[value]], rows)
            batch.launcher.zero(address + rows.nbytes, 4 * padding * value.width)
        if inputs:
            self._device.record(self._backend.inputs_sent)
        if self._short_rows:
            self._backend.short_prompts.launch(program, batch, self._short_rows)
        else:
            for kernel in program.kernels:
                kernel(batch)
        for output in program.outputs:
            if batch[output] != stream:
                nbytes = 4 * (chunk.length + padding) * self._width
                batch.launcher.copy(stream, batch[output], nbytes)

    def read(self, chunk: Span) -> Floats:
        self._raise_failure()
        return self._backend.read_floats(self._stream(chunk.start), chunk.length, self._width)

    def logits(self, head: Trace, start: int, end: int) -> Floats:
        """In the steps' workspace, so a step's rows at a time."""
        self._raise_failure()
        backend, most = self._backend, self._backend.placement.capacity.step_rows
        program = backend.loaded.steps[head]
        logits = np.empty((end - start, head.outputs[0].width), np.float32)
        for first in range(start, end, most):
            rows = logits[first - start :][:most]
            batch = backend.steps.batch(head, backend.steps.bucket(len(rows)))
            nbytes = 4 * len(rows) * self._width
            self._device.copy(batch[program.external[0]], self._stream(first), nbytes)
            for kernel in program.kernels:
                kernel(batch)
            rows[:] = backend.read_floats(batch[program.outputs[0]], *rows.shape)
        return logits

    def close(self) -> None:
        self._backend.end_prefill()
        self._raise_failure()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _stream(self, position: int) -> int:
        return self.address + 4 * (position - self._span.start) * self._width
