#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>

// State for what users may call at any time: in an exit handler, when statics and thread_local
// objects are destroyed already, or in a forked child, which has its parent's memory and locks but
// not its other threads.
namespace gemmate {

/// The number of forks between the process that loaded the library and this one.
int fork_depth();

/// Whether this process is a fork, even from before the library was loaded. Also true under a
/// kernel that does not tell, such as gVisor. It reads a file.
bool may_be_forked();

namespace detail {

template <class T>
struct Owned {
  int fork_depth;
  T value;

  bool inherited() const { return fork_depth != gemmate::fork_depth(); }
};

}  // namespace detail

/// In place of a local static: one value for each lambda. It is never destroyed, and a forked child
/// makes its own. Threads that race for the first call may each call `make`; one result is kept.
template <class Make>
auto& per_process(const Make& make) {
  using Owned = detail::Owned<decltype(make())>;
  static constinit std::atomic<Owned*> kept = nullptr;
  Owned* found = kept.load(std::memory_order_acquire);
  if (found != nullptr && !found->inherited()) return found->value;
  std::unique_ptr<Owned> made(new Owned{fork_depth(), make()});
  return (kept.compare_exchange_strong(found, made.get()) ? made.release() : found)->value;
}

/// In place of a thread_local: one T for each thread. It is destroyed when its thread ends, but not
/// by exit(). A forked child makes its own.
template <class T>
T& per_thread() {
  using Owned = detail::Owned<T>;
  static constinit pthread_once_t once = PTHREAD_ONCE_INIT;
  static constinit pthread_key_t key = 0;
  pthread_once(&once, [] {
    pthread_key_create(&key, [](void* kept) {
      if (auto* owned = static_cast<Owned*>(kept); !owned->inherited()) delete owned;
    });
  });
  auto* found = static_cast<Owned*>(pthread_getspecific(key));
  if (found == nullptr || found->inherited()) {
    found = new Owned{fork_depth(), T()};
    pthread_setspecific(key, found);
  }
  return found->value;
}

}  // namespace gemmate
