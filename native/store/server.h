// Answers the requests that a running GPU graph posts in its mailbox.
#pragma once

#include <atomic>

#include "lease.h"

namespace headrace {

struct Assistant {
  const ExpertComputer* computer = nullptr;
  const unsigned short* inputs = nullptr;
  float* outputs = nullptr;
};

class MailboxServer {
 public:
  MailboxServer(Store& store, Mailbox& mailbox, Assistant assistant, PinnedMemory pinned = {});
  ~MailboxServer() { close(); }

  const PinnedMemory& pinned() const { return pinned_; }
  Store& store() const { return store_; }

  void wake() { set_mode(Mode::WATCHING); }
  void rest() { set_mode(Mode::RESTING); }
  void close();
  // Throws the first failure since the last call, if there was one.
  void raise_failure();
  // The GPU is idle and has given up on what it posted, so no failure of those requests counts.
  void abandon();

 private:
  enum class Mode { RESTING, WATCHING, CLOSED };

  void set_mode(Mode mode);
  void watch();
  void serve(unsigned ticket);
  void start_fetch();
  void answer(unsigned ticket);
  void demote(bool has_room);
  void locate_guesses(bool has_room);
  void apply_assists(const Group& group);
  bool is_abandoned(unsigned ticket) const;
  void fail(unsigned ticket, const char* message);

  Store& store_;
  Mailbox& mailbox_;
  Assistant assistant_;
  PinnedMemory pinned_;

  // The request being served. It is a copy, since a GPU that stops waiting writes its next one.
  int layer_ = 0;
  int fetch_count_ = 0;
  std::vector<int> experts_;  // the fetched ones, then those that only assists need
  std::vector<float> heat_;
  std::vector<Assist> assists_;
  std::vector<int> assist_indices_;  // of each assist's expert in `experts_`
  std::optional<Fetch> fetch_;
  std::optional<Lease> lease_;

  std::mutex mutex_;
  std::condition_variable mode_changed_;
  std::atomic<Mode> mode_ = Mode::RESTING;
  std::string failure_;
  std::optional<unsigned> abandoned_;  // the last ticket given up on
  std::thread thread_;
};

}  // namespace headrace
