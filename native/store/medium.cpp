#include "medium.h"

#include <algorithm>
#include <cerrno>
#include <map>
#include <tuple>

#include "mailbox.h"

namespace headrace {
namespace {

constexpr size_t OVERREAD_BYTES = 64;        // that a vector load may take past a part's end
constexpr size_t HUGE_PAGE_BYTES = 2 << 20;  // a file gets these only at a matching address

size_t part_room(size_t bytes) { return round_up(bytes, BLOCK_BYTES) + BLOCK_BYTES; }
size_t gpu_part_room(size_t bytes) { return round_up(bytes, PART_ALIGNMENT); }

struct Range {
  int file;
  size_t offset;
  size_t bytes;

  size_t end() const { return offset + bytes; }
};

Range range_of(const LayerSource& layer, int expert, int part) {
  const int index = expert * layer.parts() + part;
  return {layer.files[index], layer.offsets[index], layer.part_bytes[part]};
}

std::vector<size_t> slot_offsets(const std::vector<SlotClass>& classes) {
  std::vector<size_t> offsets = {0};
  for (const SlotClass& size_class : classes) {
    for (int i = 0; i < size_class.slots; ++i) offsets.push_back(offsets.back() + size_class.size);
  }
  return offsets;
}

class Slots : public Medium {
 public:
  Slots(const Sources& sources, const std::vector<SlotClass>& classes)
      : sources_(sources),
        offsets_(slot_offsets(classes)),
        memory_(offsets_.back() + OVERREAD_BYTES, true) {}

  std::vector<Region> regions() const override {
    return {{uintptr_t(memory_.data()), memory_.size()}};
  }

  const std::byte* address(Place place, int part) const override {
    const Range range = range_of(sources_.layers[place.layer], place.expert, part);
    return room(place, part) + (place.demoted ? 0 : range.offset % BLOCK_BYTES);
  }

  size_t load(Place place, int part) override {
    const Range range = range_of(sources_.layers[place.layer], place.expert, part);
    sources_.files[range.file]->read(room(place, part), range.offset, range.bytes);
    return range.bytes;
  }

 private:
  std::byte* room(Place place, int part) const {
    std::byte* start = memory_.data() + offsets_[place.slot];
    const auto room_of = place.demoted ? gpu_part_room : part_room;
    for (int p = 0; p < part; ++p) start += room_of(sources_.layers[place.layer].part_bytes[p]);
    return start;
  }

  const Sources& sources_;
  std::vector<size_t> offsets_;
  Reservation memory_;
};

bool precedes(const Range& a, const Range& b) {
  return std::tie(a.file, a.offset) < std::tie(b.file, b.offset);
}

// Only the experts' own pages are mapped: the kernel maps cached neighbours of a touched page too,
// and those would count against the budget.
std::vector<Range> runs_of_pages(const Sources& sources) {
  const size_t page = page_bytes();
  std::vector<size_t> sizes;
  for (const auto& file : sources.files) sizes.push_back(file->size());
  std::vector<Range> parts, runs;
  for (const LayerSource& layer : sources.layers) {
    for (int expert = 0; expert < layer.experts(); ++expert) {
      for (int p = 0; p < layer.parts(); ++p) parts.push_back(range_of(layer, expert, p));
    }
  }
  std::sort(parts.begin(), parts.end(), precedes);
  for (const Range& part : parts) {
    const size_t start = round_down(part.offset, page);
    const size_t last =
        std::max(part.end(), std::min(part.end() + OVERREAD_BYTES, sizes[part.file]));
    if (runs.empty() || runs.back().file != part.file || runs.back().end() < start) {
      runs.push_back({part.file, start, 0});
    }
    runs.back().bytes = std::max(runs.back().bytes, round_up(last, page) - runs.back().offset);
  }
  return runs;
}

size_t room_for(const std::vector<Range>& runs) {
  size_t bytes = page_bytes();
  for (const Range& run : runs) bytes += run.bytes + HUGE_PAGE_BYTES;
  return bytes;
}

class Mappings : public Medium {
 public:
  explicit Mappings(const Sources& sources)
      : sources_(sources),
        runs_(runs_of_pages(sources)),
        memory_(room_for(runs_), false),
        guard_(memory_) {
    std::byte* next = memory_.data();
    for (const Range& run : runs_) {
      starts_.push_back(next + (run.offset - uintptr_t(next)) % HUGE_PAGE_BYTES);
      next = starts_.back() + run.bytes + page_bytes();
    }
    for (const LayerSource& layer : sources.layers) {
      std::map<int, size_t>& ends = file_ends_.emplace_back();
      for (size_t i = 0; i < layer.offsets.size(); ++i) {
        size_t& end = ends[layer.files[i]];
        end = std::max(end, layer.offsets[i] + layer.part_bytes[i % layer.parts()]);
      }
    }
  }

  // Returns a file that refused, if any.
  const File* map() {
    const unsigned faults = guard_.faults();
    for (size_t i = 0; i < runs_.size(); ++i) {
      const File& file = *sources_.files[runs_[i].file];
      if (!file.map(starts_[i], runs_[i].offset, runs_[i].bytes)) return &file;
    }
    faults_when_mapped_ = faults;
    return nullptr;
  }

  std::vector<Region> regions() const override {
    std::vector<Region> regions;
    for (size_t i = 0; i < runs_.size(); ++i) {
      regions.emplace_back(uintptr_t(starts_[i]), runs_[i].bytes);
    }
    return regions;
  }

  const std::byte* address(Place place, int part) const override {
    const Range range = range_of(sources_.layers[place.layer], place.expert, part);
    const auto run = std::upper_bound(runs_.begin(), runs_.end(), range, precedes) - 1;
    return starts_[run - runs_.begin()] + (range.offset - run->offset);
  }

  size_t load(Place place, int part) override {
    const Range range = range_of(sources_.layers[place.layer], place.expert, part);
    const std::byte* start = address(place, part);
    const bool cached = in_page_cache(start, range.bytes);
    if (!populate(start, range.bytes)) {
      const File& file = *sources_.files[range.file];
      if (file.size() < range.end()) file.fail_as_short(range.end());
      file.fail(EIO);
    }
    return cached ? 0 : range.bytes;
  }

  unsigned watch() override {
    if (guard_.faults() != faults_when_mapped_) {
      if (const File* refusing = map()) refusing->fail(errno);
    }
    return faults_when_mapped_;
  }

  void confirm(int layer, unsigned mark) const override {
    // A cut within a page raises no fault: the rest of that page just reads as zeros.
    for (const auto& [file, end] : file_ends_[layer]) {
      if (sources_.files[file]->size() < end) sources_.files[file]->fail_as_short(end);
    }
    if (guard_.faults() != mark) sources_.files[file_ends_[layer].begin()->first]->fail(EIO);
  }

 private:
  const Sources& sources_;
  std::vector<Range> runs_;
  Reservation memory_;
  FaultGuard guard_;
  std::vector<std::byte*> starts_;                // of each run
  std::vector<std::map<int, size_t>> file_ends_;  // how long each layer needs its files to be
  unsigned faults_when_mapped_ = 0;
};

}  // namespace

LayerShape LayerSource::shape() const {
  size_t slot_size = 0;
  for (size_t bytes : part_bytes) slot_size += part_room(bytes);
  return {experts(), slot_size};
}

size_t LayerSource::gpu_slot_bytes() const {
  size_t slot_bytes = 0;
  for (size_t bytes : part_bytes) slot_bytes += gpu_part_room(bytes);
  return slot_bytes;
}

std::unique_ptr<Medium> make_slots(const Sources& sources, const std::vector<SlotClass>& classes) {
  return std::make_unique<Slots>(sources, classes);
}

std::unique_ptr<Medium> map_files(const Sources& sources) {
  auto mappings = std::make_unique<Mappings>(sources);
  if (mappings->map()) return nullptr;
  return mappings;
}

}  // namespace headrace
