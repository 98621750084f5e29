// Types and scalar helpers under every instruction set. LANES is the width of `Floats`.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define FLATTENED \
  __attribute__((flatten, noinline))  // lambdas too must be inlined, for constants to fold
#ifdef __SANITIZE_ADDRESS__
#define UNROLLED  // with a check at every access, the copies take many minutes to compile
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

// Each variant compiles this code with its own instructions, so none of it may be linked across.
namespace headrace {
namespace {

#if defined(HEADRACE_AVX512)
constexpr int LANES = 16;
#elif defined(HEADRACE_AVX2)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));

// Shuffles are cheap only within 16 bytes, so codes are unpacked in pieces of that size.
constexpr int PIECES = LANES / 4;
typedef uint8_t Piece __attribute__((vector_size(16)));
typedef uint16_t EightShorts __attribute__((vector_size(16)));
typedef uint64_t TwoOctets __attribute__((vector_size(16)));
typedef uint32_t EightWords __attribute__((vector_size(32)));

// A strip is four bands of 64 weights, and a band is four groups of 16. Each piece of a vector
// works on a band of its own, so a part of a strip is PIECES bands, with a vector for each group.
constexpr int PARTS = 4 / PIECES;

struct Part {
  Bytes groups[4];
};

// Where a weight or an input lies among a strip's parts.
constexpr unsigned place_of(unsigned index) {
  const unsigned band = index / 64, group = index / 16 % 4;
  return ((band / PIECES * 4 + group) * PIECES + band % PIECES) * 16 + index % 16;
}

// Two vectors used as one of twice the width.
template <class V>
struct Pair {
  V low, high;
};

#define PAIR_OPERATOR(OP)                                   \
  template <class V>                                        \
  ALWAYS_INLINE Pair<V> operator OP(Pair<V> a, Pair<V> b) { \
    return {a.low OP b.low, a.high OP b.high};              \
  }                                                         \
  template <class V>                                        \
  ALWAYS_INLINE Pair<V> operator OP(Pair<V> a, float b) {   \
    return {a.low OP b, a.high OP b};                       \
  }
PAIR_OPERATOR(+)
PAIR_OPERATOR(-)
PAIR_OPERATOR(*)
#undef PAIR_OPERATOR

enum class Half : uint16_t {};
enum class Brain : uint16_t {};
enum class Quarter : uint8_t {};  // FP8 E4M3, read as 1/256 of its value
constexpr float QUARTER_SCALE = 256;

template <class T>
ALWAYS_INLINE T read(const void* at) {
  T value;
  // Copied as a whole, a Pair would pass through memory.
  if constexpr (requires { value.low; }) {
    using Side = decltype(value.low);
    value = {read<Side>(at), read<Side>(static_cast<const uint8_t*>(at) + sizeof(Side))};
  } else {
    std::memcpy(&value, at, sizeof value);
  }
  return value;
}

template <class T>
ALWAYS_INLINE void write(void* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

template <class T>
constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }

constexpr uint64_t each_byte(uint8_t value) { return value * uint64_t{0x0101010101010101}; }

constexpr uint64_t OWN_BITS = 0x8040201008040201;  // bit i of byte i

template <class V>
using Element = std::remove_cvref_t<decltype(V{}[0])>;

// The vector of element_of(0), element_of(1) and so on.
template <class V, class ElementOf>
ALWAYS_INLINE V vector_of(ElementOf element_of) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return V{Element<V>(element_of(int(I)))...};
  }(std::make_index_sequence<sizeof(V) / sizeof(Element<V>)>());
}

// Elements of two vectors, which are numbered as one.
template <auto INDEX_OF, class V>
ALWAYS_INLINE V permute(V a, V b) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return __builtin_shufflevector(a, b, INDEX_OF(int(I))...);
  }(std::make_index_sequence<sizeof(V) / sizeof(Element<V>)>());
}

// In each piece, a T of `a` and a T of `b` in turn: the pieces' first halves, then their second.
template <class T, class V>
ALWAYS_INLINE Pair<V> interleave(V a, V b) {
  typedef T Units __attribute__((vector_size(sizeof(V))));
  constexpr int EACH = 16 / sizeof(T), ALL = sizeof(V) / sizeof(T);
  constexpr auto low = [](int i) { return i / EACH * EACH + i % EACH / 2 + i % 2 * ALL; };
  constexpr auto high = [](int i) { return i / EACH * EACH + (EACH + i % EACH) / 2 + i % 2 * ALL; };
  return {V(permute<low>(Units(a), Units(b))), V(permute<high>(Units(a), Units(b)))};
}

// In each piece, the even words of `a` and then those of `b`; and the same of the odd words.
template <class V>
ALWAYS_INLINE Pair<V> deinterleave(V a, V b) {
  constexpr auto even = [](int i) { return i / 4 * 4 + i % 2 * 2 + i / 2 % 2 * LANES; };
  constexpr auto odd = [](int i) { return i / 4 * 4 + i % 2 * 2 + i / 2 % 2 * LANES + 1; };
  return {V(permute<even>(Floats(a), Floats(b))), V(permute<odd>(Floats(a), Floats(b)))};
}

// Transposes the 4 x 4 words that each piece has in four vectors.
ALWAYS_INLINE void transpose_pieces(const Bytes (&rows)[4], uint8_t* to, size_t stride) {
  const auto early = interleave<uint32_t>(rows[0], rows[1]);
  const auto late = interleave<uint32_t>(rows[2], rows[3]);
  const auto low = interleave<uint64_t>(early.low, late.low);
  const auto high = interleave<uint64_t>(early.high, late.high);
  write(to, low.low);
  write(to + stride, low.high);
  write(to + 2 * stride, high.low);
  write(to + 3 * stride, high.high);
}

}  // namespace
}  // namespace headrace
