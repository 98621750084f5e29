// The memory through which a running GPU graph asks the host for experts. The GPU kernels and the
// host's server both compile this header, so it uses built-in types only.
#pragma once

namespace headrace {

constexpr int MAX_EXPERTS = 1024;  // in one layer
constexpr int MAX_PARTS = 9;       // gate, up and down, each with codes, scales and zero points
constexpr int MAX_ASSISTS = 64;

// One expert applied to one token on the CPU.
struct Assist {
  int expert;
  int input_row;
  int output_row;
};

// The GPU fills the request and then raises `posted` by one. The host stores the same number in
// `fetched` once every address is valid, and in `assisted` once every output row is written.
// Addresses stay valid until the next request. After a failure the host sets `failed` and still
// answers, with null addresses.
struct Mailbox {
  alignas(64) unsigned posted;
  int layer;
  int clock;  // tokens so far, for the decay of use counts
  int fetch_count;
  int assist_count;
  int experts[MAX_EXPERTS];
  float heat[MAX_EXPERTS];  // what this request adds to each fetched expert's use count
  Assist assists[MAX_ASSISTS];

  alignas(64) unsigned fetched;
  alignas(64) unsigned assisted;
  alignas(64) unsigned failed;
  alignas(64) unsigned long long addresses[MAX_EXPERTS][MAX_PARTS];  // for the GPU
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
