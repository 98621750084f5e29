"""The gated delta rule on tensor cores, a chunk of tokens at a time.

Within a chunk that starts from state S, the tokens' updates u obey (I + A) u = b v - b e^g k S,
with g the running log-decay, b the strength and A strictly lower triangular. `solve_chunks` works
out (I + A)^-1 for all chunks at once; only `scan_chunks` goes through them in order. This is the
form of Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024).
"""

import triton
import triton.language as tl


@triton.jit
def solve_chunks(
    convolved: tl.tensor,
    gates: tl.tensor,
    solved_keys: tl.tensor,
    solved_values: tl.tensor,
    running_decays: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    LOG2_CHUNK: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = 1 << LOG2_CHUNK
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    head = tl.program_id(1)
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    index = tl.arange(0, CHUNK)
    token = tl.program_id(0) * CHUNK + index
    live = token < tokens
    key_dimension = tl.arange(0, KEY_DIM)[None, :]
    value_dimension = tl.arange(0, VALUE_DIM)[None, :]
    own = convolved + token[:, None] * CHANNELS
    keys = tl.load(own + (KEY_HEADS + key_head) * KEY_DIM + key_dimension, live[:, None], other=0.0)
    decay = tl.cumsum(tl.load(gates + (token * HEADS + head) * 2, live, other=0.0), 0)
    strength = tl.load(gates + (token * HEADS + head) * 2 + 1, live, other=0.0)

    row, column = index[:, None], index[None, :]
    between = tl.exp(tl.minimum(decay[:, None] - decay[None, :], 0.0))
    lower = tl.where(row > column, tl.dot(keys, tl.trans(keys)) * between * strength[:, None], 0.0)
    # Block inversion, doubling the blocks: unlike a power series it has no large terms to cancel.
    inverse = tl.where(row == column, 1.0, tl.where(row // 2 == column // 2, -lower, 0.0))
    for level in tl.static_range(1, LOG2_CHUNK):
        corner = tl.where((row ^ column) >> level == 1, lower, 0.0).to(tl.float16)
        diagonal = inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(diagonal, corner).to(tl.float16), diagonal)

    # The outputs are padded to whole chunks, which spares the scan its masks.
    place = head * tl.num_programs(0) * CHUNK + token
    inverse *= strength[None, :]
    values_at = own + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value_dimension
    solved = tl.dot(inverse.to(tl.float16), tl.load(values_at, live[:, None], other=0.0))
    tl.store(solved_values + place[:, None] * VALUE_DIM + value_dimension, solved.to(tl.float16))
    solved = tl.dot((inverse * tl.exp(decay)[None, :]).to(tl.float16), keys)
    tl.store(solved_keys + place[:, None] * KEY_DIM + key_dimension, solved.to(tl.float16))
    tl.store(running_decays + place, decay)


@triton.jit
def scan_chunks(
    convolved: tl.tensor,
    solved_keys: tl.tensor,
    solved_values: tl.tensor,
    running_decays: tl.tensor,
    states: tl.tensor,
    results: tl.tensor,
    tokens: tl.tensor,
    resumes: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    LOG2_CHUNK: tl.constexpr,
    HEAD_STATE: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """A program carries SLICE value dimensions of one head's state through every chunk."""
    CHUNK: tl.constexpr = 1 << LOG2_CHUNK
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    head = tl.program_id(1)
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    index = tl.arange(0, CHUNK)
    key_dimension = tl.arange(0, KEY_DIM)
    value_dimension = (tl.program_id(0) * SLICE + tl.arange(0, SLICE))[None, :]
    state_at = states + head * HEAD_STATE + value_dimension * KEY_DIM + key_dimension[:, None]
    state = tl.zeros([KEY_DIM, SLICE], tl.float32)
    if resumes != 0:
        state = tl.load(state_at)
    chunks = tl.cdiv(tokens, CHUNK)
    for chunk in range(chunks):
        token = chunk * CHUNK + index
        live = (token < tokens)[:, None]
        place = head * chunks * CHUNK + token
        own = convolved + token[:, None] * CHANNELS + key_head * KEY_DIM + key_dimension[None, :]
        queries = tl.load(own, live, other=0.0)
        keys = tl.load(own + KEY_HEADS * KEY_DIM, live, other=0.0)
        decay = tl.load(running_decays + place)
        last_decay = tl.load(running_decays + (head * chunks + chunk + 1) * CHUNK - 1)
        recall = tl.load(solved_keys + place[:, None] * KEY_DIM + key_dimension[None, :])
        updates = tl.load(solved_values + place[:, None] * VALUE_DIM + value_dimension)

        rounded = state.to(tl.float16)
        updates = updates.to(tl.float32) - tl.dot(recall, rounded)
        between = tl.exp(tl.minimum(decay[:, None] - decay[None, :], 0.0))
        scores = tl.dot(queries, tl.trans(keys)) * between
        scores = tl.where(index[:, None] >= index[None, :], scores, 0.0)
        result = tl.dot(queries, rounded) * tl.exp(decay)[:, None]
        result = tl.dot(scores.to(tl.float16), updates.to(tl.float16), result)
        result_at = results + (token[:, None] * HEADS + head) * VALUE_DIM + value_dimension
        tl.store(result_at, result, live)
        updates *= tl.exp(last_decay - decay)[:, None]
        state = tl.dot(tl.trans(keys), updates.to(tl.float16), state * tl.exp(last_decay))
    tl.store(state_at, state)
