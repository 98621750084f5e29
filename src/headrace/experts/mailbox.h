// The memory through which a running GPU graph asks the host for experts. The GPU kernels and the
// host's server both compile this header, so it uses built-in types only.
#pragma once

namespace headrace {

constexpr int MAX_EXPERTS = 1024;  // in one layer
constexpr int MAX_PARTS = 9;       // gate, up and down, each with codes, scales and zero points
constexpr int MAX_ASSISTS = 2048;
constexpr int MAX_GUESSES = 4;
constexpr int PART_ALIGNMENT = 256;  // in a GPU's slot; ALIGNMENT in backends/lowering.py

// One expert applied to one token on the CPU.
struct Assist {
  int expert;
  int input_row;
  int output_row;
};

// The expert that a fetched one replaces on the GPU.
struct Eviction {
  int layer;  // counted in the store's order; negative if the slot was empty
  int expert;
  float log_count;  // of its decayed uses, to base 2
};

// Where the GPU copies the start of a slot before it overwrites it. Null if it need not.
struct Demotion {
  unsigned long long address;
  unsigned long long bytes;
};

// The GPU fills the request and then raises `posted` by one. The host stores the same number in
// `fetched` once every address is valid, and in `assisted` once every output row is written.
// Addresses stay valid until the next request, by which time the demotions are done. After a
// failure the host sets `failed` and still answers, with null addresses.
struct Mailbox {
  alignas(64) unsigned posted;
  int layer;
  int clock;  // tokens so far, for the decay of use counts
  int fetch_count;
  int assist_count;
  int in_prompt;
  int guess_count;
  int sure_guesses;          // so many of the first are worth a read from the disk
  int guesses[MAX_GUESSES];  // experts that the next layer is likely to miss
  int experts[MAX_EXPERTS];
  float heat[MAX_EXPERTS];  // what this request adds to each fetched expert's use count
  Eviction evictions[MAX_EXPERTS];
  Assist assists[MAX_ASSISTS];

  alignas(64) unsigned fetched;
  alignas(64) unsigned assisted;
  alignas(64) unsigned failed;
  alignas(64) unsigned long long addresses[MAX_EXPERTS][MAX_PARTS];  // for the GPU
  unsigned long long guessed[MAX_GUESSES][MAX_PARTS];  // likewise; null unless in RAM already
  Demotion demotions[MAX_EXPERTS];
};

// How the server has the CPU kernels apply experts; passed between modules in a capsule named
// "headrace.ExpertComputer". For each assist i, with the expert's bytes at parts[i], it writes the
// unweighted result of the float16 row inputs[input_row] to the float32 row outputs[output_row].
struct ExpertComputer {
  void* context;
  void (*apply)(void* context, int layer, const Assist* assists, int count,
                const unsigned long long (*parts)[MAX_PARTS], const unsigned short* inputs,
                float* outputs);
};

}  // namespace headrace
