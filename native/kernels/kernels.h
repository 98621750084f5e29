// What the operations ask of an instruction-set variant. Every kernel runs on the calling thread,
// and its result does not depend on how the work was divided among threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace {

// backends/cpu/ sizes the buffers and refuses models by these.
constexpr int STRIP_WEIGHTS = 256;
constexpr int UNIT_ROWS = 512;
constexpr int COLUMN_TILE = 32;
constexpr int MOST_SEGMENTS = 16;
constexpr int SEGMENTED_ROWS = 32;
constexpr int MOST_HEAD_DIM = 512;
constexpr int MOST_INDEX_HEADS = 32;
constexpr int MOST_TAPS = 16;

constexpr int PAGE_TOKENS = 64;
constexpr int RUN_WEIGHTS = 32;
constexpr int STRIP_RUNS = STRIP_WEIGHTS / RUN_WEIGHTS;
constexpr int OUTPUT_TILE = 32;  // products are divided at multiples of this many outputs
constexpr int QUERY_ROWS = 32;

// The codes of checkpoint/quant_types.py.
enum class QuantType : int {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q4_1 = 3,
  Q5_0 = 6,
  Q5_1 = 7,
  Q8_0 = 8,
  Q2_K = 10,
  Q3_K = 11,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  IQ2_XXS = 16,
  IQ2_XS = 17,
  IQ3_XXS = 18,
  IQ1_S = 19,
  IQ4_NL = 20,
  IQ3_S = 21,
  IQ2_S = 22,
  IQ4_XS = 23,
  IQ1_M = 29,
  BF16 = 30,
  MXFP4 = 39,
  GGML_NVFP4 = 40,
  Q2_0 = 42,
  FP8 = 43,
  IQ1_XXXS = 66,
  NVFP4 = 1001,
  FP4 = 1002,
  INT4 = 1003,
  INT8 = 1004,
  UINT8 = 1005,
  GPTQ4 = 1006,
  GPTQ8 = 1007,
  AWQ4 = 1008,
  E8M0 = 1009,
};

// A grid of rows of four or eight values (checkpoint/codebooks.py), raised so that none is
// negative.
struct alignas(64) Codebook {
  static constexpr int MOST_ROWS = 2048;

  uint8_t rows[8 * MOST_ROWS];
  // Each row as indices into `levels`: its even values in the low byte, its odd ones in the high.
  uint16_t packed[MOST_ROWS];
  uint8_t levels[16];
};

// Stored weights, at any alignment.
struct Matrix {
  QuantType quant_type;
  int outputs;
  int columns;
  size_t row_bytes;
  const uint8_t* data;
  const Codebook* codebook;  // of an encoding that has one
  const uint8_t* scales;
  QuantType scale_type;
  int tile_rows;
  int tile_columns;
  const uint8_t* zeros;  // the packed zero points of grouped integers; null for none
  bool zeros_less_one;
  float factor;
  const float* bias;  // added to each output by the runner; null for none
};

// 256 inputs rounded to 8 bits, with a scale for every 32. Each sum is already scaled, and
// the order of the codes is the variant's own.
struct alignas(64) Strip {
  int8_t codes[STRIP_WEIGHTS];
  float scales32[STRIP_RUNS];
  float sums32[STRIP_RUNS];
  float scales16[2 * STRIP_RUNS];
  float sums16[2 * STRIP_RUNS];
};

// One token's inputs in both forms, padded with zeros to whole strips, and where its result goes.
struct Row {
  const float* floats;
  const Strip* strips;
  float* output;
};

// rows[i].output[offset + j] = scale * (matrix row j) . (inputs i), or += when accumulating.
struct Product {
  Matrix matrix;
  const Row* rows;
  int count;
  int offset;
  float scale;
  bool accumulate;
};

struct QuantKernels {
  void (*multiply)(const Product& product, int first_output, int end_output);
  void (*expand)(const Matrix& matrix, int row, float* weights);
  bool takes_rounded_inputs;
};

// One key/value head's share of a page: keys as [head_dim][token], then values as
// [token][value_stride], then, when they are 8-bit, a key scale and a value scale per token.
// A latent cache has no keys apart: its values, of head_dim, are also the start of each key.
struct PageLayout {
  int head_dim;
  int value_stride;
  bool eight_bit;
  size_t values_offset;
  size_t scales_offset;
  size_t head_bytes;
  size_t page_bytes;
  int latent_width = 0;  // of a token's value and the rest of its key; 0 for other caches
};

struct Query {
  const float* values;  // already multiplied by the score scale
  int first_position;   // the earliest that it sees
  int position;
  float* result;
  float* log_mass;              // where the log of the softmax's denominator goes, if anywhere
  const float* sink = nullptr;  // a logit that joins that denominator
};

// Queries of one sequence that share a key/value head, against a range of its pages.
struct AttentionTile {
  PageLayout layout;
  const uint8_t* head;  // this head's share of page 0
  const int* pages;
  int first_page;
  int end_page;
  const Query* queries;  // in order of position
  int count;
};

// One token's update of COLUMN_TILE columns of a delta-rule state, stored [key_dim][COLUMN_TILE].
struct DeltaStep {
  const float* before;
  float* after;  // may be `before`
  const float* query;
  const float* key;
  const float* value;
  float decay;
  float beta;
  int key_dim;
  int columns;
  float* result;
};

struct Kernels {
  const char* name;
  // Null for an encoding without kernels.
  const QuantKernels* (*find)(QuantType quant_type);
  void (*round_inputs)(const float* values, int strips, Strip* rounded);
  // What rounding took from a row's first `count` inputs, and up to the end of their run.
  void (*rounding_errors)(const Row& row, int count, float* errors);
  // out = values * weights / sqrt(mean square + epsilon)
  void (*normalise)(const float* values, const float* weights, int count, float epsilon,
                    float* out);
  void (*silu_gate)(const float* gate, const float* values, int count, float* out);
  void (*gelu_gate)(const float* gate, const float* values, int count, float* out);
  void (*sigmoid_gate)(const float* gate, const float* values, int count, float* out);
  void (*add_scaled)(const float* values, float scale, int count, float* sums);
  // The largest value, or NaN if there is one.
  float (*peak)(const float* values, int count);
  // out = exp((values - peak) * scale)
  void (*exponentials)(const float* values, int count, float peak, float scale, float* out);
  void (*to_halves)(const float* values, int count, uint16_t* halves);
  void (*attend)(const AttentionTile& tile);
  // out = silu(sum over taps of inputs[tap] * weights[tap * stride])
  void (*convolve)(const float* const* inputs, const float* weights, size_t stride, int taps,
                   int count, float* out);
  void (*delta_step)(const DeltaStep& step);
};

}  // namespace headrace
