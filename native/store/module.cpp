// headrace.experts._store. Its types are declared in _store.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "replay.h"
#include "server.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace headrace;

namespace {

template <typename T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ClassPairs = std::vector<std::pair<size_t, int>>;
using ShapePairs = std::vector<std::pair<int, size_t>>;
using Pin = std::tuple<uintptr_t, size_t, uintptr_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <typename T>
std::span<const T> span_of(const Vector<T>& array) {
  return {array.data(), array.size()};
}

template <typename T>
nb::object to_numpy(std::vector<T> values, std::initializer_list<size_t> shape) {
  return nb::ndarray<nb::numpy, T>(values.data(), shape).cast();  // without an owner, it copies
}

template <typename Struct, typename Pair>
std::vector<Struct> from_pairs(const std::vector<Pair>& pairs) {
  std::vector<Struct> structs;
  for (const auto& [first, second] : pairs) structs.push_back({first, second});
  return structs;
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ReadError& error) {
    nb::object type = nb::module_::import_("headrace.errors").attr("InferenceError");
    PyErr_SetObject(type.ptr(), nb::steal(PyUnicode_DecodeFSDefault(error.what())).ptr());
  }
}

void bind_store(nb::module_& module) {
  nb::class_<LayerSource>(module, "LayerSource")
      .def(nb::init<int, std::vector<size_t>, std::vector<int>, std::vector<size_t>>(), "key"_a,
           "part_bytes"_a, "files"_a, "offsets"_a);

  nb::class_<Fetch>(module, "Fetch")
      .def("__iter__", [](nb::handle self) { return self; })
      .def("__next__", [](Fetch& fetch) -> nb::object {
        std::optional<Group> group;
        {
          nb::gil_scoped_release released;
          group = fetch.next();
        }
        if (!group) {
          // Every layer of every step ends here, and a C++ exception takes tens of microseconds.
          PyErr_SetNone(PyExc_StopIteration);
          return {};
        }
        const size_t count = group->indices.size();
        return nb::make_tuple(
            to_numpy(std::move(group->indices), {count}),
            to_numpy(std::move(group->addresses), {count, size_t(fetch.parts())}));
      });

  nb::class_<Store>(module, "Store")
      .def(
          "__init__",
          [](Store* store, const std::vector<nb::bytes>& paths, std::vector<LayerSource> layers,
             const ClassPairs& classes, bool map, bool direct, int queue_depth, double half_life) {
            std::vector<std::string> names;
            for (const nb::bytes& path : paths) names.emplace_back(path.c_str(), path.size());
            new (store)
                Store(names, std::move(layers),
                      {from_pairs<SlotClass>(classes), map, direct, queue_depth, half_life});
          },
          "paths"_a, "layers"_a, "classes"_a, "map"_a, "direct"_a, "queue_depth"_a, "half_life"_a)
      .def(
          "fetch",
          [](Store& store, int layer, Vector<int> experts, Vector<float> heat, int64_t clock,
             bool in_order) {
            return new Fetch(store, layer, span_of(experts), span_of(heat), clock,
                             in_order ? Delivery::IN_ORDER : Delivery::HITS_FIRST);
          },
          nb::keep_alive<0, 1>())
      .def("prefetch", [](Store& store, int layer,
                          Vector<int> experts) { store.prefetch(layer, span_of(experts)); })
      .def("addresses",
           [](Store& store, int layer) {
             const std::vector<uint64_t> addresses = store.addresses(layer);
             const size_t parts = store.parts(layer);
             return to_numpy(addresses, {addresses.size() / parts, parts});
           })
      .def("residency",
           [](Store& store, int layer) {
             const std::vector<uint8_t> tiers = store.residency(layer);
             return to_numpy(tiers, {tiers.size()});
           })
      .def("counters",
           [](Store& store) {
             const Counters counters = store.counters();
             return std::tuple(counters.hits, counters.reads, counters.bytes);
           })
      .def("seconds",
           [](Store& store) {
             const Counters counters = store.counters();
             return std::pair(counters.reading.count(), counters.waiting.count());
           })
      .def("set_counts",
           [](Store& store, int layer, Vector<int> experts, Vector<double> counts, int64_t clock) {
             store.set_counts(layer, span_of(experts), span_of(counts), clock);
           })
      .def("set_floors", [](Store& store, int layer,
                            Vector<double> floors) { store.set_floors(layer, span_of(floors)); })
      .def("forget_demoted", &Store::forget_demoted)
      .def("assume_resident", &Store::assume_resident)
      .def("mapped", &Store::mapped)
      .def("direct", &Store::direct)
      .def("wave", &Store::wave)
      .def("regions", &Store::regions)
      .def("close", &Store::close, WithoutGil());
}

void bind_server(nb::module_& module) {
  module.attr("MAILBOX_BYTES") = sizeof(Mailbox);
  module.attr("ON_GPU") = ON_GPU;
  nb::class_<Lease>(module, "Lease")
      .def("hold",
           [](Lease& lease, int layer, int expert) {
             std::array<unsigned long long, MAX_PARTS> addresses = {};
             lease.hold(layer, expert, addresses.data());
             return addresses;
           })
      .def("demote",
           [](Lease& lease, int layer, int expert) {
             const Demotion demotion = lease.demote(layer, expert);
             return std::pair(demotion.address, demotion.bytes);
           })
      .def("end", &Lease::end);

  nb::class_<MailboxServer>(module, "MailboxServer")
      .def(
          "__init__",
          [](MailboxServer* server, Store& store, uintptr_t mailbox, nb::handle capsule,
             uintptr_t inputs, uintptr_t outputs, const std::vector<Pin>& pins, Pin bounce) {
            if (!mailbox || mailbox % alignof(Mailbox)) throw nb::value_error("misaligned mailbox");
            Assistant assistant = {nullptr, reinterpret_cast<const unsigned short*>(inputs),
                                   reinterpret_cast<float*>(outputs)};
            if (!capsule.is_none()) {
              assistant.computer = static_cast<const ExpertComputer*>(
                  PyCapsule_GetPointer(capsule.ptr(), "headrace.ExpertComputer"));
              if (!assistant.computer) throw nb::python_error();
            }
            auto range_of = [](const Pin& pin) {
              return PinnedRange{std::get<0>(pin), std::get<1>(pin), std::get<2>(pin)};
            };
            std::vector<PinnedRange> ranges;
            for (const Pin& pin : pins) ranges.push_back(range_of(pin));
            new (server) MailboxServer(store, *reinterpret_cast<Mailbox*>(mailbox), assistant,
                                       {std::move(ranges), range_of(bounce)});
          },
          "store"_a, "mailbox"_a, "computer"_a.none(), "inputs"_a, "outputs"_a, "pinned"_a,
          "bounce"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>())
      .def(
          "lease",
          [](MailboxServer& server, int reserve) {
            return new Lease(server.store(), server.pinned(), reserve);
          },
          nb::keep_alive<0, 1>())
      .def("wake", &MailboxServer::wake)
      .def("rest", &MailboxServer::rest)
      .def("raise_failure", &MailboxServer::raise_failure)
      .def("abandon", &MailboxServer::abandon)
      .def("close", &MailboxServer::close, WithoutGil());
}

void bind_replay(nb::module_& module) {
  nb::enum_<Policy>(module, "Policy")
      .value("FADING_COUNTS", Policy::FADING_COUNTS)
      .value("LEAST_RECENT", Policy::LEAST_RECENT)
      .value("CLAIRVOYANT", Policy::CLAIRVOYANT);
  module.def("replay", [](Vector<int> layers, Vector<int64_t> clocks, Vector<int64_t> starts,
                          Vector<int> experts, Vector<float> heat, const ShapePairs& shapes,
                          const ClassPairs& classes, Policy policy, double half_life) {
    const Recording recording = {span_of(layers), span_of(clocks), span_of(starts),
                                 span_of(experts), span_of(heat)};
    return to_numpy(replay(recording, from_pairs<LayerShape>(shapes),
                           from_pairs<SlotClass>(classes), policy, half_life),
                    {layers.size()});
  });
}

}  // namespace

NB_MODULE(_store, module) {
  nb::register_exception_translator(translate);
  bind_store(module);
  bind_server(module);
  bind_replay(module);
}
