#include "support/ranks.h"

#include <array>
#include <barrier>
#include <cstring>
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <thread>
#include <tuple>
#include <vector>

#include "comm/transport/communicator.h"

namespace gemmate::test {
namespace {

using Ticket = Transport::Ticket;
using Key = std::tuple<int, int, int>;  // sender, receiver and tag

struct Outgoing {
  Ticket ticket;
  const void* data;
  std::int64_t bytes;
  std::string eager_copy;
};

struct Incoming {
  Ticket ticket;
  void* data;
  std::int64_t bytes;
};

struct Channel {
  std::deque<Outgoing> sends;
  std::deque<Incoming> receives;
};

struct alignas(4096) Block {
  std::array<std::byte, 4096> bytes;
};

struct Network {
  explicit Network(int ranks) : barrier(ranks), windows(ranks) {}

  std::barrier<> barrier;
  std::vector<std::deque<std::vector<Block>>> windows;  // by rank, the oldest first
  std::mutex mutex;
  std::map<Key, Channel> channels;
  std::set<Ticket> unfinished;
  std::set<int> failed_ranks;  // their buffers may be gone
  Ticket last_ticket = 0;
  TransportFaults faults;
};

class ThreadWindow final : public SharedWindow {
 public:
  explicit ThreadWindow(std::vector<std::byte*> parts) : parts_(std::move(parts)) {}
  const std::vector<std::byte*>& parts() const override { return parts_; }
  void close() override {}

 private:
  std::vector<std::byte*> parts_;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(Network& network, int rank, int size)
      : network_(network), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  Ticket send(const void* data, std::int64_t bytes, int peer, int tag) override {
    constexpr std::int64_t eager_bytes = 1024;
    if (network_.faults.before_send) network_.faults.before_send(rank_, tag, bytes);
    const std::lock_guard lock(network_.mutex);
    Outgoing message{++network_.last_ticket, data, bytes, {}};
    if (bytes <= eager_bytes) {
      if (bytes > 0) message.eager_copy.assign(static_cast<const char*>(data), bytes);
      message.data = nullptr;
    } else {
      network_.unfinished.insert(message.ticket);
    }
    if (tag == tags::failure && message.eager_copy.front() == failure_kind) {
      network_.failed_ranks.insert(rank_);
    }
    network_.channels[{rank_, peer, tag}].sends.push_back(std::move(message));
    return network_.last_ticket;
  }

  Ticket receive(void* data, std::int64_t bytes, int peer, int tag) override {
    const std::lock_guard lock(network_.mutex);
    network_.channels[{peer, rank_, tag}].receives.push_back({++network_.last_ticket, data, bytes});
    network_.unfinished.insert(network_.last_ticket);
    awaited_.insert({peer, rank_, tag});
    return network_.last_ticket;
  }

  bool test(Ticket ticket) override {
    std::this_thread::yield();
    const std::lock_guard lock(network_.mutex);
    deliver();
    return !network_.unfinished.contains(ticket);
  }

  bool has_message(int peer, int tag) override {
    const std::lock_guard lock(network_.mutex);
    deliver();
    const Channel& channel = network_.channels[{peer, rank_, tag}];
    return channel.sends.size() > channel.receives.size();
  }

  bool takes_buffers_on(const std::string& backend) const override { return backend == "late"; }
  bool passes_trial_on(const std::string& /*device*/, double /*limit_s*/) override {
    return rank_ != network_.faults.fails_trial;
  }

  void cancel_receives() override {
    const std::lock_guard lock(network_.mutex);
    for (auto& [key, channel] : network_.channels) {
      if (std::get<1>(key) == rank_) channel.receives.clear();
    }
  }

  // Ranks 0 and 1 share memory, then 2 and 3, and so on, so that jobs mix both ways of summing.
  std::unique_ptr<SharedWindow> share_memory(std::int64_t bytes) override {
    network_.windows[rank_].emplace_back((bytes + sizeof(Block) - 1) / sizeof(Block));
    network_.barrier.arrive_and_wait();
    std::vector<std::byte*> parts(size_);
    for (int rank = rank_ / 2 * 2; rank < std::min(size_, rank_ / 2 * 2 + 2); ++rank) {
      if (network_.windows[rank].size() != network_.windows[rank_].size())
        throw std::runtime_error("a rank has failed");
      parts[rank] = reinterpret_cast<std::byte*>(network_.windows[rank].back().data());
    }
    network_.barrier.arrive_and_wait();
    return std::make_unique<ThreadWindow>(parts);
  }

  [[noreturn]] void abort(int /*exit_status*/) override { throw std::runtime_error("aborted"); }

 private:
  static constexpr char failure_kind = 2;

  void deliver() {
    std::erase_if(awaited_,
                  [&](const Key& key) { return network_.channels[key].receives.empty(); });
    for (const Key& key : awaited_) {
      Channel& channel = network_.channels[key];
      while (!channel.sends.empty() && !channel.receives.empty()) {
        const Outgoing& from = channel.sends.front();
        const Incoming& to = channel.receives.front();
        if (from.data != nullptr && !network_.failed_ranks.empty()) break;
        const bool has_room = std::get<2>(key) == tags::signature && from.bytes < to.bytes;
        if (from.bytes != to.bytes && !has_room) {
          throw std::logic_error("sender and receiver differ on a size");
        }
        const void* source = from.data != nullptr ? from.data : from.eager_copy.data();
        if (from.bytes > 0) std::memcpy(to.data, source, from.bytes);
        network_.unfinished.erase(from.ticket);
        network_.unfinished.erase(to.ticket);
        channel.sends.pop_front();
        channel.receives.pop_front();
      }
    }
  }

  Network& network_;
  int rank_;
  int size_;
  std::set<Key> awaited_;  // the channels that may have receives
};

}  // namespace

void run_ranks(int ranks, const std::function<void(Job&)>& body, double timeout_s,
               const TransportFaults& faults) {
  Network network(ranks);
  network.faults = faults;
  std::vector<std::exception_ptr> errors(ranks);
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        Job job(std::make_unique<Communicator>(
            std::make_unique<ThreadTransport>(network, rank, ranks), timeout_s));
        body(job);
      } catch (...) {
        errors[rank] = std::current_exception();
        network.barrier.arrive_and_drop();  // or the others would wait in it for ever
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace gemmate::test
