"""The indexer's scores, and attention to the blocks that it chose."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def score_blocks(
    queries: tl.tensor,
    rows: tl.tensor,
    page_table: tl.tensor,
    pages: tl.tensor,
    scores: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP: tl.constexpr,
    PAGE: tl.constexpr,
    ROW_FIELDS: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAPPED: tl.constexpr,
) -> None:
    """A program takes TOKENS tokens of one sequence, and every so many tiles of KEYS blocks."""
    if OVERLAPPED:
        gdc_launch_dependents()
        gdc_wait()
    first = tl.program_id(0) * TOKENS
    last = tl.minimum(first + TOKENS, tokens) - 1
    finished = (tl.load(rows + last * ROW_FIELDS) + 1) // BLOCK
    own_pages = page_table + tl.load(rows + last * ROW_FIELDS + 1)
    pair = tl.arange(0, TOKENS * PADDED_HEADS)
    token, head = first + pair // PADDED_HEADS, pair % PADDED_HEADS
    dimension = tl.arange(0, PADDED_DIM)[None, :]
    live = ((token <= last) & (head < HEADS))[:, None] & (dimension < DIM)
    query = tl.load(queries + (token * HEADS + head)[:, None] * DIM + dimension, live, other=0.0)
    scored = first + tl.arange(0, TOKENS)[:, None]

    PER_PAGE: tl.constexpr = PAGE // BLOCK
    PAGE_HALVES: tl.constexpr = (PAGE + PER_PAGE) * DIM + 8 * PER_PAGE
    tiles = tl.where(finished > TOP, tl.cdiv(finished, KEYS), 0)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        block = tile * KEYS + tl.arange(0, KEYS)
        exists = block < finished
        page = tl.load(own_pages + block // PER_PAGE, exists, other=0).to(tl.int64)
        entry = (page * PAGE_HALVES + (PAGE + block % PER_PAGE) * DIM)[:, None]
        keys = tl.load(pages + entry + dimension, exists[:, None] & (dimension < DIM), other=0.0)
        products = tl.dot(query, tl.trans(keys))
        products = tl.where(products > 0, products, 0.0)  # neither NaN nor minus zero
        sums = tl.sum(tl.reshape(products, [TOKENS, PADDED_HEADS, KEYS]), 1)
        tl.store(
            scores + scored * stride + block[None, :], sums, (scored <= last) & exists[None, :]
        )


@triton.jit
def attend_to_blocks(
    queries: tl.tensor,
    rows: tl.tensor,
    page_table: tl.tensor,
    pages: tl.tensor,
    page_scales: tl.tensor,
    chosen: tl.tensor,
    projected: tl.tensor,
    output: tl.tensor,
    log_masses: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    LOG2_SCALE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    EIGHT_BIT: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP: tl.constexpr,
    PAGE: tl.constexpr,
    ROW_FIELDS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAPPED: tl.constexpr,
) -> None:
    """A program takes one token's heads that share a key head.

    With SPLITS of 0 it writes gated float16 heads. Otherwise it takes a share of the token's keys,
    and writes what MergeAttention reads.
    """
    if OVERLAPPED:
        gdc_launch_dependents()
    token, kv_head = tl.program_id(0), tl.program_id(1)
    length = tl.load(rows + token * ROW_FIELDS) + 1
    own_pages = page_table + tl.load(rows + token * ROW_FIELDS + 1)
    seen = tl.minimum(length // BLOCK, TOP) * BLOCK + length % BLOCK
    begin, end = 0, tl.cdiv(seen, KEYS)
    if SPLITS:
        share = tl.cdiv(end, SPLITS)
        begin = tl.program_id(2) * share
        end = tl.minimum(end, begin + share)
    if OVERLAPPED:
        gdc_wait()

    member, dimension = tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :]
    head = kv_head * GROUP + member
    flat_head = token * (KV_HEADS * GROUP) + head
    live = (member < GROUP)[:, None] & (dimension < DIM)
    query = tl.load(queries + flat_head[:, None] * DIM + dimension, live, other=0.0)
    peak = tl.full([QUERIES], -1e30, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    for tile in range(begin, end):
        key = tile * KEYS + tl.arange(0, KEYS)
        exists = key < seen
        block = tl.load(chosen + token * (TOP + 1) + key // BLOCK, exists, other=0.0).to(tl.int32)
        position = block * BLOCK + key % BLOCK
        page = tl.load(own_pages + position // PAGE, exists, other=0).to(tl.int64)
        entry = (page * (2 * KV_HEADS) + kv_head) * PAGE + position % PAGE
        stored = exists[:, None] & (dimension < DIM)
        keys = tl.load(pages + entry[:, None] * DIM + dimension, stored, other=0)
        scores = tl.dot(query, tl.trans(keys.to(tl.float16))) * LOG2_SCALE
        if EIGHT_BIT:
            scores *= tl.load(page_scales + entry, exists, other=0.0)[None, :]
        scores = tl.where(exists[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * fade + tl.sum(weights, 1)
        entry += KV_HEADS * PAGE
        values = tl.load(pages + entry[:, None] * DIM + dimension, stored, other=0).to(tl.float16)
        if EIGHT_BIT:
            values *= tl.load(page_scales + entry, exists, other=0.0).to(tl.float16)[:, None]
        total = tl.dot(weights.to(tl.float16), values, total * fade[:, None])

    total /= mass[:, None]
    if SPLITS:
        part = flat_head * SPLITS + tl.program_id(2)
        log_mass = tl.where(begin < end, peak + tl.log2(tl.maximum(mass, 1.0)), -float("inf"))
        tl.store(log_masses + part, log_mass, member < GROUP)
        if begin < end:
            tl.store(output + part[:, None] * DIM + dimension, total, live)
    else:
        if GATE_STRIDE:
            gates = projected + (token * GATE_STRIDE + (2 * head + 1) * DIM)[:, None]
            total *= tl.sigmoid(tl.load(gates + dimension, live, other=0.0))
        tl.store(output + flat_head[:, None] * DIM + dimension, total.to(tl.float16), live)
