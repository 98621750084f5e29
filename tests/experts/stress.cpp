// Works one store from several threads and a mailbox, for the sanitizers to watch.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <random>

#include "server.h"

using namespace headrace;

namespace {

constexpr int LAYERS = 3, EXPERTS = 16, PARTS = 3, ROUNDS = 400;

uint8_t byte_at(size_t offset) { return uint8_t(offset * 2654435761u >> 13); }

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::abort();
}

std::vector<LayerSource> write_file(const char* path) {
  std::vector<LayerSource> layers;
  size_t offset = 37;
  for (int key = 0; key < LAYERS; ++key) {
    const size_t bytes = 3000 + 2500 * key;
    LayerSource& layer = layers.emplace_back(LayerSource{key, {bytes, bytes, bytes}, {}, {}});
    for (int part = 0; part < EXPERTS * PARTS; ++part, offset += bytes) {
      layer.files.push_back(0);
      layer.offsets.push_back(offset);
    }
  }
  std::ofstream file(path, std::ios::binary);
  for (size_t i = 0; i < offset; ++i) file.put(char(byte_at(i)));
  return layers;
}

template <typename Address>
void check(const LayerSource& layer, int expert, const Address* addresses) {
  for (int part = 0; part < PARTS; ++part) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(addresses[part]);
    for (size_t i = 0; i < layer.part_bytes[part]; i += 61) {
      require(bytes[i] == byte_at(layer.offsets[expert * PARTS + part] + i), "the right bytes");
    }
  }
}

void demote(const LayerSource& layer, int expert, uintptr_t address) {
  for (int part = 0; part < PARTS; ++part) {
    for (size_t i = 0; i < layer.part_bytes[part]; ++i) {
      reinterpret_cast<uint8_t*>(address)[i] = byte_at(layer.offsets[expert * PARTS + part] + i);
    }
    address += round_up(layer.part_bytes[part], PART_ALIGNMENT);
  }
}

std::vector<int> some_experts(std::mt19937& random, int most) {
  std::vector<int> experts(1 + random() % most);
  for (int& expert : experts) expert = int(random() % EXPERTS);
  return experts;
}

void fetch_often(Store& store, const std::vector<LayerSource>& layers, int seed, int most) {
  std::mt19937 random(seed);
  for (int round = 0; round < ROUNDS; ++round) {
    const int layer = int(random() % LAYERS);
    const std::vector<int> experts = some_experts(random, most);
    const std::vector<float> heat(experts.size(), 1);
    const Delivery delivery = random() % 2 ? Delivery::IN_ORDER : Delivery::HITS_FIRST;
    Fetch fetch(store, layer, experts, heat, round, delivery);
    store.prefetch((layer + 1) % LAYERS, some_experts(random, 24));
    while (random() % 16) {  // now and then a fetch is abandoned
      const std::optional<Group> group = fetch.next();
      if (!group) break;
      for (size_t i = 0; i < group->indices.size(); ++i) {
        check(layers[layer], experts[group->indices[i]], &group->addresses[i * PARTS]);
      }
    }
    store.residency(layer);
    store.counters();
  }
}

void check_assists(void* layers, int layer, const Assist* assists, int count,
                   const unsigned long long (*parts)[MAX_PARTS], const unsigned short*, float*) {
  for (int i = 0; i < count; ++i) {
    check(static_cast<LayerSource*>(layers)[layer], assists[i].expert, parts[i]);
  }
}

void post_often(Store& store, std::vector<LayerSource>& layers) {
  auto mailbox = std::make_unique<Mailbox>();
  const ExpertComputer computer = {layers.data(), check_assists};
  MailboxServer server(store, *mailbox, {&computer});
  std::mt19937 random(9);
  Eviction evicted = {-1, 0, 0};
  for (unsigned ticket = 1; ticket <= ROUNDS; ++ticket) {
    const std::vector<int> experts = some_experts(random, 3);
    mailbox->layer = int(random() % LAYERS);
    mailbox->fetch_count = int(experts.size());
    std::copy(experts.begin(), experts.end(), mailbox->experts);
    mailbox->assist_count = int(random() % 2);
    mailbox->assists[0] = {int(random() % EXPERTS), 0, 0};
    // The last expert of the last answer goes back to RAM, and the next layer's are guessed at.
    for (size_t i = 0; i < experts.size(); ++i) mailbox->evictions[i] = {-1, 0, 0};
    mailbox->evictions[0] = evicted;
    mailbox->guess_count = mailbox->sure_guesses = mailbox->layer + 1 < LAYERS;
    mailbox->guesses[0] = int(random() % EXPERTS);
    server.wake();
    __atomic_store_n(&mailbox->posted, ticket, __ATOMIC_RELEASE);
    const unsigned* answer = mailbox->assist_count ? &mailbox->assisted : &mailbox->fetched;
    while (__atomic_load_n(answer, __ATOMIC_ACQUIRE) != ticket) std::this_thread::yield();
    for (size_t i = 0; i < experts.size(); ++i) {
      check(layers[mailbox->layer], experts[i], mailbox->addresses[i]);
    }
    if (!store.mapped()) {
      if (mailbox->guessed[0][0])
        check(layers[mailbox->layer + 1], mailbox->guesses[0], mailbox->guessed[0]);
      if (const auto to = mailbox->demotions[0].address)
        demote(layers[evicted.layer], evicted.expert, to);
      evicted = {mailbox->layer, experts.back(), 0};
    }
    if (ticket % 8 == 0) server.rest();
    server.raise_failure();
  }
}

}  // namespace

int main(int, char** arguments) {
  const char* path = arguments[1];
  std::vector<LayerSource> layers = write_file(path);
  const size_t small = layers.front().shape().slot_size, large = layers.back().shape().slot_size;
  for (const bool map : {false, true}) {
    Store store({path}, layers, {{{small, 6}, {large, 16}}, map, true, 4, 16});
    std::thread first([&] { fetch_often(store, layers, 1, 3); });
    std::thread second([&] { fetch_often(store, layers, 2, 3); });
    post_often(store, layers);
    first.join();
    second.join();
  }

  Store store({path}, layers, {{{large, 3}}, false, true, 4, 16});
  fetch_often(store, layers, 3, 20);
  require(truncate(path, 20000) == 0, "truncating");
  try {
    fetch_often(store, layers, 4, 20);
    require(false, "an error from a short file");
  } catch (const ReadError&) {
    write_file(path);
  }
  fetch_often(store, layers, 5, 20);
}
