#include <algorithm>
#include <cctype>
#include <future>
#include <map>

#include "core/text.h"
#include "data/idx.h"
#include "gemmate/dataset.h"
#include "gemmate/error.h"

namespace gemmate {
namespace {

namespace fs = std::filesystem;

// People's copies differ in letter case, in dots for dashes, and in "test" for "t10k".
std::string canonical_name(std::string name) {
  for (char& letter : name) {
    letter = letter == '.' || letter == '_'
                 ? '-'
                 : static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  if (name.ends_with("-gz")) name.resize(name.size() - 3);
  const std::size_t test = name.rfind("test-");
  return test == std::string::npos ? name : name.replace(test, 4, "t10k");
}

fs::path find_file(const fs::path& folder, const std::string& wanted) {
  std::map<std::string, fs::path> matches;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    const std::string canonical = canonical_name(name);
    std::error_code ignored;
    if (name.starts_with('.') || !canonical.ends_with(wanted) || !entry.is_regular_file(ignored)) {
      continue;
    }
    // Of a file and its .gz, the plain one sorts first, and is quicker to read.
    fs::path& match = matches[canonical];
    if (match.empty() || entry.path() < match) match = entry.path();
  }
  if (error)
    throw InputError(concat("cannot read the folder ", folder.string(), ": ", error.message()));
  if (matches.empty()) {
    throw InputError(concat(folder.string(), " has no ", wanted, " or ", wanted,
                            ".gz; give the folder that holds the four IDX files"));
  }
  if (matches.size() > 1) {
    throw InputError(concat(folder.string(), " holds more than one data set (",
                            matches.begin()->second.filename().string(), " and ",
                            matches.rbegin()->second.filename().string(),
                            "); give each a folder of its own"));
  }
  return matches.begin()->second;
}

struct Split {
  fs::path images_path;
  fs::path labels_path;
  IdxArray images = {};
  std::vector<std::int32_t> labels = {};

  void read() {
    const IdxArray bytes = read_idx(labels_path);
    if (bytes.elements != bytes.shape[0]) {
      throw InputError(concat(labels_path.string(),
                              " should hold one label a sample, but its shape is ",
                              join(bytes.shape, " x ")));
    }
    images = read_idx(images_path);
    if (images.shape.size() < 2) {
      throw InputError(images_path.string() + " should hold images, but holds a list of labels");
    }
    if (images.shape[0] != bytes.elements) {
      throw InputError(concat(images_path.string(), " has ", images.shape[0], " images but ",
                              labels_path.string(), " has ", bytes.elements,
                              " labels; use files from one data set"));
    }
    labels.assign(bytes.data.get(), bytes.data.get() + bytes.elements);
  }

  std::string image_shape() const { return join(std::span(images.shape).subspan(1), " x "); }

  Samples samples() const {
    return {row_major(images.data.get(), images.shape[0], images.elements / images.shape[0]),
            labels,
            {},
            images.shape.size() == 3 ? static_cast<int>(images.shape[2]) : 0};
  }
};

Split find_split(const fs::path& folder, const std::string& part) {
  return {find_file(folder, part + "-images-idx3-ubyte"),
          find_file(folder, part + "-labels-idx1-ubyte")};
}

}  // namespace

Dataset load_idx_folder(const fs::path& folder) {
  const auto splits = std::make_shared<std::pair<Split, Split>>();
  Split& train = splits->first = find_split(folder, "train");
  Split& test = splits->second = find_split(folder, "t10k");
  std::future<void> test_read = std::async(std::launch::async, [&] { test.read(); });
  train.read();
  test_read.get();
  if (train.image_shape() != test.image_shape()) {
    throw InputError(concat(train.images_path.string(), " has images of ", train.image_shape(),
                            " but ", test.images_path.string(), " has images of ",
                            test.image_shape(), "; use files from one data set"));
  }
  return {.train = train.samples(),
          .test = test.samples(),
          .classes = 1 + std::max(std::ranges::max(train.labels), std::ranges::max(test.labels)),
          .images = true,
          .storage = splits};
}

}  // namespace gemmate
