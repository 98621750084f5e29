"""Causal flash attention over paged latents, each read once as both key and value."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def latent_attention(
    queries: tl.tensor,
    rows: tl.tensor,
    page_table: tl.tensor,
    pages: tl.tensor,
    page_scales: tl.tensor,
    partial: tl.tensor,
    log_masses: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    LOG2_SCALE: tl.constexpr,
    EIGHT_BIT: tl.constexpr,
    PAGE: tl.constexpr,
    ROW_FIELDS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAPPED: tl.constexpr,
) -> None:
    """A program takes QUERIES (token, head) pairs.

    With SPLITS of 0 they are a prompt's, and each result replaces the start of its query.
    Otherwise they are one token's, against a share of its keys, and MergeLatent reads the results.
    """
    if OVERLAPPED:
        gdc_launch_dependents()
    WIDTH: tl.constexpr = RANK + ROPE
    GAIN: tl.constexpr = 128.0 if EIGHT_BIT else 1.0  # keeps scaled weights in float16's range
    if SPLITS:
        first_pair = tl.program_id(1) * HEADS + tl.program_id(0) * QUERIES
        end_pair = tl.minimum(first_pair + QUERIES, (tl.program_id(1) + 1) * HEADS)
    else:
        # The last tokens have the most keys, so they start first.
        first_pair = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES
        end_pair = tl.minimum(first_pair + QUERIES, tokens * HEADS)
    pair = first_pair + tl.arange(0, QUERIES)
    live = (pair < end_pair)[:, None]
    first_token = first_pair // HEADS
    first_position = tl.load(rows + first_token * ROW_FIELDS)
    own_pages = page_table + tl.load(rows + first_token * ROW_FIELDS + 1)
    position = first_position + pair // HEADS - first_token
    length = first_position + (end_pair - 1) // HEADS - first_token + 1
    begin, end = 0, tl.cdiv(length, KEYS)
    if SPLITS:
        share = tl.cdiv(end, SPLITS)
        begin = tl.program_id(2) * share
        end = tl.minimum(end, begin + share)
    if OVERLAPPED:
        gdc_wait()

    in_latent, in_rotary = tl.arange(0, RANK)[None, :], RANK + tl.arange(0, ROPE)[None, :]
    own = queries + pair.to(tl.int64)[:, None] * WIDTH
    absorbed = tl.load(own + in_latent, live, other=0.0)
    rotary = tl.load(own + in_rotary, live, other=0.0)
    peak = tl.full([QUERIES], -1e30, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, RANK], tl.float32)
    key = tl.arange(0, KEYS)
    for block in range(begin, end):
        page = tl.load(own_pages + block // (PAGE // KEYS)).to(tl.int64)
        slot = block % (PAGE // KEYS) * KEYS
        entries = pages + (page * PAGE + slot) * WIDTH + key[:, None] * WIDTH
        key_position = block * KEYS + key
        stored = key_position < length  # the rest of a page is another sequence's leavings
        latents = tl.load(entries + in_latent, stored[:, None], other=0).to(tl.float16)
        keys = tl.load(entries + in_rotary, stored[:, None], other=0).to(tl.float16)
        scores, rotary_scores = tl.dot(absorbed, tl.trans(latents)), tl.dot(rotary, tl.trans(keys))
        if EIGHT_BIT:
            scales = page_scales + 2 * page * PAGE + slot + key
            latent_scales = tl.load(scales + PAGE, stored, other=0.0)[None, :]
            scores *= latent_scales
            rotary_scores *= tl.load(scales, stored, other=0.0)[None, :]
        scores = (scores + rotary_scores) * LOG2_SCALE
        scores = tl.where(key_position[None, :] <= position[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * fade + tl.sum(weights, 1)
        if EIGHT_BIT:
            weights *= latent_scales * GAIN
        total = tl.dot(weights.to(tl.float16), latents, total * fade[:, None])

    total /= GAIN * mass[:, None]
    if SPLITS:
        part = pair * SPLITS + tl.program_id(2)
        log_mass = tl.where(begin < end, peak + tl.log2(tl.maximum(mass, 1.0)), -float("inf"))
        tl.store(log_masses + part, log_mass, pair < end_pair)
        if begin < end:
            tl.store(partial + part[:, None] * RANK + in_latent, total, live)
    else:
        tl.store(own + in_latent, total.to(tl.float16), live)
