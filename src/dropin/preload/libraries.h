#pragma once

#include <dlfcn.h>

#include <atomic>

#include "dropin/offers.h"

// Finding what the loader would have bound without us, and our own plug-in.
namespace gemmate::dropin {

struct Definition {
  void* function = nullptr;  ///< null if no library has it
  void* library = nullptr;   ///< stays loaded
  bool is_callers = false;   ///< whether that library is calling itself

  /// A function of that library or of those that it needs, or null.
  template <class Function>
  Function* find(const char* name) const {
    return library != nullptr ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
  }
};

/// The function of this name that the code at `caller` means. Python loads each extension with
/// RTLD_LOCAL, so that RTLD_NEXT does not see its libraries, and two may use one name.
Definition displaced_definition(const char* name, const void* caller);

/// The same for a library whose symbols have versions, so that the caller's own comes first.
Definition versioned_definition(const char* name, const void* caller);

/// Whether the name of the file that holds this code starts with `prefix`.
bool lies_in(const void* code, const char* prefix);

/// Loads lib/gemmate/run.so. Returns null if that fails, and says why once.
void* plugin_function(const char* name);

constexpr Refusal no_plugin = "gemmate's kernels did not load";

/// Calls the plug-in's function `name`, which must be the same for each kind of offer.
template <class Offer>
Refusal make_offer(const char* name, const Offer& offer) {
  static constinit std::atomic<void*> function = nullptr;
  if (function.load() == nullptr) function = plugin_function(name);
  const auto take = reinterpret_cast<Refusal (*)(const Offer&)>(function.load());
  return take != nullptr ? take(offer) : no_plugin;
}

}  // namespace gemmate::dropin
