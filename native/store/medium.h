// Where experts' bytes are kept: in slots that reads fill, or in mappings of the files.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "files.h"
#include "pool.h"

namespace headrace {

// Part p of expert e is entry e * part_bytes.size() + p of `files` and `offsets`.
struct LayerSource {
  int key;
  std::vector<size_t> part_bytes;
  std::vector<int> files;
  std::vector<size_t> offsets;

  int parts() const { return int(part_bytes.size()); }
  int experts() const { return int(offsets.size()) / parts(); }
  LayerShape shape() const;
  size_t gpu_slot_bytes() const;
};

struct Sources {
  std::vector<std::unique_ptr<File>> files;
  std::vector<LayerSource> layers;
};

struct Place {
  int layer;  // an index into Sources::layers
  int expert;
  int slot;
  bool demoted = false;  // so its parts lie as in a GPU's slot
};

using Region = std::pair<uintptr_t, size_t>;

class Medium {
 public:
  virtual ~Medium() = default;

  virtual std::vector<Region> regions() const = 0;
  virtual const std::byte* address(Place place, int part) const = 0;
  // Makes one part valid, or throws, and returns the bytes that came from the disk. Many threads
  // call this at once.
  virtual size_t load(Place place, int part) = 0;

  // Loaded bytes can go bad where they are the file's own. `confirm` throws if those of a layer
  // have done so since `watch` returned `mark`.
  virtual unsigned watch() { return 0; }
  virtual void confirm(int /*layer*/, unsigned /*mark*/) const {}
};

std::unique_ptr<Medium> make_slots(const Sources& sources, const std::vector<SlotClass>& classes);
// Null where a file cannot be mapped.
std::unique_ptr<Medium> map_files(const Sources& sources);

}  // namespace headrace
