#include "gated_delta.h"

#include <cmath>

namespace headrace {
namespace {

constexpr float LENGTH_EPSILON = 1e-6f;
constexpr int LINE_FLOATS = 16;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

int slot_after(const Span& span, int token) {
  return span.trail.empty() ? span.state : span.trail[token];
}

}  // namespace

GatedDeltaNet::GatedDeltaNet(DeltaShape shape, Buffer states, int slots)
    : shape_(std::move(shape)), slots_(slots) {
  require(shape_.key_heads > 0 && shape_.value_heads % shape_.key_heads == 0 && channels() > 0 &&
              shape_.convolution.size() % channels() == 0 &&
              int(shape_.rates.size()) == shape_.value_heads &&
              int(shape_.time_bias.size()) == shape_.value_heads &&
              int(shape_.output_norm.weights.size()) == shape_.value_dim,
          "a delta rule's sizes do not fit together");
  taps_ = int(shape_.convolution.size() / channels());
  require(taps_ > 0 && taps_ <= MOST_TAPS, "a delta rule's convolution has more than 16 taps");
  require(std::max(shape_.key_dim, shape_.value_dim) <= MOST_HEAD_DIM,
          "a delta rule's heads are wider than 512");
  state_floats_ = shape_.value_heads * head_floats() + size_t(taps_ - 1) * channels();
  state_floats_ = (state_floats_ + LINE_FLOATS - 1) / LINE_FLOATS * LINE_FLOATS;
  states_ = states.as<float>(slots * state_floats_);

  const float dim = float(shape_.key_dim);
  key_norm_ = {std::vector(shape_.key_dim, 1 / std::sqrt(dim)), LENGTH_EPSILON / dim};
  query_norm_ = {std::vector(shape_.key_dim, 1 / dim), LENGTH_EPSILON / dim};
}

size_t GatedDeltaNet::head_floats() const {
  return size_t(shape_.key_dim) * round_up(shape_.value_dim, COLUMN_TILE);
}

void GatedDeltaNet::check(const Spans& spans, Table projected, Table out) const {
  require(projected.rows == spans.rows && out.rows == spans.rows && out.width == value_width() &&
              projected.width == channels() + value_width() + 2 * shape_.value_heads,
          "a delta rule's inputs or outputs have the wrong shape");
  const auto exists = [&](int slot) { return slot >= 0 && slot < slots_; };
  for (const Span& span : spans.all) {
    require(exists(span.state) && std::all_of(span.trail.begin(), span.trail.end(), exists) &&
                (span.trail.empty() || int(span.trail.size()) >= span.length),
            "a span lacks state slots, or names one that does not exist");
  }
}

void GatedDeltaNet::advance(Runner& runner, const Spans& spans, Table projected, Table out) const {
  check(spans, projected, out);
  const int count = int(spans.all.size());
  const int key_heads = shape_.key_heads, value_heads = shape_.value_heads;
  runner.pool.run(count * key_heads, [&](int task) {
    prepare_key_head(runner.kernels, spans.all[task / key_heads], task % key_heads, projected);
  });
  runner.pool.run(count * value_heads, [&](int task) {
    advance_head(runner, spans.all[task / value_heads], task % value_heads, projected, out);
  });
}

// Convolves one head's channels in place, keeping the inputs that it still needs in a ring.
void GatedDeltaNet::convolve(const Kernels& kernels, const Span& span, int first_channel, int count,
                             Table projected) const {
  const auto history = [&](int slot, int age) {
    const size_t matrices = shape_.value_heads * head_floats();
    return state(slot) + matrices + size_t(age) * channels() + first_channel;
  };
  float ring[MOST_TAPS][MOST_HEAD_DIM];
  for (int tap = 0; tap + 1 < taps_; ++tap) {
    if (span.start == 0) std::fill_n(ring[tap], count, 0.f);
    else std::copy_n(history(span.state, tap), count, ring[tap]);
  }
  for (int token = 0; token < span.length; ++token) {
    float* values = projected[span.first_row + token] + first_channel;
    std::copy_n(values, count, ring[(token + taps_ - 1) % taps_]);
    const float* inputs[MOST_TAPS];
    for (int tap = 0; tap < taps_; ++tap) inputs[tap] = ring[(token + tap) % taps_];
    kernels.convolve(inputs, &shape_.convolution[first_channel], channels(), taps_, count, values);
    if (span.trail.empty() && token + 1 < span.length) continue;
    for (int tap = 1; tap < taps_; ++tap) {
      std::copy_n(inputs[tap], count, history(slot_after(span, token), tap - 1));
    }
  }
}

void GatedDeltaNet::prepare_key_head(const Kernels& kernels, const Span& span, int head,
                                     Table projected) const {
  const int dim = shape_.key_dim;
  int channel = head * dim;
  for (const RMSNorm* norm : {&query_norm_, &key_norm_}) {
    convolve(kernels, span, channel, dim, projected);
    for (int token = 0; token < span.length; ++token) {
      float* values = projected[span.first_row + token] + channel;
      kernels.normalise(values, norm->weights.data(), dim, norm->epsilon, values);
    }
    channel += key_width();
  }
}

void GatedDeltaNet::advance_head(const Runner& runner, const Span& span, int head, Table projected,
                                 Table out) const {
  const Kernels& kernels = runner.kernels;
  const int dim = shape_.value_dim, first = head * dim;
  const int group = shape_.value_heads / shape_.key_heads;
  const int query_at = (shape_.tiled ? head % shape_.key_heads : head / group) * shape_.key_dim;
  const int value_at = 2 * key_width() + first, gate_at = channels() + first;
  const int decay_at = channels() + value_width() + head, beta_at = decay_at + shape_.value_heads;
  const int end_row = span.first_row + span.length;

  convolve(kernels, span, value_at, dim, projected);
  for (int column = 0; column < dim; column += COLUMN_TILE) {
    const size_t tile = head * head_floats() + size_t(column) * shape_.key_dim;
    float* before = state(span.start == 0 ? slot_after(span, 0) : span.state) + tile;
    if (span.start == 0) std::fill_n(before, shape_.key_dim * COLUMN_TILE, 0.f);
    for (int row = span.first_row; row < end_row; ++row) {
      const float* inputs = projected[row];
      const float time_step = softplus(inputs[decay_at] + shape_.time_bias[head]);
      float* after = state(slot_after(span, row - span.first_row)) + tile;
      kernels.delta_step({.before = before,
                          .after = after,
                          .query = inputs + query_at,
                          .key = inputs + key_width() + query_at,
                          .value = inputs + value_at + column,
                          .decay = std::exp(shape_.rates[head] * time_step),
                          .beta = 1 / (1 + std::exp(-inputs[beta_at])),
                          .key_dim = shape_.key_dim,
                          .columns = std::min(COLUMN_TILE, dim - column),
                          .result = out[row] + first + column});
      before = after;
    }
  }
  for (int row = span.first_row; row < end_row; ++row) {
    float* result = out[row] + first;
    runner.normalise(shape_.output_norm, result, result);
    const auto gate = shape_.sigmoid_gate ? kernels.sigmoid_gate : kernels.silu_gate;
    gate(projected[row] + gate_at, result, dim, result);
  }
}

}  // namespace headrace
