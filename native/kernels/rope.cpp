#include "rope.h"

#include <cmath>

#include "runner.h"

namespace headrace {

RoPE::RoPE(std::vector<double> frequencies, bool interleaved, float gain, std::vector<int> axes)
    : frequencies(std::move(frequencies)),
      interleaved(interleaved),
      gain(gain),
      axes(std::move(axes)) {
  this->axes.resize(dim() / 2);
  require(dim() <= MOST_HEAD_DIM, "a head has too many rotary pairs");
  require(std::ranges::all_of(this->axes, [](int axis) { return axis >= 0 && axis < 3; }),
          "a rotary pair has no such axis");
}

Rotation::Rotation(const RoPE& rope, const Positions& positions) : rope_(rope) {
  for (int i = 0; i < rope.dim() / 2; ++i) {
    const double angle = positions[rope.axes[i]] * rope.frequencies[i];
    cosines_[i] = rope.gain * float(std::cos(angle));
    sines_[i] = rope.gain * float(std::sin(angle));
  }
}

void Rotation::apply(float* head) const {
  const int pairs = rope_.dim() / 2;
  const int step = rope_.interleaved ? 2 : 1, apart = rope_.interleaved ? 1 : pairs;
  for (int i = 0; i < pairs; ++i) {
    const float x = head[i * step], y = head[i * step + apart];
    head[i * step] = x * cosines_[i] - y * sines_[i];
    head[i * step + apart] = x * sines_[i] + y * cosines_[i];
  }
}

}  // namespace headrace
