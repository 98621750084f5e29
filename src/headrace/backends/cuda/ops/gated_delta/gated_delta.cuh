// The gated delta rule: whole for a step, and what surrounds the chunked form (chunked.py).
#pragma once
#include "common.cuh"

struct DeltaArgs {
  const float* projected;
  const Row* rows;
  const float* convolution;
  const float* rates;
  const float* time_biases;
  const float* norm;
  double epsilon;
  float* states;
  half* output;
};

// A value head's state is its [VALUE_DIM, KEY_DIM] matrix, then the last inputs of its own query,
// key and value channels. Heads that share a key each keep a copy, so no two blocks share state.
template <int KEY_HEADS_, int HEADS_, int KEY_DIM_, int VALUE_DIM_, int TAPS_, bool TILED,
          bool SIGMOID_GATE>
struct DeltaShape {
  static constexpr int KEY_HEADS = KEY_HEADS_, HEADS = HEADS_, KEY_DIM = KEY_DIM_,
                       VALUE_DIM = VALUE_DIM_, TAPS = TAPS_;
  static constexpr int KEYS = KEY_HEADS * KEY_DIM, VALUES = HEADS * VALUE_DIM;
  static constexpr int CHANNELS = 2 * KEYS + VALUES, OWN_CHANNELS = 2 * KEY_DIM + VALUE_DIM;
  static constexpr int WIDTH = CHANNELS + VALUES + 2 * HEADS;
  static constexpr int MATRIX = VALUE_DIM * KEY_DIM,
                       HEAD_STATE = MATRIX + (TAPS - 1) * OWN_CHANNELS;

  static DEVICE float output_gate(float z) { return SIGMOID_GATE ? sigmoid(z) : silu(z); }

  static DEVICE int first_head_of(int key_head) {
    return TILED ? key_head : key_head * (HEADS / KEY_HEADS);
  }
  static DEVICE int channel(int head, int own) {
    const int key_head = TILED ? head % KEY_HEADS : head / (HEADS / KEY_HEADS);
    if (own >= 2 * KEY_DIM) return 2 * KEYS + head * VALUE_DIM + own - 2 * KEY_DIM;
    return own / KEY_DIM * KEYS + key_head * KEY_DIM + own % KEY_DIM;
  }
  static DEVICE float* state(const DeltaArgs& args, i64 slot, int head) {
    return args.states + (slot * HEADS + head) * HEAD_STATE;
  }
  static DEVICE float log_decay(const float* projected, int head, float rate, float time_bias) {
    const float x = projected[CHANNELS + VALUES + head] + time_bias;
    return rate * (x > 20 ? x : log1pf(expf(x)));
  }
  static DEVICE float strength(const float* projected, int head) {
    return sigmoid(projected[CHANNELS + VALUES + HEADS + head]);
  }

  // One channel's causal convolution.
  struct Window {
    float weights[TAPS], past[TAPS - 1];
    DEVICE void open(const DeltaArgs& args, int slot, int head, int own) {
#pragma unroll
      for (int t = 0; t < TAPS; ++t) weights[t] = args.convolution[channel(head, own) * TAPS + t];
#pragma unroll
      for (int t = 0; t < TAPS - 1; ++t)
        past[t] = slot < 0 ? 0 : state(args, slot, head)[MATRIX + t * OWN_CHANNELS + own];
    }
    DEVICE float push(float x) {
      float sum = weights[TAPS - 1] * x;
#pragma unroll
      for (int t = 0; t < TAPS - 1; ++t) {
        sum += weights[t] * past[t];
        past[t] = t + 2 < TAPS ? past[least(t + 1, TAPS - 2)] : x;
      }
      return silu(sum);
    }
    DEVICE void save(const DeltaArgs& args, int slot, int head, int own) const {
#pragma unroll
      for (int t = 0; t < TAPS - 1; ++t)
        state(args, slot, head)[MATRIX + t * OWN_CHANNELS + own] = past[t];
    }
  };
};

// A block takes one head through one span. Four lanes hold each row of the state in registers,
// loaded while the projection still runs.
template <class S>
struct DeltaStep : Kernel {
  using Args = DeltaArgs;
  static constexpr int THREADS = 4 * S::VALUE_DIM;
  static constexpr int QUADS = S::KEY_DIM / 16;
  static constexpr int WINDOWS = ceil_div(S::OWN_CHANNELS, THREADS);
  struct Shared {
    alignas(16) float channels[S::OWN_CHANNELS];
    float sums[32];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  static DEVICE float dot(float4 a, float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
  }

  // Advances this thread's part of the state by one token; returns its row's output.
  static DEVICE float advance(float4 (&state)[QUADS], const float* channels, float decay,
                              float strength) {
    const float4* queries = reinterpret_cast<const float4*>(channels) + lane() % 4;
    const float4* keys = queries + S::KEY_DIM / 4;
    float qq = 0, kk = 0, qk = 0, recalled = 0, answer = 0;
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      const float4 q = queries[4 * i], k = keys[4 * i];
      qq += dot(q, q), kk += dot(k, k), qk += dot(q, k);
      recalled += dot(state[i], k), answer += dot(state[i], q);
    }
    const float key_gain = rsqrtf(lane_sum<4>(kk) + 1e-6f);
    const float query_gain = rsqrtf((lane_sum<4>(qq) + 1e-6f) * S::KEY_DIM);
    const float value = channels[2 * S::KEY_DIM + threadIdx.x / 4];
    const float update = key_gain * strength * (value - decay * key_gain * lane_sum<4>(recalled));
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      const float4 k = keys[4 * i], s = state[i];
      state[i] = {decay * s.x + update * k.x, decay * s.y + update * k.y,
                  decay * s.z + update * k.z, decay * s.w + update * k.w};
    }
    return query_gain * lane_sum<4>(decay * answer + update * qk);
  }

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    const int head = blockIdx.x, dimension = threadIdx.x / 4;
    const Row span = args.rows[blockIdx.y];
    if (span.span_rows == 0) return await_inputs();
    const auto own_row = [&](int slot) {
      return reinterpret_cast<float4*>(S::state(args, slot, head) + dimension * S::KEY_DIM) +
             lane() % 4;
    };
    float4 state[QUADS] = {};
    typename S::Window windows[WINDOWS];
#pragma unroll
    for (int i = 0; i < QUADS; ++i)
      if (span.state_in >= 0) state[i] = __ldcs(own_row(span.state_in) + 4 * i);
#pragma unroll
    for (int i = 0, own = threadIdx.x; i < WINDOWS; ++i, own += THREADS)
      if (own < S::OWN_CHANNELS) windows[i].open(args, span.state_in, head, own);
    const float rate = args.rates[head], time_bias = args.time_biases[head],
                norm = args.norm[dimension];
    await_inputs();

    Shared& all = shared<Shared>();
    for (int token = blockIdx.y; token < (int)blockIdx.y + span.span_rows; ++token) {
      const float* projected = args.projected + (i64)token * S::WIDTH;
      const int slot = args.rows[token].state_out;
      const float gate = S::output_gate(projected[S::CHANNELS + head * S::VALUE_DIM + dimension]);
      const float decay = __expf(S::log_decay(projected, head, rate, time_bias)),
                  strength = S::strength(projected, head);
#pragma unroll
      for (int i = 0, own = threadIdx.x; i < WINDOWS; ++i, own += THREADS) {
        if (own >= S::OWN_CHANNELS) break;
        all.channels[own] = windows[i].push(projected[S::channel(head, own)]);
        if (slot >= 0) windows[i].save(args, slot, head, own);
      }
      __syncthreads();
      const float result = advance(state, all.channels, decay, strength);
#pragma unroll
      for (int i = 0; i < QUADS; ++i)
        if (slot >= 0) __stcs(own_row(slot) + 4 * i, state[i]);
      const float gain =
          rsqrtf(block_sum<THREADS>(result * result, all.sums) / THREADS + (float)args.epsilon);
      if (lane() % 4 == 0)
        args.output[(i64)token * S::VALUES + head * S::VALUE_DIM + dimension] =
            to_half(result * gain * norm * gate);
    }
  }
};

// For a prompt's piece: convolves and normalises. A warp takes RUN tokens of one query, key or
// value head; those of the value heads also work out the gates.
template <class S>
struct DeltaInputs : Kernel {
  struct Args {
    DeltaArgs delta;
    i64 tokens;
    half* convolved;  // [token, CHANNELS]
    float2* gates;    // [token, head]: log-decay and strength
  };
  static constexpr int RUN = 16, WARPS = 4, THREADS = 32 * WARPS;

  template <int DIM, bool UNIT_LENGTH>
  static DEVICE void convolve(const Args& args, int head, int first_own, float gain) {
    const int first = blockIdx.x * RUN, channel = S::channel(head, first_own) + lane();
    typename S::Window windows[DIM / 32];
#pragma unroll
    for (int i = 0; i < DIM / 32; ++i)
      windows[i].open(args.delta, first ? -1 : args.delta.rows->state_in, head,
                      first_own + 32 * i + lane());
#pragma unroll 4
    for (int token = most(0, first - S::TAPS + 1); token < least(first + RUN, (int)args.tokens);
         ++token) {
      float x[DIM / 32], squares = 0;
#pragma unroll
      for (int i = 0; i < DIM / 32; ++i) {
        x[i] =
            windows[i].push(__ldg(args.delta.projected + (i64)token * S::WIDTH + channel + 32 * i));
        squares += x[i] * x[i];
      }
      const float scale = UNIT_LENGTH ? gain * rsqrtf(lane_sum(squares) + 1e-6f) : gain;
#pragma unroll
      for (int i = 0; i < DIM / 32; ++i)
        if (token >= first)
          args.convolved[(i64)token * S::CHANNELS + channel + 32 * i] = to_half(x[i] * scale);
    }
  }

  static DEVICE void run(const Args& args) {
    static_assert(S::TAPS - 1 <= RUN, "only a piece's first run reads the saved inputs");
    const int unit = blockIdx.y * WARPS + warp(), head = unit - 2 * S::KEY_HEADS;
    if (head >= S::HEADS) return;
    if (head < 0) {
      const int is_key = unit / S::KEY_HEADS;
      return convolve<S::KEY_DIM, true>(args, S::first_head_of(unit % S::KEY_HEADS),
                                        is_key * S::KEY_DIM,
                                        is_key ? 1.0f : rsqrtf((float)S::KEY_DIM));
    }
    convolve<S::VALUE_DIM, false>(args, head, 2 * S::KEY_DIM, 1.0f);
    const i64 token = blockIdx.x * RUN + lane();
    if (lane() >= RUN || token >= args.tokens) return;
    const float* projected = args.delta.projected + token * S::WIDTH;
    args.gates[token * S::HEADS + head] = {
        S::log_decay(projected, head, args.delta.rates[head], args.delta.time_biases[head]),
        S::strength(projected, head)};
  }
};

// For a prompt's piece: the gated norm, a warp to each head of each token. The warps of the last
// token also save the convolution's inputs.
template <class S>
struct DeltaOutputs : Kernel {
  struct Args {
    DeltaArgs delta;
    i64 tokens;
    const float* results;  // [token, VALUES]
  };
  static constexpr int WARPS = 8, THREADS = 32 * WARPS, EACH = S::VALUE_DIM / 32;

  static DEVICE void run(const Args& args) {
    const DeltaArgs& delta = args.delta;
    const i64 token = blockIdx.x;
    const int head = blockIdx.y * WARPS + warp(), first = head * S::VALUE_DIM + lane();
    if (head >= S::HEADS) return;
    float x[EACH], gates[EACH], squares = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      x[i] = args.results[token * S::VALUES + first + 32 * i];
      gates[i] = delta.norm[32 * i + lane()] *
                 S::output_gate(delta.projected[token * S::WIDTH + S::CHANNELS + first + 32 * i]);
      squares += x[i] * x[i];
    }
    const float gain = rsqrtf(lane_sum(squares) / S::VALUE_DIM + (float)delta.epsilon);
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      delta.output[token * S::VALUES + first + 32 * i] = to_half(x[i] * gain * gates[i]);

    if (token + 1 < args.tokens) return;
    for (int own = lane(); own < S::OWN_CHANNELS; own += 32) {
      typename S::Window window;
      window.open(delta, delta.rows->state_in, head, own);
      for (i64 past = most<i64>(0, args.tokens - S::TAPS + 1); past < args.tokens; ++past)
        window.push(delta.projected[past * S::WIDTH + S::channel(head, own)]);
      window.save(delta, delta.rows[token].state_out, head, own);
    }
  }
};
