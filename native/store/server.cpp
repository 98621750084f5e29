#include "server.h"

#include <algorithm>
#include <cmath>

namespace headrace {
namespace {

constexpr unsigned MOST_ABANDONED = 1 << 16;  // tickets at once; their numbers wrap around

unsigned read_flag(const unsigned& flag) { return __atomic_load_n(&flag, __ATOMIC_ACQUIRE); }
void write_flag(unsigned& flag, unsigned value) {
  __atomic_store_n(&flag, value, __ATOMIC_RELEASE);
}

// Mostly a hint to the core. Now and then a yield, for a machine with no core to spare.
void relax(unsigned spins) {
  if (spins % 4096 == 0) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

MailboxServer::MailboxServer(Store& store, Mailbox& mailbox, Assistant assistant,
                             PinnedMemory pinned)
    : store_(store),
      mailbox_(mailbox),
      assistant_(assistant),
      pinned_(std::move(pinned)),
      thread_([this] { watch(); }) {}

void MailboxServer::close() {
  set_mode(Mode::CLOSED);
  if (thread_.joinable()) thread_.join();
  fetch_.reset();
  lease_.reset();
}

void MailboxServer::raise_failure() {
  std::lock_guard lock(mutex_);
  if (failure_.empty()) return;
  if (mode_ != Mode::CLOSED) write_flag(mailbox_.failed, 0);
  throw ReadError(std::exchange(failure_, {}));
}

void MailboxServer::abandon() {
  std::lock_guard lock(mutex_);
  abandoned_ = read_flag(mailbox_.posted);
  failure_.clear();
  write_flag(mailbox_.failed, 0);
}

void MailboxServer::set_mode(Mode mode) {
  std::lock_guard lock(mutex_);
  if (mode_ != Mode::CLOSED) mode_ = mode;
  mode_changed_.notify_one();
}

void MailboxServer::watch() {
  for (unsigned spins = 1; mode_ != Mode::CLOSED; ++spins) {
    if (mode_ == Mode::RESTING) {
      std::unique_lock lock(mutex_);
      mode_changed_.wait(lock, [&] { return mode_ != Mode::RESTING; });
    } else if (const unsigned ticket = read_flag(mailbox_.posted);
               ticket != read_flag(mailbox_.assisted)) {
      try {
        serve(ticket);
      } catch (const std::exception& failure) {
        fail(ticket, failure.what());
      }
    } else {
      relax(spins);
    }
  }
}

// Once it has all it waits for, the GPU may write its next request. So nothing is read from the
// mailbox after that, and `fetched` is published ahead of the assists only while some remain.
void MailboxServer::serve(unsigned ticket) {
  start_fetch();
  const int parts = fetch_->parts();
  int missing = fetch_count_;
  if (missing == 0 && !assist_indices_.empty()) answer(ticket);
  while (const std::optional<Group> group = fetch_->next()) {
    for (size_t i = 0; i < group->indices.size(); ++i) {
      if (group->indices[i] >= fetch_count_) continue;
      for (int part = 0; part < parts; ++part) {
        mailbox_.addresses[group->indices[i]][part] =
            pinned_.reach(group->addresses[i * parts + part], fetch_->part_bytes(part));
      }
      if (--missing == 0 && !assist_indices_.empty()) answer(ticket);
    }
    apply_assists(*group);
  }
  if (assist_indices_.empty()) answer(ticket);
  write_flag(mailbox_.assisted, ticket);
}

void MailboxServer::start_fetch() {
  fetch_.reset();
  if (lease_) lease_->commit();
  assist_indices_.clear();
  pinned_.start_request();
  const unsigned fetches = mailbox_.fetch_count, assists = mailbox_.assist_count;
  if (fetches > MAX_EXPERTS || assists > (assistant_.computer ? MAX_ASSISTS : 0)) {
    throw std::invalid_argument("the GPU posted a malformed request for experts");
  }
  layer_ = mailbox_.layer, fetch_count_ = int(fetches);
  assists_.assign(mailbox_.assists, mailbox_.assists + assists);
  experts_.assign(mailbox_.experts, mailbox_.experts + fetches);
  heat_.assign(mailbox_.heat, mailbox_.heat + fetches);
  for (const Assist& assist : assists_) {
    // From the end, since an expert's assists come together.
    const auto known = std::find(experts_.rbegin(), experts_.rend(), assist.expert);
    const size_t index = known == experts_.rend() ? experts_.size() : experts_.rend() - known - 1;
    if (index == experts_.size()) {
      experts_.push_back(assist.expert);
      heat_.push_back(0);
    }
    heat_[index] += 1;
    assist_indices_.push_back(int(index));
  }
  fetch_.emplace(store_, layer_, experts_, heat_, mailbox_.clock, Delivery::TOGETHER,
                 mailbox_.in_prompt);
  lease_.reset();  // only now, so that a right guess stays where the GPU began to copy it from
}

void MailboxServer::answer(unsigned ticket) {
  if (!store_.mapped()) {
    lease_.emplace(store_, pinned_, 0);
    std::unique_lock lock(mutex_);
    const bool has_room = !is_abandoned(ticket) && fetch_->has_all_slots();
    lock.unlock();
    locate_guesses(has_room);
    demote(has_room);
  }
  write_flag(mailbox_.fetched, ticket);
}

void MailboxServer::demote(bool has_room) {
  std::fill_n(mailbox_.demotions, fetch_count_, Demotion{});
  if (!pinned_.is_whole()) return;
  const std::vector<double> on_gpu(fetch_count_, ON_GPU);
  store_.set_counts(layer_, std::span(experts_).first(fetch_count_), on_gpu, mailbox_.clock);
  // All the counts first, or one evicted expert could take the slot of another.
  const std::vector evictions(mailbox_.evictions, mailbox_.evictions + fetch_count_);
  for (const auto& [layer, expert, log_count] : evictions) {
    const double count = std::exp2(double(log_count));
    if (layer >= 0)
      store_.set_counts(store_.key_at(layer), {&expert, 1}, {&count, 1}, mailbox_.clock);
  }
  for (int i = 0; has_room && i < fetch_count_; ++i) {
    if (evictions[i].layer < 0) continue;
    mailbox_.demotions[i] = lease_->demote(store_.key_at(evictions[i].layer), evictions[i].expert);
  }
}

void MailboxServer::locate_guesses(bool has_room) {
  for (auto& row : mailbox_.guessed) std::fill_n(row, MAX_PARTS, 0);
  const int count = has_room ? std::clamp(mailbox_.guess_count, 0, MAX_GUESSES) : 0;
  if (count == 0) return;
  const int next = store_.key_after(layer_);
  std::vector<int> to_read;
  for (int i = 0; i < count; ++i) {
    const int expert = mailbox_.guesses[i];
    if (!lease_->hold(next, expert, mailbox_.guessed[i]) && i < mailbox_.sure_guesses) {
      to_read.push_back(expert);
    }
  }
  store_.prefetch(next, to_read);
}

void MailboxServer::apply_assists(const Group& group) {
  if (assists_.empty()) return;
  const int parts = fetch_->parts();
  std::vector<const uint64_t*> addresses(experts_.size());
  for (size_t i = 0; i < group.indices.size(); ++i) {
    addresses[group.indices[i]] = &group.addresses[i * parts];
  }
  std::vector<Assist> ready;
  const auto rows = std::make_unique<unsigned long long[][MAX_PARTS]>(assists_.size());
  for (size_t assist = 0; assist < assists_.size(); ++assist) {
    if (const uint64_t* found = addresses[assist_indices_[assist]]) {
      std::copy_n(found, parts, rows[ready.size()]);
      ready.push_back(assists_[assist]);
    }
  }
  if (ready.empty()) return;
  assistant_.computer->apply(assistant_.computer->context, layer_, ready.data(), int(ready.size()),
                             rows.get(), assistant_.inputs, assistant_.outputs);
}

bool MailboxServer::is_abandoned(unsigned ticket) const {
  return abandoned_ && *abandoned_ - ticket <= MOST_ABANDONED;
}

void MailboxServer::fail(unsigned ticket, const char* message) {
  std::lock_guard lock(mutex_);
  if (!is_abandoned(ticket)) {
    if (failure_.empty()) failure_ = message;
    write_flag(mailbox_.failed, 1);
  }
  if (read_flag(mailbox_.fetched) != ticket) {
    for (auto& row : mailbox_.addresses) std::fill_n(row, MAX_PARTS, 0);
    for (auto& row : mailbox_.guessed) std::fill_n(row, MAX_PARTS, 0);
    std::fill_n(mailbox_.demotions, MAX_EXPERTS, Demotion{});
    lease_.reset();
    write_flag(mailbox_.fetched, ticket);
  }
  write_flag(mailbox_.assisted, ticket);
}

}  // namespace headrace
