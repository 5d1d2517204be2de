// Other people's GEMMs, loaded by name, so that gemmate builds and starts without them.
#include <dlfcn.h>
#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <string>
#include <utility>

#include "backends/cpu/cpu_stream.h"
#include "backends/cpu/gemm/kernel_table.h"
#include "core/numbers.h"
#include "core/process.h"
#include "core/text.h"
#include "gemmate/error.h"

namespace gemmate::cpu {
namespace {

class Library {
 public:
  /// Opens the file that the environment variable names, or else the first of `files` that loads.
  Library(const char* variable, std::vector<std::string> files, const char* probe) {
    const char* setting = std::getenv(variable);
    if (setting != nullptr && *setting != '\0') files = {setting};
    std::vector<std::string> reasons;
    for (const std::string& file : files) {
      handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
      void* symbol = handle_ != nullptr ? dlsym(handle_, probe) : nullptr;
      Dl_info info{};
      if (symbol != nullptr && dladdr(symbol, &info) != 0) {
        path_ = info.dli_fname;
        return;
      }
      reasons.emplace_back(dlerror());
    }
    throw InputError(concat("no library with ", probe, " could be loaded (", join(reasons, "; "),
                            "); install one, or set ", variable, " to its path"));
  }

  const std::string& path() const { return path_; }

  /// Null if the library lacks it.
  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(handle_, name));
  }

 private:
  void* handle_ = nullptr;
  std::string path_;
};

/// C = alpha A B + beta C as BLAS takes it, with a row-major C.
struct DenseProduct {
  struct Operand {
    const void* data;
    bool transposed;
    std::int64_t stride;
  };
  Operand a, b;
  MatrixView c;
  std::int64_t depth;
  double alpha, beta;
};

struct Vendor {
  const char* name;
  std::string path;
  std::function<void(const DenseProduct&, int threads)> multiply;
};

template <class Real>
using CblasGemm = void(int, int, int, int, int, int, Real, const Real*, int, const Real*, int, Real,
                       Real*, int);

template <class Real>
void call_cblas(CblasGemm<Real>* gemm, const DenseProduct& p) {
  constexpr int row_major = 101;
  constexpr int as_stored = 111;
  constexpr int transposed = 112;
  const auto narrow = [](std::int64_t size) { return static_cast<int>(size); };
  gemm(row_major, p.a.transposed ? transposed : as_stored, p.b.transposed ? transposed : as_stored,
       narrow(p.c.rows), narrow(p.c.cols), narrow(p.depth), static_cast<Real>(p.alpha),
       static_cast<const Real*>(p.a.data), narrow(p.a.stride), static_cast<const Real*>(p.b.data),
       narrow(p.b.stride), static_cast<Real>(p.beta), static_cast<Real*>(p.c.data),
       narrow(p.c.row_stride));
}

Vendor load_blas() {
  const Library library("GEMMATE_BLAS_LIBRARY",
                        {"libopenblas.so.0", "libmkl_rt.so", "libblis.so.4", "libblas.so.3"},
                        "cblas_sgemm");
  auto* sgemm = library.find<CblasGemm<float>>("cblas_sgemm");
  auto* dgemm = library.find<CblasGemm<double>>("cblas_dgemm");
  auto* set_threads = library.find<void(int)>("openblas_set_num_threads");
  if (set_threads == nullptr) set_threads = library.find<void(int)>("MKL_Set_Num_Threads");
  auto* set_blis_threads = library.find<void(std::int64_t)>("bli_thread_set_num_threads");
  return {"vendor", library.path(), [=](const DenseProduct& product, int threads) {
            if (set_threads != nullptr) set_threads(threads);
            if (set_blis_threads != nullptr) set_blis_threads(threads);
            product.c.type == DType::f64 ? call_cblas(dgemm, product) : call_cblas(sgemm, product);
          }};
}

Vendor load_onednn() {
  using Size = std::int64_t;
  const Library library("GEMMATE_ONEDNN_LIBRARY", {"libdnnl.so.3", "libdnnl.so.2"}, "dnnl_sgemm");
  auto* sgemm = library.find<int(char, char, Size, Size, Size, float, const void*, Size,
                                 const void*, Size, float, void*, Size)>("dnnl_sgemm");
  return {"onednn", library.path(), [=](const DenseProduct& p, int /*threads*/) {
            const int status =
                sgemm(p.a.transposed ? 'T' : 'N', p.b.transposed ? 'T' : 'N', p.c.rows, p.c.cols,
                      p.depth, static_cast<float>(p.alpha), p.a.data, p.a.stride, p.b.data,
                      p.b.stride, static_cast<float>(p.beta), p.c.data, p.c.row_stride);
            if (status != 0) throw RunError(concat("dnnl_sgemm failed with status ", status));
          }};
}

constexpr std::int64_t largest_size = std::numeric_limits<int>::max();

bool is_row_major(const ConstMatrixView& matrix) {
  return matrix.col_stride == 1 && matrix.row_stride >= matrix.cols &&
         matrix.row_stride <= largest_size;
}

/// Copies operands that BLAS cannot describe, and applies what BLAS lacks of the epilogue after it.
class VendorPlan final : public KernelPlan {
 public:
  VendorPlan(const Vendor& vendor, const GemmOp& op, int threads)
      : vendor_(vendor), op_(op), threads_(threads) {
    if (std::max({op.c.rows, op.c.cols, op.a.cols}) > largest_size) {
      throw InputError(
          concat("kernel '", vendor.name, "' takes sizes up to ", largest_size, "; use auto"));
    }
    if (op.epilogue.plain() && !is_row_major(op.c) && is_row_major(op.c.transposed())) {
      op_ = op.transposed();
    }
    has_product_ = op.a.cols > 0 && op.epilogue.alpha != 0;
    direct_ = has_product_ && op.epilogue.plain() && is_row_major(op_.c);
    b_offset_ = in_place(op_.a) ? 0 : dense_bytes(op_.a);
    sums_offset_ = b_offset_ + (in_place(op_.b) ? 0 : dense_bytes(op_.b));
  }

  std::string kernel() const override { return vendor_.name; }
  std::string describe() const override { return concat(vendor_.name, ": ", vendor_.path); }
  std::int64_t workspace_bytes() const override {
    return sums_offset_ + (direct_ ? 0 : dense_bytes(op_.c));
  }

  void enqueue(Stream& stream, std::byte* workspace) const override {
    if (op_.c.empty()) return;
    auto& cpu_stream = static_cast<CpuStream&>(stream);
    const MatrixView sums = direct_ ? op_.c : dense(op_.c, workspace + sums_offset_);
    if (has_product_) {
      const DenseProduct product = {readable(op_.a, stream, workspace),
                                    readable(op_.b, stream, workspace + b_offset_),
                                    sums,
                                    op_.a.cols,
                                    direct_ ? op_.epilogue.alpha : 1,
                                    direct_ ? op_.epilogue.beta : 0};
      cpu_stream.submit(Threading::external, [this, product](const Team&) { call(product); });
    } else {
      stream.fill_bytes(sums.data, 0, dense_bytes(sums));
    }
    if (direct_) return;
    cpu_stream.submit(Threading::parallel, [this, sums](const Team& team) {
      const Range rows = team.share(sums.rows);
      const MicroKernel& kernel = instruction_sets().back()->kernel(op_.precision);
      kernel.finish(op_, sums.block(rows.first, 0, rows.count, sums.cols), rows.first, 0);
    });
  }

 private:
  static bool in_place(const ConstMatrixView& matrix) {
    return is_row_major(matrix) || is_row_major(matrix.transposed());
  }
  static std::int64_t dense_bytes(const ConstMatrixView& matrix) {
    return round_up(matrix.rows * matrix.cols * size_of(matrix.type), 256);
  }
  static MatrixView dense(const ConstMatrixView& like, std::byte* room) {
    return {room, like.type, like.rows, like.cols, like.cols, 1};
  }

  static DenseProduct::Operand readable(const ConstMatrixView& matrix, Stream& stream,
                                        std::byte* room) {
    if (is_row_major(matrix)) return {matrix.data, false, matrix.row_stride};
    if (in_place(matrix)) return {matrix.data, true, matrix.col_stride};
    stream.run(ConvertOp{matrix, dense(matrix, room)});
    return {room, false, matrix.cols};
  }

  // A library that uses OpenMP takes its thread count from the calling thread's setting. In a
  // forked child, it would wait forever for its parent's threads.
  void call(const DenseProduct& product) const {
    const int threads = fork_depth() > 0 ? 1 : threads_;
    const int before = omp_get_max_threads();
    omp_set_num_threads(threads);
    vendor_.multiply(product, threads);
    omp_set_num_threads(before);
  }

  const Vendor& vendor_;
  GemmOp op_;
  int threads_;
  bool has_product_ = false;
  bool direct_ = false;
  std::int64_t b_offset_ = 0;
  std::int64_t sums_offset_ = 0;
};

template <Vendor (*Load)()>
GemmKernel entry(const char* name, std::vector<Precision> precisions, int threads) {
  const auto plan = [threads](const GemmOp& op) {
    const Vendor& vendor = per_process([] { return Load(); });
    return std::make_unique<VendorPlan>(vendor, op, threads);
  };
  return {name, std::move(precisions), plan, true};
}

}  // namespace

std::vector<GemmKernel> vendor_kernels(int threads) {
  return {entry<load_blas>("vendor", {Precision::f64, Precision::f32, Precision::tf32}, threads),
          entry<load_onednn>("onednn", {Precision::f32, Precision::tf32}, threads)};
}

}  // namespace gemmate::cpu
