#include "sampler.h"

#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <functional>

namespace headrace {
namespace {

// Whole blocks whose peak is too low are passed over at vector speed.
constexpr size_t BLOCK = 256;

template <class Visit>
void visit_from(const Kernels& kernels, std::span<const float> values, const float& floor,
                Visit visit) {
  for (size_t first = 0; first < values.size(); first += BLOCK) {
    const size_t end = std::min(values.size(), first + BLOCK);
    if (kernels.peak(&values[first], int(end - first)) < floor) continue;
    for (size_t i = first; i < end; ++i) {
      if (values[i] >= floor) visit(int(i));
    }
  }
}

float kth_largest(const Kernels& kernels, std::span<const float> values, std::span<float> heap) {
  std::fill(heap.begin(), heap.end(), -INFINITY);
  visit_from(kernels, values, heap.front(), [&](int i) {
    std::pop_heap(heap.begin(), heap.end(), std::greater());
    heap.back() = values[i];
    std::push_heap(heap.begin(), heap.end(), std::greater());
  });
  return heap.front();
}

// The mass at which the running sum from the largest down reaches `share` of the whole. Masses
// order as their bits do, so it is found a few bits at a time, without sorting.
float nucleus_floor(std::span<const float> masses, double share) {
  constexpr int DIGIT_BITS = 10, DIGITS = 1 << DIGIT_BITS;
  uint32_t found = 0;
  double wanted = 0;
  // No mass exceeds 1, so only 30 bits can be set.
  for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    std::array<double, DIGITS> sums{};
    for (const float mass : masses) {
      const uint32_t digits = std::bit_cast<uint32_t>(mass) >> shift;
      if (digits >> DIGIT_BITS == found) sums[digits % DIGITS] += mass;
    }
    if (shift == 2 * DIGIT_BITS) {
      for (const double sum : sums) wanted += sum * share;
    }
    int digit = DIGITS - 1;
    const int lowest =
        int(std::ranges::find_if(sums, [](double sum) { return sum > 0; }) - &sums[0]);
    for (; digit > lowest && (sums[digit] == 0 || sums[digit] < wanted); --digit) {
      wanted -= sums[digit];
    }
    found = found << DIGIT_BITS | digit;
  }
  return std::bit_cast<float>(found);
}

}  // namespace

int draw_token(const Runner& runner, std::span<const float> logits, const SamplingMetadata& draw) {
  const Kernels& kernels = runner.kernels;
  const float peak = kernels.peak(logits.data(), int(logits.size()));
  if (!std::isfinite(peak)) return NOT_FINITE;
  if (draw.temperature == 0) {
    int best = int(logits.size());
    visit_from(kernels, logits, peak, [&](int id) { best = std::min(best, id); });
    return best;
  }

  std::span masses(runner.workspace.router.as<float>(2 * logits.size()), logits.size());
  int* ids = nullptr;  // of the masses, once they are not the whole vocabulary's
  const float* kept_logits = logits.data();
  if (draw.top_k > 0 && size_t(draw.top_k) < logits.size()) {
    const float floor = kth_largest(kernels, logits, masses.first(draw.top_k));
    ids = reinterpret_cast<int*>(masses.data() + masses.size());
    size_t kept = 0;
    visit_from(kernels, logits, floor, [&](int id) {
      masses[kept] = logits[id];
      ids[kept++] = id;
    });
    masses = masses.first(kept);
    kept_logits = masses.data();
  }
  const float sharpness = float(std::clamp<double>(1 / draw.temperature, FLT_MIN, FLT_MAX));
  kernels.exponentials(kept_logits, int(masses.size()), peak, sharpness, masses.data());

  float least = float(std::clamp<double>(draw.min_p, FLT_MIN, 1));
  if (draw.top_p < 1) least = std::max(least, nucleus_floor(masses, draw.top_p));
  double total = 0, running = 0;
  visit_from(kernels, masses, least, [&](int i) { total += masses[i]; });
  int drawn = 0;
  visit_from(kernels, masses, least, [&](int i) {
    if (running <= draw.uniform * total) drawn = i;
    running += masses[i];
  });
  return ids ? ids[drawn] : drawn;
}

}  // namespace headrace
