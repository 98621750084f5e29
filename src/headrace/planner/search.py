"""Chooses the sizes that the user left open, trading them against room for experts."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from headrace.backends.placement import Footprint
from headrace.experts.layout import shape_of
from headrace.planner.needs import USUAL_CONTEXT, Needs, Sizes, least_bytes
from headrace.planner.splitting import Splitter

LEAST_CONTEXT = 512
SMALL_CONTEXT = 2048  # down to here the context gives way to the expert cache
UNSPLIT_CONTEXT = 8192  # down to here it gives way to keep every layer on the GPU
CONTEXT_STEP = 256

# The chunk sizes tried, best first. The context is chosen with the middle one.
CPU_CHUNKS = (512, 256, 128, 64, 32)
GPU_CHUNKS = (4096, 2048, 1024, 512, 256, 128, 64)
# The most of the experts' room that a faster prefill, and then the prefix cache, may take.
PREFILL_SHARE = 1 / 4
SNAPSHOT_SHARE = 1 / 8
CHUNKS_FOR_FEW_SLOTS = (4096, 2048, 8192)  # shorter ones give each expert too few tokens
AMPLE_PASS = 16384  # tokens, whose products take about as long as their experts' transfer
STREAMED_PASS = 4096  # tokens, over which a streamed layer's trip takes little of the time
# Several GPUs each work on a pass of their own, so passes are short. Over this many tokens a card
# computes for about as long as all of its experts take to cross the link.
PIPELINED_PASS = 8192
CONTEXT_SHARE = 1 / 100  # of the experts' RAM, for the tokens of a longer context
SNAPSHOTS = 4  # serve one conversation
# For more conversations. They take RAM that is spare, or in a server a little of the experts'.
MORE_SNAPSHOTS = (60, 28, 12, 4, 0)
MORE_SNAPSHOTS_SHARE = 1 / 16
# A batch's drafts take only spare memory. Rows beyond these cost nearly as much as more steps.
DRAFTS_EACH, MOST_DRAFTED_ROWS = (3, 2, 1), 64
WIDE_STEP_ROWS = 32


class Search:
    """`vram` has each GPU's budget, and is empty to plan for the CPU alone."""

    def __init__(self, needs: Needs, ram: int, vram: Sequence[int]) -> None:
        self._needs, self._ram, self._vram = needs, ram, vram
        engine_args = needs.engine_args
        self._splitter = Splitter(needs, vram)
        self._split = self._splitter.split
        # A prompt of one chunk would keep only one of several GPUs busy.
        usual_chunks = GPU_CHUNKS[len(vram) > 1 :] if vram else CPU_CHUNKS
        self._chunks = (engine_args.chunk,) if engine_args.chunk else usual_chunks
        self.wanted_context = engine_args.context or min(USUAL_CONTEXT, needs.model.trained_context)
        self._token_bytes = sum(m.top_k * shape_of(m.experts).slot_size for m in needs.moes)

    def best(self) -> Sizes | None:
        """None only if `leanest` does not fit."""
        usual, least = self._chunks[(len(self._chunks) - 1) // 2], self._chunks[-1]
        attempts: list[tuple[int, int, Callable[[Sizes], bool]]] = [
            (
                UNSPLIT_CONTEXT,
                usual,
                lambda sizes: self._caches_enough(self._splitter.on_gpus(sizes)),
            ),
            (SMALL_CONTEXT, usual, lambda sizes: self._caches_enough(self._split(sizes))),
            (LEAST_CONTEXT, least, lambda sizes: self._fits(self._split(sizes))),
        ]
        for floor, chunk, suits in attempts:
            # The last attempt starts where the one before gave up.
            ceiling = SMALL_CONTEXT if floor == LEAST_CONTEXT else self.wanted_context
            if sizes := self._longest(self._contexts(floor, ceiling), chunk, suits):
                sizes = self._with_streaming(self._split(sizes))
                sizes = self._with_snapshots(self._with_faster_prefill(sizes))
                return self._with_longer_context(self._with_fewer_transfers(sizes))
        return None

    def leanest(self) -> Sizes:
        """The sizes that need the least RAM, given the GPUs' budgets."""
        context = self._contexts(LEAST_CONTEXT, LEAST_CONTEXT)[-1]
        return self._split(self._plain(context, self._chunks[-1]))

    def leanest_on_gpu(self) -> Sizes:
        """The sizes that need the least GPU memory, given the budget of RAM."""
        sizes = self.leanest()
        splits = [
            self._splitter.dealt(replace(sizes, host_layers=count))
            for count in reversed(self._splitter.host_layers)
        ]
        return _first(splits, self.fits_ram) or splits[-1]

    def fits_ram(self, sizes: Sizes) -> bool:
        return least_bytes(self._needs.ram(sizes)) <= self._ram

    def fits_vram(self, sizes: Sizes) -> bool:
        budgets = zip(self._needs.vram(sizes), self._vram, strict=True)
        return all(least_bytes(footprint) <= budget for footprint, budget in budgets)

    def _fits(self, sizes: Sizes) -> bool:
        return self.fits_vram(sizes) and self.fits_ram(sizes)

    def _contexts(self, floor: int, ceiling: int) -> list[int]:
        if self._needs.engine_args.context:
            return [self.wanted_context]
        ceiling = min(ceiling, self.wanted_context)
        return [ceiling, *reversed(range(floor, ceiling, CONTEXT_STEP))]

    def _longest(
        self, contexts: Sequence[int], chunk: int, suits: Callable[[Sizes], bool]
    ) -> Sizes | None:
        return _first([self._plain(context, chunk) for context in contexts], suits)

    def _plain(self, context: int, chunk: int) -> Sizes:
        chunk = min(chunk, context)
        return Sizes(context, chunk, chunk, 0, 0 if self._vram else self._needs.layers)

    def _caches(self, sizes: Sizes) -> list[tuple[Footprint, int]]:
        """The footprint in each GPU's memory, or else in RAM, and the room it leaves experts."""
        footprints = self._needs.vram(sizes) or [self._needs.ram(sizes)]
        budgets = zip(footprints, self._vram or [self._ram], strict=True)
        return [(footprint, budget - footprint.fixed) for footprint, budget in budgets]

    def _caches_enough(self, sizes: Sizes) -> bool:
        """Whether experts get twice what the KV cache does, or all that they can use.

        A GPU's misses come from RAM, so there the experts of one token are enough.
        """
        if not self._fits(sizes):
            return False
        if self._needs.engine_args.context is not None:
            return True
        if self._vram:
            token_bytes = self._token_bytes / len(self._vram)
            return all(
                room >= min(2 * footprint.kv, token_bytes, footprint.full_slot_bytes)
                for footprint, room in self._caches(sizes)
            )
        ((footprint, room),) = self._caches(sizes)
        if room >= 2 * footprint.kv or not self._needs.moes:
            return True
        # Or a longer context would leave the fastest prefill to take its room from the experts.
        fastest = replace(
            sizes, chunk=min(self._chunks[0], sizes.context), pass_tokens=sizes.context
        )
        return self._holds_all(fastest)

    def _holds_all(self, sizes: Sizes) -> bool:
        return all(room >= footprint.full_slot_bytes for footprint, room in self._caches(sizes))

    def _affordable(self, sizes: Sizes, richer: Sequence[Sizes], share: float) -> Sizes | None:
        kept = [min(room * (1 - share), each.full_slot_bytes) for each, room in self._caches(sizes)]

        def suits(each: Sizes) -> bool:
            rooms = zip(self._caches(each), kept, strict=True)
            return self._fits(each) and all(room >= least for (_, room), least in rooms)

        return _first(richer, suits)

    def _with_streaming(self, sizes: Sizes) -> Sizes:
        """Room for visiting layers moves others to the CPU, which slows decoding."""
        if not (self._vram and sizes.host_layers and self._needs.can_stream):
            return sizes
        tokens = _whole_chunks(min(STREAMED_PASS, sizes.context), sizes.chunk, sizes.context)
        for buffers in 2, 1:
            richer = self._split(replace(sizes, layer_buffers=buffers, pass_tokens=tokens))
            if richer.host_layers <= sizes.host_layers * (1 + PREFILL_SHARE) and self._fits(richer):
                return richer
        return sizes

    def _with_faster_prefill(self, sizes: Sizes) -> Sizes:
        """Experts are read once a pass, so that is the last to shrink."""
        context = sizes.context
        chunks = [min(chunk, context) for chunk in self._chunks if chunk >= sizes.chunk]
        passes = [self._longest_pass(sizes) >> halvings for halvings in range(6)]
        if not self._needs.moes:
            passes = [sizes.pass_tokens if sizes.layer_buffers else 0]
        # A CPU that holds every expert gains nothing by long passes, and a cancellation loses one.
        one_chunk = replace(sizes, chunk=chunks[0], pass_tokens=chunks[0])
        if not self._vram and self._holds_all(one_chunk):
            passes = [0]
        for tokens in passes:
            richer = [
                replace(sizes, chunk=chunk, pass_tokens=_whole_chunks(tokens, chunk, context))
                for chunk in chunks
            ]
            if found := self._affordable(sizes, richer, PREFILL_SHARE):
                return found
        return sizes

    def _with_fewer_transfers(self, sizes: Sizes) -> Sizes:
        """A pass borrows from the slots. If they cannot keep a layer's experts beside it, those
        cross the link again for every chunk, so a shorter pass or a longer chunk is faster."""
        needs, vram, context = self._needs, self._vram, sizes.context
        if needs.layers_held(sizes, vram) == 2:
            return sizes
        if needs.ram(sizes).fixed + needs.ram(sizes).full_slot_bytes > self._ram:
            return sizes  # the disk is slower than the link, and is read once a pass

        def merit(each: Sizes) -> tuple[int, int]:
            """The tokens that one transfer serves, and then whether it overlaps their work."""
            held = needs.layers_held(each, vram)
            return min(each.pass_tokens if held else each.chunk, AMPLE_PASS), held

        chunks = self._chunks if needs.engine_args.chunk else CHUNKS_FOR_FEW_SLOTS
        tokens = min(AMPLE_PASS, self._longest_pass(sizes))
        while tokens >= max(merit(sizes)[0], min(chunks)):
            others = (
                replace(sizes, chunk=chunk, pass_tokens=_whole_chunks(tokens, chunk, context))
                for chunk in chunks
                if chunk <= tokens
            )
            sizes, tokens = max((sizes, *filter(self._fits, others)), key=merit), tokens // 2
        return sizes

    def _with_longer_context(self, sizes: Sizes) -> Sizes:
        """The trained length, or a half or a quarter of it, where short requests lose nothing."""
        needs, trained = self._needs, self._needs.model.trained_context
        if needs.engine_args.context or needs.engine_args.shares_memory:
            return sizes
        if sizes.context < self.wanted_context:
            return sizes
        in_ram = needs.ram(sizes)
        room = self._ram - in_ram.fixed
        kept = (
            in_ram.full_slot_bytes if room >= in_ram.full_slot_bytes else room * (1 - CONTEXT_SHARE)
        )
        whole = [room >= footprint.full_slot_bytes for footprint, room in self._caches(sizes)]

        def suits(each: Sizes) -> bool:
            if not self._fits(each) or self._ram - needs.ram(each).fixed < kept:
                return False
            # A GPU that lacks some experts keeps them in empty pages, but a pass needs its room.
            return needs.layers_held(each, self._vram) == 2 and all(
                room >= footprint.full_slot_bytes or not was_whole
                for (footprint, room), was_whole in zip(self._caches(each), whole, strict=True)
            )

        contexts = (trained >> halvings for halvings in range(trained.bit_length()))
        tokens = max(sizes.chunk, sizes.pass_tokens // sizes.chunk * sizes.chunk)
        longer = [
            replace(sizes, context=n, pass_tokens=tokens) for n in contexts if n > sizes.context
        ]
        return next(filter(suits, longer), sizes)

    def _longest_pass(self, sizes: Sizes) -> int:
        if len(self._vram) < 2:
            return sizes.context
        missing = max(1 - room / max(1, each.full_slot_bytes) for each, room in self._caches(sizes))
        in_ram = self._needs.ram(sizes)
        if missing > 0 and in_ram.fixed + in_ram.full_slot_bytes > self._ram:
            return sizes.context  # the GPUs share the disk, which each pass reads
        return min(sizes.context, max(0, int(missing * PIPELINED_PASS)))

    def _with_snapshots(self, sizes: Sizes) -> Sizes:
        asked = self._needs.engine_args.spare_states
        wanted = SNAPSHOTS if asked is None else asked
        counts = [wanted >> halvings for halvings in range(wanted.bit_length() + 1)]
        richer = [replace(sizes, spare_states=count) for count in counts]
        sizes = self._affordable(sizes, richer, SNAPSHOT_SHARE) or sizes
        sizes = self._with_wide_steps(self._with_batch_drafts(sizes))
        return self._with_more_snapshots(sizes) if asked is None else sizes

    def _with_batch_drafts(self, sizes: Sizes) -> Sizes:
        sequences = self._needs.engine_args.sequences
        if not (self._needs.most_drafts and 1 < sequences < MOST_DRAFTED_ROWS):
            return sizes
        counts = (min(each * sequences, MOST_DRAFTED_ROWS - sequences) for each in DRAFTS_EACH)
        richer = [replace(sizes, batch_drafts=count) for count in counts]
        return self._affordable(sizes, richer, 0) or sizes

    def _with_wide_steps(self, sizes: Sizes) -> Sizes:
        """A short prompt then takes one graph, where a pass would wait for the host's launches.
        The two round differently, so under `--exact` the budget may not decide."""
        is_on_gpu = self._vram and not sizes.host_layers and self._holds_all(sizes)
        if not is_on_gpu or self._needs.engine_args.exact:
            return sizes
        return self._affordable(sizes, [replace(sizes, least_step_rows=WIDE_STEP_ROWS)], 0) or sizes

    def _with_more_snapshots(self, sizes: Sizes) -> Sizes:
        footprint = self._needs.ram(sizes)
        room = self._ram - footprint.fixed
        if room >= footprint.full_slot_bytes:
            allowed = (room - footprint.full_slot_bytes) / 2
        else:
            allowed = room * MORE_SNAPSHOTS_SHARE * (self._needs.engine_args.sequences > 1)
        richer = [
            replace(sizes, ram_states=count)
            if self._vram
            else replace(sizes, spare_states=sizes.spare_states + count)
            for count in MORE_SNAPSHOTS
        ]

        def suits(each: Sizes) -> bool:
            return self.fits_ram(each) and self._needs.ram(each).fixed - footprint.fixed <= allowed

        return _first(richer, suits) or sizes


def _whole_chunks(tokens: int, chunk: int, context: int) -> int:
    """So that a prompt is cut at the same places however long a pass is."""
    return tokens if tokens == context else max(1, tokens // chunk) * chunk


def _first(candidates: Sequence[Sizes], suits: Callable[[Sizes], bool]) -> Sizes | None:
    """The first that suits, of candidates that get easier. Usually that is the very first."""
    if suits(candidates[0]):
        return candidates[0]
    if not suits(candidates[-1]):
        return None
    return candidates[bisect_left(candidates, True, 1, len(candidates) - 1, key=suits)]
