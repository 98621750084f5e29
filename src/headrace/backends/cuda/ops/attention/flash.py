"""Causal flash attention over paged keys and values, split by pages where queries are few."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def flash_attention(
    queries: tl.tensor,
    rows: tl.tensor,
    page_table: tl.tensor,
    pages: tl.tensor,
    page_scales: tl.tensor,
    ring_pages: tl.tensor,
    slot_pages: tl.tensor,
    projected: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    log_masses: tl.tensor,
    tokens: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    LOG2_SCALE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    EIGHT_BIT: tl.constexpr,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,
    SINKS: tl.constexpr,
    PAGE: tl.constexpr,
    ROW_FIELDS: tl.constexpr,
    QUERIES: tl.constexpr,
    TAKEN: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    MASKS_ALL: tl.constexpr,
    OVERLAPPED: tl.constexpr,
) -> None:
    """A program takes TAKEN (token, head) pairs of one sequence, which share a key head.

    It writes gated float16 heads. With SPLIT it takes only a share of their keys, and writes what
    MergeAttention reads.
    """
    if OVERLAPPED:
        gdc_launch_dependents()
    kv_head = tl.program_id(0)
    # The last tokens have the most keys, so they start first.
    first_pair = (tl.num_programs(1) - 1 - tl.program_id(1)) * TAKEN
    pair = first_pair + tl.arange(0, QUERIES)
    end_pair = tl.minimum(first_pair + TAKEN, tokens * GROUP)
    token = pair // GROUP
    head = kv_head * GROUP + pair % GROUP
    dimension = tl.arange(0, PADDED_DIM)
    in_head = dimension[None, :] < DIM
    live = (pair < end_pair)[:, None] & in_head

    first_token = first_pair // GROUP
    first_position = tl.load(rows + first_token * ROW_FIELDS)
    own_pages = page_table + tl.load(rows + first_token * ROW_FIELDS + 1)
    ring = tl.load(rows + first_token * ROW_FIELDS + 3) * slot_pages if RING else 0
    position = first_position + token - first_token
    length = first_position + (end_pair - 1) // GROUP - first_token + 1
    begin = tl.maximum(first_position + 1 - WINDOW, 0) // KEYS if WINDOW else 0
    end = tl.cdiv(length, KEYS)
    if SPLIT:
        share = tl.cdiv(end - begin, tl.num_programs(2))
        begin += tl.program_id(2) * share
        end = tl.minimum(end, begin + share)
    if OVERLAPPED:
        gdc_wait()

    flat_head = token * (KV_HEADS * GROUP) + head
    query = tl.load(queries + flat_head[:, None] * DIM + dimension[None, :], live, other=0.0)
    peak = tl.full([QUERIES], -1e30, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    if SINKS:
        sinks_here = pair < tl.where(tl.program_id(2) == 0, end_pair, 0)  # in one split alone
        peak = tl.load(sinks + head, sinks_here, other=-1e30) * 1.4426950408889634
        mass = sinks_here.to(tl.float32)
    total = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    key = tl.arange(0, KEYS)
    within = key[:, None] * DIM + dimension[None, :]
    # Most of a long prompt's keys are seen by all of a program's tokens, and need no mask.
    edge = begin if MASKS_ALL else first_position // KEYS
    for MASKED in tl.static_range(MASKS_ALL, 2):
        for block in range(edge if MASKED else begin, end if MASKED else edge):
            if RING:
                page = tl.cast(ring + block // (PAGE // KEYS) % ring_pages, tl.int64)
            else:
                page = tl.load(own_pages + block // (PAGE // KEYS)).to(tl.int64)
            entry = (page * (2 * KV_HEADS) + kv_head) * PAGE + block % (PAGE // KEYS) * KEYS
            key_position = block * KEYS + key
            # The rest of a page is another sequence's leavings.
            stored = key_position < length if MASKED else key >= 0
            keys = tl.load(pages + entry * DIM + within, stored[:, None] & in_head, other=0)
            scores = tl.dot(query, tl.trans(keys.to(tl.float16)))
            if EIGHT_BIT:
                scores *= tl.load(page_scales + entry + key, stored, other=0.0)[None, :]
            if MASKED:
                visible = key_position[None, :] <= position[:, None]
                if WINDOW:
                    visible &= key_position[None, :] > position[:, None] - WINDOW
                scores = tl.where(visible, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * LOG2_SCALE)
            weights = tl.exp2(scores * LOG2_SCALE - new_peak[:, None])
            fade = tl.exp2(peak - new_peak)
            peak = new_peak
            mass = mass * fade + tl.sum(weights, 1)
            entry += KV_HEADS * PAGE
            values = tl.load(pages + entry * DIM + within, stored[:, None] & in_head, other=0)
            values = values.to(tl.float16)
            if EIGHT_BIT:
                values *= tl.load(page_scales + entry + key, stored, other=0.0).to(tl.float16)[
                    :, None
                ]
            total = tl.dot(weights.to(tl.float16), values, total * fade[:, None])

    if SPLIT:
        part = flat_head * tl.num_programs(2) + tl.program_id(2)
        saw_keys = (begin < end) & (mass != 0)  # a share may lie wholly after a prompt's token
        log_mass = tl.where(saw_keys, peak + tl.log2(tl.maximum(mass, 1.0)), -float("inf"))
        tl.store(log_masses + part, log_mass, pair < end_pair)
        if begin < end:
            tl.store(output + part[:, None] * DIM + dimension[None, :], total / mass[:, None], live)
    else:
        heads = output + flat_head[:, None] * DIM
        tl.store(heads + dimension[None, :], (total / mass[:, None]).to(tl.float16), live)
        if GATE_STRIDE:
            # In strips: beside `total` the gates would spill, and the driver reserves room for the
            # largest spill in every thread that the GPU can hold.
            tl.debug_barrier()
            gates = projected + (token * GATE_STRIDE + (2 * head + 1) * DIM)[:, None]
            for first in range(0, DIM, 32):
                strip, taken = first + tl.arange(0, 32)[None, :], (pair < end_pair)[:, None]
                gated = tl.load(heads + strip, taken) * tl.sigmoid(tl.load(gates + strip, taken))
                tl.store(heads + strip, gated.to(tl.float16), taken)
