#include "dropin/preload/libraries.h"

#include <link.h>
#include <sched.h>

#include <array>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <cstring>

namespace gemmate::dropin {
namespace {

/// The file of the first loaded object that is `wanted`, or null. The program's own is "". Unlike
/// dladdr, this does not read through the object's symbols.
template <class Predicate>
const char* find_file(Predicate wanted) {
  struct Search {
    Predicate wanted;
    const char* file;
  } search{wanted, nullptr};
  const auto visit = [](dl_phdr_info* object, std::size_t, void* data) {
    auto& [is_wanted, file] = *static_cast<Search*>(data);
    if (is_wanted(*object)) file = object->dlpi_name;
    return file != nullptr ? 1 : 0;
  };
  dl_iterate_phdr(visit, &search);
  return search.file;
}

const char* file_at(const void* address) {
  return find_file([at = reinterpret_cast<std::uintptr_t>(address)](const dl_phdr_info& object) {
    for (int index = 0; index < object.dlpi_phnum; ++index) {
      const auto& segment = object.dlpi_phdr[index];
      if (segment.p_type == PT_LOAD && at - object.dlpi_addr - segment.p_vaddr < segment.p_memsz) {
        return true;
      }
    }
    return false;
  });
}

const char* nth_file(int index) {
  return find_file([index](const dl_phdr_info&) mutable { return index-- == 0; });
}

void* hold(const char* file) {
  return file != nullptr && *file != '\0' ? dlopen(file, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
}

/// In a loaded object or the libraries that it needs. If it is there, the object stays loaded, so
/// that no other code comes to its addresses.
void* lookup(const char* file, const char* name) {
  void* object = hold(file);
  if (object == nullptr) return nullptr;
  void* function = dlsym(object, name);
  // The first of all is ours, or that of another preloaded library, which has called ours.
  if (function != nullptr && function != dlsym(RTLD_DEFAULT, name) &&
      file_at(function) != file_at(reinterpret_cast<void*>(&lookup))) {
    return function;
  }
  dlclose(object);
  return nullptr;
}

Definition definition_of(void* function, const void* caller) {
  if (function == nullptr) return {};
  return {function, hold(file_at(function)), file_at(function) == file_at(caller)};
}

}  // namespace

Definition displaced_definition(const char* name, const void* caller) {
  void* function = dlsym(RTLD_NEXT, name);
  if (function == nullptr) function = lookup(file_at(caller), name);
  // After a tail call, or from generated code, the return address is not in the object that has
  // linked the library.
  for (int index = 0; function == nullptr && nth_file(index) != nullptr; ++index) {
    function = lookup(nth_file(index), name);
  }
  return definition_of(function, caller);
}

Definition versioned_definition(const char* name, const void* caller) {
  void* function = lookup(file_at(caller), name);
  return function != nullptr ? definition_of(function, caller) : displaced_definition(name, caller);
}

bool lies_in(const void* code, const char* prefix) {
  const char* file = file_at(code);
  return file != nullptr && std::strncmp(basename(file), prefix, std::strlen(prefix)) == 0;
}

void* plugin_function(const char* name) {
  static constinit std::atomic<bool> failed = false;
  if (failed) return nullptr;
  const char* own = file_at(reinterpret_cast<void*>(&plugin_function));
  const char* slash = std::strrchr(own, '/');
  std::array<char, PATH_MAX> path{};
  std::snprintf(path.data(), path.size(), "%.*srun.so",
                static_cast<int>(slash != nullptr ? slash + 1 - own : 0), own);

  // With OMP_PROC_BIND, OpenMP's runtime ties the thread that loads it to one core.
  cpu_set_t cores;
  const bool known = sched_getaffinity(0, sizeof cores, &cores) == 0;
  void* plugin = dlopen(path.data(), RTLD_NOW | RTLD_LOCAL);
  if (known) sched_setaffinity(0, sizeof cores, &cores);

  void* function = plugin != nullptr ? dlsym(plugin, name) : nullptr;
  if (function == nullptr && !failed.exchange(true)) {
    std::fprintf(stderr, "gemmate: taking no products: %s\n", dlerror());
  }
  return function;
}

}  // namespace gemmate::dropin
