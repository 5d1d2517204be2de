#include "device/self_test/known_answers.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <mutex>
#include <set>
#include <typeinfo>

#include "build_id.h"
#include "core/hash.h"
#include "core/text.h"
#include "gemmate/error.h"

namespace gemmate {
namespace {

namespace fs = std::filesystem;

// Raise it when the checks or the file's format change.
constexpr const char* folder_name = "known-answers-3";

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// Empty if there is no home.
fs::path cache_folder() {
  for (const auto& [name, below] : {std::pair{"GEMMATE_CACHE", ""},
                                    {"XDG_CACHE_HOME", "gemmate"},
                                    {"HOME", ".cache/gemmate"}}) {
    if (!variable(name).empty()) return fs::path(variable(name)) / below / folder_name;
  }
  return {};
}

std::uint64_t hash_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::vector<char> piece(1 << 16);
  std::uint64_t hash = 0;
  while (file.read(piece.data(), std::ssize(piece)).gcount() > 0) {
    hash = hash_bytes(piece.data(), file.gcount(), hash);
  }
  return hash;
}

/// Of the plug-in that holds `backend`'s class. The build id only covers headers.
std::uint64_t hash_of_code(Backend& backend) {
  static std::mutex mutex;
  static std::map<const Backend*, std::uint64_t> hashes;
  const std::lock_guard lock(mutex);
  if (!hashes.contains(&backend)) {
    Dl_info library{};
    dladdr(&typeid(backend), &library);
    hashes[&backend] = hash_file(library.dli_fname);
  }
  return hashes[&backend];
}

std::string place_of(const Device& device) {
  return concat(device.info().label(), " (", device.info().name, ")");
}

/// A file of lines "NAME: right", "NAME: wrong: FAULT" or "NAME: crashed". Ranks only append whole
/// lines, so they need no lock, and a fault that any of them saw stands. A file that cannot be read
/// or written only costs time.
class Verdicts {
 public:
  explicit Verdicts(const std::string& key) : path_(cache_folder()) {
    if (!path_.empty()) path_ /= hash_text(hash_bytes(key.data(), std::ssize(key))) + ".txt";
    std::ifstream file(path_);
    for (std::string line; std::getline(file, line);) {
      const std::string name = line.substr(0, line.find(':'));
      if (line == name + right) faults_.try_emplace(name);
      if (line == name + crashed) crashes_.insert(name);
      if (line.starts_with(name + wrong)) faults_[name] = line.substr((name + wrong).size());
    }
  }

  bool has(const std::string& name) const { return faults_.contains(name); }

  void add(const std::string& name, const std::string& fault) {
    faults_[name] = fault;
    append(concat(name, fault.empty() ? right : wrong, fault));
  }

  /// A crash may be the GPU's or another program's fault, so it takes a second, in a later run, to
  /// rule a kernel out. Returns whether it is ruled out.
  bool add_crash(const std::string& name, const std::string& error) {
    if (crashes_.contains(name)) add(name, concat("it crashed in two runs: ", error));
    if (!has(name)) append(name + crashed);
    return has(name);
  }

  /// Empty if the answer was right.
  std::string complaint(const Device& device, const std::string& name) const {
    if (faults_.at(name).empty()) return {};
    return concat(name, " failed its known-answer test on ", place_of(device), ": ",
                  faults_.at(name), ". To test it again, delete ", path_.string());
  }

 private:
  static constexpr const char* right = ": right";
  static constexpr const char* wrong = ": wrong: ";
  static constexpr const char* crashed = ": crashed";

  void append(const std::string& line) const {
    std::error_code ignored;
    fs::create_directories(path_.parent_path(), ignored);
    std::ofstream(path_, std::ios::app) << line + "\n";
  }

  fs::path path_;
  std::map<std::string, std::string> faults_;
  std::set<std::string> crashes_;  // of earlier runs
};

/// An error is no answer, and may pass, so it leaves no verdict. Returns it, or nothing.
std::string judge(const KnownAnswer& answer, Device& device, Verdicts& verdicts) {
  try {
    verdicts.add(answer.name, answer.check().value_or(""));
    return {};
  } catch (const RunError& error) {
    if (is_shortage(error.what())) return error.what();
    // After a bad access, nothing works in this process, and that is not the next kernel's fault.
    try {
      device.create_stream()->synchronize();
    } catch (const RunError&) {
      const bool ruled_out = verdicts.add_crash(answer.name, error.what());
      throw RunError(concat(answer.name, " crashed in its known-answer test: ", error.what(),
                            ". Run the command again, and it will ",
                            ruled_out ? "not be used" : "be tested once more"));
    }
    return error.what();
  }
}

/// Why `answer`'s kernel must not be used, or nothing.
std::string complaint_of(const KnownAnswer& answer, Device& device, Verdicts& verdicts) {
  std::string error;
  for (int attempt = 0; attempt < 2 && !verdicts.has(answer.name); ++attempt) {
    error = judge(answer, device, verdicts);
  }
  if (verdicts.has(answer.name)) return verdicts.complaint(device, answer.name);
  return concat(answer.name, " could not take its known-answer test on ", place_of(device), ": ",
                error, ". The next run tries it again");
}

/// What this process knows.
struct Record {
  std::mutex mutex;
  std::map<std::string, Verdicts> by_key;
  std::map<std::string, Verdicts*> by_device;
  std::set<std::string> reported;

  /// Why `answer`'s kernel must not be used, or nothing. Throws if it has no stand-in.
  std::string check(const KnownAnswer& answer, Device& device) {
    std::string complaint = complaint_of(answer, device, *by_device.at(place_of(device)));
    if (complaint.empty()) return {};
    if (answer.kernel.empty()) throw InputError(concat(complaint, "; or use another device"));
    if (reported.insert(complaint).second) {
      std::cerr << concat("gemmate: not using a kernel: ", complaint, "\n");
    }
    return complaint;
  }
};

Record& record() {
  static Record only;
  return only;
}

}  // namespace

bool is_shortage(std::string_view error) {
  return error.find("not enough free memory") != std::string_view::npos ||
         error.find("out of memory") != std::string_view::npos;
}

void check_known_answers(Device& device, const std::string& key) {
  const std::lock_guard lock(record().mutex);
  record().by_device[place_of(device)] = &record().by_key.try_emplace(key, key).first->second;

  const auto selection = device.select();
  const std::unique_ptr<Stream> stream = device.create_stream();
  for (const auto answers : {op_answers, gemm_answers, step_answers}) {
    for (const KnownAnswer& answer : answers(device, *stream)) {
      const std::string complaint = record().check(answer, device);
      if (!complaint.empty())
        device.failed_kernels.push_back({answer.kernel, answer.precision, complaint});
    }
  }
}

bool check_layer_answer(Device& device, const LayerKernel& op, bool fused) {
  const std::lock_guard lock(record().mutex);
  if (!record().by_device.contains(place_of(device))) return true;
  return record().check(layer_answer(op, fused, device), device).empty();
}

std::string known_answers_key(const DeviceInfo& info, Backend& backend) {
  std::string key = concat(build_id, " ", info.name, " ", info.architecture, " ", info.uuid, " ",
                           backend.version(), " ", hash_of_code(backend));
  // The runtime's numbers leave out the kernel's half of the driver.
  for (const char* path :
       {"/sys/module/nvidia/version", "/sys/module/amdgpu/version", "/proc/sys/kernel/osrelease"}) {
    key += concat(" ", hash_file(path));
  }
  for (const char* name : {"GEMMATE_GPU_FAST_F64", "GEMMATE_GPU_HOPPER", "GEMMATE_GPU_SHARED_KB",
                           "GEMMATE_GPU_TILING"}) {
    key += concat(" ", variable(name));
  }
  return key;
}

bool known_answers_wanted() {
  const std::string setting = variable("GEMMATE_KNOWN_ANSWERS");
  if (!setting.empty() && setting != "on" && setting != "off") {
    throw InputError(concat("GEMMATE_KNOWN_ANSWERS is '", setting, "'; use on or off"));
  }
  return setting != "off";
}

}  // namespace gemmate
