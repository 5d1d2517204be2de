#pragma once

#include <cstring>
#include <string>
#include <string_view>

#include "build_id.h"

namespace gemmate {

struct Plugin {
  bool built = false;
  void* object = nullptr;  ///< a Backend or a TransportLibrary; null if it did not load
  std::string reason;      ///< why it did not
};

/// The path of a file that is installed beside the plug-ins.
std::string installed_file(const std::string& name);

/// Loads a plug-in from the install folder, once. It stays loaded.
const Plugin& load_plugin(std::string_view name);

}  // namespace gemmate

/// Defines a plug-in's one entry point, which refuses a library from another build.
#define GEMMATE_PLUGIN(Base, Implementation)                                                     \
  extern "C" __attribute__((visibility("default"))) void* gemmate_plugin(const char* build_id) { \
    if (std::strcmp(build_id, gemmate::build_id) != 0) return nullptr;                           \
    static gemmate::Base* const object = new gemmate::Implementation;                            \
    return object;                                                                               \
  }
