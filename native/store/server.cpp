#include "server.h"

#include <algorithm>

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
  if (missing == 0 && !assist_indices_.empty()) write_flag(mailbox_.fetched, ticket);
  while (const std::optional<Group> group = fetch_->next()) {
    for (size_t i = 0; i < group->indices.size(); ++i) {
      if (group->indices[i] >= fetch_count_) continue;
      for (int part = 0; part < parts; ++part) {
        mailbox_.addresses[group->indices[i]][part] =
            pinned_.reach(group->addresses[i * parts + part], fetch_->part_bytes(part));
      }
      if (--missing == 0 && !assist_indices_.empty()) write_flag(mailbox_.fetched, ticket);
    }
    apply_assists(*group);
  }
  write_flag(mailbox_.fetched, ticket);
  write_flag(mailbox_.assisted, ticket);
}

void MailboxServer::start_fetch() {
  fetch_.reset();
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
    const size_t index =
        std::find(experts_.begin(), experts_.end(), assist.expert) - experts_.begin();
    if (index == experts_.size()) {
      experts_.push_back(assist.expert);
      heat_.push_back(0);
    }
    heat_[index] += 1;
    assist_indices_.push_back(int(index));
  }
  fetch_.emplace(store_, layer_, experts_, heat_, mailbox_.clock, Delivery::TOGETHER);
}

void MailboxServer::apply_assists(const Group& group) {
  Assist assists[MAX_ASSISTS];
  unsigned long long addresses[MAX_ASSISTS][MAX_PARTS] = {};
  const int parts = fetch_->parts();
  int count = 0;
  for (size_t assist = 0; assist < assist_indices_.size(); ++assist) {
    auto found = std::find(group.indices.begin(), group.indices.end(), assist_indices_[assist]);
    if (found == group.indices.end()) continue;
    std::copy_n(&group.addresses[(found - group.indices.begin()) * parts], parts, addresses[count]);
    assists[count++] = assists_[assist];
  }
  if (count == 0) return;
  assistant_.computer->apply(assistant_.computer->context, layer_, assists, count, addresses,
                             assistant_.inputs, assistant_.outputs);
}

void MailboxServer::fail(unsigned ticket, const char* message) {
  std::lock_guard lock(mutex_);
  if (!abandoned_ || *abandoned_ - ticket > MOST_ABANDONED) {
    if (failure_.empty()) failure_ = message;
    write_flag(mailbox_.failed, 1);
  }
  if (read_flag(mailbox_.fetched) != ticket) {
    for (auto& row : mailbox_.addresses) std::fill_n(row, MAX_PARTS, 0);
    write_flag(mailbox_.fetched, ticket);
  }
  write_flag(mailbox_.assisted, ticket);
}

}  // namespace headrace
