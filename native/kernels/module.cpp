// headrace.backends.cpu._kernels. Python owns all large memory; _kernels.pyi has the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "assistant.h"
#include "attention.h"
#include "embedding.h"
#include "gated_delta.h"
#include "indexer.h"
#include "latent_attention.h"
#include "matrix.h"
#include "moe.h"
#include "sampler.h"
#include "variants.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace headrace {
namespace {

template <class T, size_t DIMENSIONS>
using Array = nb::ndarray<T, nb::ndim<DIMENSIONS>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;
using Memory = Array<uint8_t, 1>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class A>
auto values(const A& array) {
  return std::span(array.data(), array.size());
}

std::vector<float> copied(const Vector& array) {
  return {array.data(), array.data() + array.size()};
}

Buffer buffer(const Memory& memory) { return {memory.data(), memory.size()}; }

template <class T>
nb::object to_numpy(const std::vector<T>& items) {
  return nb::ndarray<nb::numpy, const T, nb::ndim<1>>(items.data(), {items.size()})
      .cast(nb::rv_policy::copy);
}

void make_matrix(Matrix* self, int quant_type, int outputs, int columns, size_t row_bytes,
                 uintptr_t data, const Codebook* codebook, uintptr_t scales, int scale_type,
                 int tile_rows, int tile_columns, uintptr_t zeros, bool zeros_less_one,
                 float factor, uintptr_t bias) {
  *self = {QuantType(quant_type),
           outputs,
           columns,
           row_bytes,
           reinterpret_cast<const uint8_t*>(data),
           codebook,
           reinterpret_cast<const uint8_t*>(scales),
           QuantType(scale_type),
           tile_rows,
           std::min(tile_columns, columns),
           reinterpret_cast<const uint8_t*>(zeros),
           zeros_less_one,
           factor,
           reinterpret_cast<const float*>(bias)};
  check_matrix(*self);
}

void bind_weights(nb::module_& module) {
  nb::class_<Codebook>(module, "Codebook")
      .def("__init__", [](Codebook* self, const Array<const int8_t, 2>& grid) {
        new (self) Codebook(make_codebook(values(grid), int(grid.shape(1))));
      });
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", make_matrix, "quant_type"_a, "outputs"_a, "columns"_a, "row_bytes"_a,
           "data"_a, "codebook"_a.none(), "scales"_a, "scale_type"_a, "tile_rows"_a,
           "tile_columns"_a, "zeros"_a, "zeros_less_one"_a, "factor"_a, "bias"_a);
  nb::class_<RMSNorm>(module, "RMSNorm")
      .def("__init__", [](RMSNorm* self, Vector weights, float epsilon) {
        new (self) RMSNorm{copied(weights), epsilon};
      });
  nb::enum_<Activation>(module, "Activation")
      .value("SILU", Activation::SILU)
      .value("GELU_TANH", Activation::GELU_TANH)
      .value("SWIGLU_OAI", Activation::SWIGLU_OAI);
  nb::class_<Unit>(module, "Unit").def(nb::init<Matrix, Matrix, Matrix, Activation, bool>());
  nb::class_<Experts>(module, "Experts")
      .def("__init__", [](Experts* self, const Unit& shape, Vector factors, Vector biases) {
        const size_t each = shape.gate.outputs + shape.up.outputs + shape.down.outputs;
        require(!biases.size() || biases.size() == factors.size() / 3 * each,
                "experts lack biases");
        new (self)
            Experts{shape, copied(factors), std::make_shared<std::vector<float>>(copied(biases))};
      });
  nb::class_<Router>(module, "Router")
      .def(nb::init<Matrix, int, bool, bool, std::vector<float>, int, int, std::vector<float>>(),
           "gate"_a, "top_k"_a, "renormalise"_a, "sigmoid"_a, "choice_bias"_a, "groups"_a,
           "chosen_groups"_a, "scales"_a);
  nb::class_<MoE>(module, "MoE")
      .def(nb::init<Router, Experts, std::optional<Unit>, std::optional<Matrix>>(), "router"_a,
           "experts"_a, "shared"_a.none(), "shared_gate"_a.none());
}

void bind_runner(nb::module_& module) {
  const auto make_table = [](Table* self, const Array<float, 2>& array) {
    *self = {array.data(), int(array.shape(0)), int(array.shape(1))};
  };
  nb::class_<Table>(module, "Table")
      .def("__init__", make_table, "array"_a.noconvert(), nb::keep_alive<1, 2>());

  const auto make = [](Runner* self, const std::string& variant, int threads, Memory inputs,
                       Memory unit_inputs, Memory gate_up, Memory router, Memory expert_outputs,
                       Memory partials, Memory remainders) {
    const Workspace workspace{buffer(inputs),    buffer(unit_inputs),    buffer(gate_up),
                              buffer(router),    buffer(expert_outputs), buffer(partials),
                              buffer(remainders)};
    new (self) Runner(variant_named(variant), threads, workspace);
  };
  const auto project = [](Runner& self, Table inputs, const RMSNorm* norm,
                          const std::vector<Matrix>& matrices, Table out, float scale,
                          bool accumulate) {
    self.project(inputs, norm, matrices, out, scale, accumulate);
  };
  const auto rows = [](Runner& self, const Matrix& matrix, int file, int64_t offset,
                       const Array<const int, 1>& ids, Table out) {
    return read_rows(self, matrix, file, offset, values(ids), out);
  };
  const auto draw = [](const Runner& self, const Vector& logits, double temperature, int64_t top_k,
                       double top_p, double min_p, double uniform) {
    return draw_token(self, values(logits), {temperature, top_k, top_p, min_p, uniform});
  };
  nb::class_<Runner>(module, "Runner")
      .def("__init__", make, "variant"_a, "threads"_a, "inputs"_a, "unit_inputs"_a, "gate_up"_a,
           "router"_a, "expert_outputs"_a, "partials"_a, "remainders"_a, nb::keep_alive<1, 4>(),
           nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>(), nb::keep_alive<1, 7>(),
           nb::keep_alive<1, 8>(), nb::keep_alive<1, 9>(), nb::keep_alive<1, 10>())
      .def("project", project, "inputs"_a, "norm"_a.none(), "matrices"_a, "out"_a, "scale"_a,
           "accumulate"_a, WithoutGil())
      .def("mlp", &Runner::mlp, "inputs"_a, "norm"_a.none(), "unit"_a, "out"_a, "scale"_a,
           "accumulate"_a, WithoutGil())
      .def("normalise", nb::overload_cast<Table, const RMSNorm&, Table>(&Runner::normalise),
           WithoutGil())
      .def("add", &Runner::add, WithoutGil())
      .def("read_rows", rows, WithoutGil())
      .def("draw", draw, WithoutGil());
}

void bind_mixers(nb::module_& module) {
  nb::class_<Spans>(module, "Spans")
      .def(nb::init<>())
      .def("add", [](Spans& self, int start, int length, std::vector<int> pages, int state,
                     std::vector<int> trail, std::vector<int> rotary) {
        require(start >= 0 && length > 0, "a span is empty");
        require(rotary.empty() || rotary.size() == 3 * size_t(length), "a span lacks positions");
        self.all.push_back({start, length, std::move(pages), state, std::move(trail), self.rows,
                            std::move(rotary)});
        self.rows += length;
      });

  nb::class_<RoPE>(module, "RoPE")
      .def(nb::init<std::vector<double>, bool, float, std::vector<int>>());

  const auto make_attention =
      [](Attention* self, int heads, int kv_heads, int head_dim, float score_scale,
         const RoPE& rope, std::optional<RMSNorm> query_norm, std::optional<RMSNorm> key_norm,
         bool gated, int window, int ring_pages, bool normalises_values, std::vector<float> sinks,
         bool appends, bool eight_bit, Memory pages) {
        new (self) Attention({heads, kv_heads, head_dim, score_scale, rope, query_norm, key_norm,
                              gated, window, ring_pages, normalises_values, sinks, appends},
                             eight_bit, buffer(pages));
      };
  nb::class_<Attention>(module, "Attention")
      .def("__init__", make_attention, "heads"_a, "kv_heads"_a, "head_dim"_a, "score_scale"_a,
           "rope"_a, "query_norm"_a.none(), "key_norm"_a.none(), "gated"_a, "window"_a,
           "ring_pages"_a, "normalises_values"_a, "sinks"_a, "appends"_a, "eight_bit"_a, "pages"_a)
      .def("run", &Attention::attend, WithoutGil())
      .def("run_sparse", &Attention::attend_blocks, WithoutGil());

  const auto make_delta_rule = [](GatedDeltaNet* self, int key_heads, int value_heads, int key_dim,
                                  int value_dim, Vector convolution, Vector rates, Vector time_bias,
                                  const RMSNorm& output_norm, bool tiled, bool sigmoid_gate,
                                  Memory states, int slots) {
    new (self) GatedDeltaNet({key_heads, value_heads, key_dim, value_dim, copied(convolution),
                              copied(rates), copied(time_bias), output_norm, tiled, sigmoid_gate},
                             buffer(states), slots);
  };
  nb::class_<GatedDeltaNet>(module, "GatedDeltaNet")
      .def("__init__", make_delta_rule, "key_heads"_a, "value_heads"_a, "key_dim"_a, "value_dim"_a,
           "convolution"_a, "rates"_a, "time_bias"_a, "output_norm"_a, "tiled"_a, "sigmoid_gate"_a,
           "states"_a, "slots"_a)
      .def("run", &GatedDeltaNet::advance, WithoutGil());
}

void bind_latent_attention(nb::module_& module) {
  nb::class_<HeadMatrices>(module, "HeadMatrices").def(nb::init<Matrix, int, int, int, bool>());
  const auto make = [](LatentAttention* self, const HeadMatrices& absorb,
                       const HeadMatrices& expand, const RMSNorm& norm, const RoPE& rope,
                       float score_scale, bool eight_bit, Memory pages) {
    new (self) LatentAttention({absorb, expand, norm, rope, score_scale}, eight_bit, buffer(pages));
  };
  nb::class_<LatentAttention>(module, "LatentAttention")
      .def("__init__", make, "absorb"_a, "expand"_a, "norm"_a, "rope"_a, "score_scale"_a,
           "eight_bit"_a, "pages"_a)
      .def("run", &LatentAttention::attend, WithoutGil());
}

void bind_indexer(nb::module_& module) {
  const auto make = [](Indexer* self, int heads, int block, int top_blocks, const RoPE& rope,
                       const RMSNorm& query_norm, const RMSNorm& key_norm, Memory pages) {
    new (self) Indexer({heads, block, top_blocks, rope, query_norm, key_norm}, buffer(pages));
  };
  nb::class_<Indexer>(module, "Indexer")
      .def("__init__", make, "heads"_a, "block"_a, "top_blocks"_a, "rope"_a, "query_norm"_a,
           "key_norm"_a, "pages"_a)
      .def("run", &Indexer::choose, WithoutGil());
}

void bind_experts(nb::module_& module) {
  const auto route = [](Dispatch& self, const MoE& moe, Table hidden, const RMSNorm* norm,
                        Table router_inputs, const RMSNorm* router_norm, const Vector& row_heat) {
    {
      nb::gil_scoped_release released;
      self.route(moe, {hidden, norm}, {router_inputs, router_norm}, values(row_heat));
    }
    return nb::make_tuple(to_numpy(self.experts()), to_numpy(self.heat()));
  };
  const auto guess = [](Dispatch& self, const MoE& moe, Table hidden, const RMSNorm* norm) {
    std::vector<int> experts;
    {
      nb::gil_scoped_release released;
      experts = self.guess(moe, {hidden, norm});
    }
    return to_numpy(experts);
  };
  const auto apply = [](Dispatch& self, const Array<const int, 1>& indices,
                        const Array<const uint64_t, 2>& addresses) {
    self.apply(values(indices), values(addresses));
  };
  nb::class_<Dispatch>(module, "Dispatch")
      .def(nb::init<Runner&>(), nb::keep_alive<1, 2>())
      .def("route", route, "moe"_a, "inputs"_a, "norm"_a.none(), "router_inputs"_a,
           "router_norm"_a.none(), "row_heat"_a)
      .def("guess", guess, "moe"_a, "inputs"_a, "norm"_a.none())
      .def("apply_shared", &Dispatch::apply_shared, WithoutGil())
      .def("apply", apply, WithoutGil())
      .def("add_to", &Dispatch::add_to, WithoutGil());

  nb::class_<Assistant>(module, "Assistant")
      .def(nb::init<Runner&, std::map<int, Experts>, int>(), nb::keep_alive<1, 2>())
      .def("capsule",
           [](Assistant& self) { return nb::capsule(self.computer(), "headrace.ExpertComputer"); });
}

}  // namespace
}  // namespace headrace

NB_MODULE(_kernels, module) {
  using namespace headrace;
  // A backend that is still open when the interpreter exits is no fault.
  nb::set_leak_warnings(false);
  module.attr("ASSISTANT_ROWS") = Assistant::ROWS;
  module.attr("COLUMN_TILE") = COLUMN_TILE;
  module.attr("MOST_HEAD_DIM") = MOST_HEAD_DIM;
  module.attr("MOST_INDEX_HEADS") = MOST_INDEX_HEADS;
  module.attr("MOST_SEGMENTS") = MOST_SEGMENTS;
  module.attr("MOST_TAPS") = MOST_TAPS;
  module.attr("SEGMENTED_ROWS") = SEGMENTED_ROWS;
  module.attr("STRIP_WEIGHTS") = STRIP_WEIGHTS;
  module.attr("UNIT_ROWS") = UNIT_ROWS;
  module.attr("ROUNDED_STRIP_BYTES") = sizeof(Strip);
  module.def("variants", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_variants()) names.push_back(kernels->name);
    return names;
  });
  bind_weights(module);
  bind_runner(module);
  bind_mixers(module);
  bind_latent_attention(module);
  bind_indexer(module);
  bind_experts(module);
}
