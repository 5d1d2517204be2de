// f64 from int8 tensor cores: the passes before and after the products, and their order.

#include "backends/gpu/nvidia/gemm/ozaki/sums.cuh"
#include "core/random.h"

namespace gemmate::gpu::ozaki {
namespace {

constexpr int threads = 256;
constexpr int lanes_along_k = threads / line_group;
constexpr int each = depth_group / lanes_along_k;

/// Rows of A or columns of B, and where their bytes go.
struct Source {
  ConstMatrixView elements;
  Line* lines;
  std::uint8_t* bytes;
  std::int64_t pitch;

  GEMMATE_HD int padded_lines() const { return round_up(elements.rows, line_group); }
  GEMMATE_HD int padded_depth() const { return round_up(elements.cols, depth_group); }

  Operand operand() const {
    return {bytes, pitch / 2, padded_lines(), static_cast<int>(pitch / 2), true};
  }

  /// A thread's share of a group of k. A warp takes 4 lines by 8 of k at a time, which are whole
  /// sectors in either layout. That shuffles k, but alike for A and B.
  __device__ std::array<double, each> load(int line, int first_k) const {
    const int k = first_k + threadIdx.x % lanes_along_k;
    const double* first = static_cast<const double*>(elements.data) + line * elements.row_stride +
                          k * elements.col_stride;
    const int left = line < elements.rows ? static_cast<int>(elements.cols) - k : 0;
    std::array<double, each> some;
#pragma unroll
    for (int i = 0; i < each; ++i) {
      some[i] = i * lanes_along_k < left ? first[i * lanes_along_k * elements.col_stride] : 0;
    }
    return some;
  }

  __device__ void store(int line, std::int64_t first_k, const Quad<std::uint32_t>& words) const {
    std::uint8_t* first = bytes + line * pitch + first_k + threadIdx.x % lanes_along_k * each;
    *reinterpret_cast<Quad<std::uint32_t>*>(first) = words;
  }
};

constexpr int samples = 64;

struct Verdict {
  float least_overlap;
  int moduli;  ///< 0 leaves the product to the native kernel
  std::array<float, samples> squared_errors;
};

struct Surveying {
  Source both[2];
  Verdict* verdict;
};

__global__ void __launch_bounds__(threads) survey(const __grid_constant__ Surveying job) {
  const int of_a = job.both[0].padded_lines();
  const int index = blockIdx.x * line_group + threadIdx.x / lanes_along_k;
  const Source& source = job.both[blockIdx.x * line_group >= of_a];
  const int line = index >= of_a ? index - of_a : index;
  await_previous_kernel();
  if (thread_number() == 0) job.verdict->least_overlap = 1;

  Survey all;
  for (int k = 0; k < source.elements.cols; k += depth_group) all.add(source.load(line, k));
  for (int mask = 1; mask < lanes_along_k; mask *= 2) {
    all = all.joined({shuffle_xor(all.top, mask), shuffle_xor(all.not_zero, mask),
                      shuffle_xor(all.magnitudes, mask), shuffle_xor(all.squares, mask)});
  }
  if (threadIdx.x % lanes_along_k == 0) source.lines[line] = all.line();

  // Backwards, to begin with what is still in the cache.
  for (int k = source.padded_depth() - depth_group; k >= 0; k -= depth_group) {
    const std::array<double, each> some = source.load(line, k);
    Quad<std::uint32_t> words{};
#pragma unroll
    for (int i = 0; i < each; ++i) words.at[i / 4] += all.magnitude(some[i]) << i % 4 * 8;
    source.store(line, k, words);
  }
}

/// Each block follows the sum of one element of C.
__global__ void __launch_bounds__(threads) sample(const __grid_constant__ Surveying job) {
  __shared__ RunningSums runs[threads];
  const auto share = [&](int side, int k) {
    const ConstMatrixView& elements = job.both[side].elements;
    const auto line = static_cast<int>((random_bits(side, blockIdx.x) >> 32) * elements.rows >> 32);
    return job.both[side].lines[line].share(static_cast<const double*>(
        elements.data)[line * elements.row_stride + k * elements.col_stride]);
  };
  const auto depth = static_cast<int>(job.both[0].elements.cols);
  const int run = ceil_div(depth, threads);
  const int first = threadIdx.x * run;
  await_previous_kernel();

  RunningSums mine{};
#pragma unroll 8
  for (int k = first; k < min(first + run, depth); ++k) mine.add(share(0, k) * share(1, k));
  for (unsigned apart = 1; apart < threads; apart *= 2) {
    if (threadIdx.x % (2 * apart) == apart) runs[threadIdx.x] = mine;
    __syncthreads();
    if (threadIdx.x % (2 * apart) == 0) mine = mine.followed_by(runs[threadIdx.x + apart]);
  }
  if (threadIdx.x == 0) job.verdict->squared_errors[blockIdx.x] = mine.squared_error();
}

__global__ void judge(const __grid_constant__ Surveying job) {
  const auto& [a, b] = job.both;
  await_previous_kernel();
  const float allowed =
      allowed_error(job.verdict->squared_errors,
                    static_cast<float>(a.elements.rows * b.elements.rows), a.elements.cols);
  job.verdict->moduli = moduli_needed(tables, job.verdict->least_overlap, allowed);
}

struct Reducing {
  Source source;
  const int* moduli;
};

__global__ void __launch_bounds__(threads, 2) reduce(const __grid_constant__ Reducing job) {
  const Source& source = job.source;
  const unsigned across = source.padded_depth() / depth_group;
  const int line = blockIdx.x / across * line_group + threadIdx.x / lanes_along_k;
  const int k = blockIdx.x % across * depth_group;
  await_previous_kernel();
  const int moduli = *job.moduli;
  if (moduli == 0) return;

  const std::array<double, each> some = source.load(line, k);
  const int shift = source.lines[line].shift(tables.basis(moduli));
  Integer<3> integers[each];
#pragma unroll
  for (int i = 0; i < each; ++i) integers[i] = scaled_integer(some[i], shift);
#pragma unroll 1
  for (int plane = 0; plane < moduli; ++plane) {
    const Modulus modulus = tables.moduli[plane];
    Quad<std::uint32_t> words;
#pragma unroll
    for (int i = 0; i < 4; ++i) words.at[i] = modulus.signed_residues(integers + i * 4);
    source.store(line, plane * source.padded_depth() + k, words);
  }
}

struct Combining {
  Sums sums;
  Output output;
  int top;  ///< of the panel
  int left;
};

constexpr int combined_cols = 16;  // by 16 rows, for each warp

__global__ void __launch_bounds__(threads, 2) combine(const __grid_constant__ Combining job) {
  __shared__ Patch<double, combined_cols> patches[threads / 32];
  const Sums& from = job.sums;
  const int lane = threadIdx.x % 32;
  const auto warp = static_cast<unsigned>(thread_number() / 32);
  const unsigned across = from.cols / combined_cols;
  const int top = warp / across * 16;
  const int left = warp % across * combined_cols;
  await_previous_kernel();
  const int moduli = *from.moduli;
  if (moduli == 0 || top >= from.rows) return;

  const Basis& basis = tables.basis(moduli);
  std::uint32_t words[combined_cols / 8][most_moduli];
#pragma unroll
  for (int plane = 0; plane < most_moduli; ++plane) {
#pragma unroll
    for (int piece = 0; piece < combined_cols / 8; ++piece) {
      const bool used = plane < least_moduli || plane < moduli;
      words[piece][plane] = used ? *from.word(plane, top, left + piece * 8, lane) : 0;
    }
  }
  double values[combined_cols / 2];
#pragma unroll
  for (int piece = 0; piece < combined_cols / 8; ++piece) {
    Remainders four[4];
#pragma unroll
    for (int plane = 0; plane < most_moduli; ++plane) {
      if (plane >= least_moduli && plane >= moduli) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i].add(basis, plane, words[piece][plane] >> i * 8 & 255);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Line row = from.a_lines[top + lane / 4 + i / 2 * 8];
      const Line col = from.b_lines[left + piece * 8 + lane % 4 * 2 + i % 2];
      values[piece * 4 + i] = four[i].value(basis, row.shift(basis) + col.shift(basis));
    }
  }
  store_fragments<double, combined_cols>(job.output, values, patches[threadIdx.x / 32],
                                         job.top + top, job.left + left, 0);
}

ProductSize padded(const GemmOp& op) {
  return {round_up(op.c.rows, line_group), round_up(op.c.cols, line_group),
          round_up(op.a.cols, depth_group)};
}

std::int64_t residue_bytes(ProductSize panel) {
  return most_moduli * ((panel.m + panel.n) * panel.k + panel.m * panel.n);
}

std::int64_t workspace_limit(const GpuTraits& gpu) { return gpu.memory_bytes / 12; }

/// The part of C that is done at once. Rows go first, since A is reduced anew for each panel
/// across.
ProductSize panel_of(const GpuTraits& gpu, ProductSize size) {
  constexpr std::int64_t least_side = 256;
  while (residue_bytes(size) > workspace_limit(gpu) && std::max(size.m, size.n) > least_side) {
    std::int64_t& side = size.m > least_side && size.m * 4 >= size.n ? size.m : size.n;
    side = round_up(ceil_div(side, 2), least_side);
  }
  return size;
}

/// `count` lines from `first` on, with room for `planes` bytes of each element.
Source source_of(Launcher& launcher, ConstMatrixView elements, Line* lines, std::int64_t first,
                 std::int64_t count, int planes) {
  Source source{elements.block(first, 0, std::min(count, elements.rows - first), elements.cols),
                lines + first};
  source.pitch = std::int64_t{planes} * source.padded_depth();
  source.bytes = static_cast<std::uint8_t*>(launcher.take(source.padded_lines() * source.pitch));
  return source;
}

Sums sums_of(const Source& a, const Source& b) {
  return {
      .rows = a.padded_lines(), .cols = b.padded_lines(), .a_lines = a.lines, .b_lines = b.lines};
}

void find_moduli(Launcher& launcher, const GemmOp& op, const ByteProduct& product, Line* lines,
                 Verdict* verdict) {
  const ProductSize size = padded(op);
  const Source a = source_of(launcher, op.a, lines, 0, size.m, 1);
  const Source b = source_of(launcher, op.b.transposed(), lines + size.m, 0, size.n, 1);
  const Surveying job{{a, b}, verdict};
  launcher.launch(survey, {(size.m + size.n) / line_group, threads}, job);
  launcher.launch(sample, {samples, threads}, job);
  Sums sums = sums_of(a, b);
  sums.least_overlap = &verdict->least_overlap;
  product.run(launcher, a.operand(), b.operand(), 1, sums);
  launcher.launch(judge, {1, 1}, job);
}

void multiply_panels(Launcher& launcher, const GemmOp& op, const ByteProduct& product, Line* lines,
                     const int* moduli, ProductSize panel) {
  const auto reduced = [&](ConstMatrixView elements, Line* of, int first, std::int64_t count) {
    const Source source = source_of(launcher, elements, of, first, count, most_moduli);
    launcher.launch(reduce, {source.padded_lines() / line_group * (panel.k / depth_group), threads},
                    {source, moduli});
    return source;
  };
  const auto multiply = [&](const Source& b, int top, int left) {
    const Source a = reduced(op.a, lines, top, panel.m);
    Sums sums = sums_of(a, b);
    const std::int64_t elements = std::int64_t{sums.rows} * sums.cols;
    sums.moduli = moduli;
    sums.residues = static_cast<std::uint32_t*>(launcher.take(most_moduli * elements));
    product.run(launcher, a.operand(), b.operand(), most_moduli, sums);
    launcher.launch(combine, {ceil_div(elements / (combined_cols / 2), threads), threads},
                    {sums, output_of(op.c, op.epilogue, {}), top, left});
  };
  for (std::int64_t left = 0; left < op.c.cols; left += panel.n) {
    launcher.lend_workspace([&] {
      const Source b = reduced(op.b.transposed(), lines + padded(op).m, left, panel.n);
      for (std::int64_t top = 0; top < op.c.rows; top += panel.m) {
        launcher.lend_workspace([&] { multiply(b, top, left); });
      }
    });
  }
}

}  // namespace

KernelChoice choose(const GpuTraits& gpu, const GemmOp& op, BytesPlanner plan,
                    const KernelChoice& fallback) {
  const ProductSize size = padded(op);
  const auto [m, n, k] = size;
  if (k > most_depth || (m + n) * k > workspace_limit(gpu)) return fallback;
  const ProductSize panel = panel_of(gpu, size);
  const ByteProduct product = plan(gpu, panel);
  const auto run = [=](Launcher& launcher, Guard) {
    auto* verdict = static_cast<Verdict*>(launcher.take(sizeof(Verdict)));
    launcher.note("int8 residues in panels of ", panel.m, "x", panel.n);
    launcher.lend_workspace([&] {
      auto* lines = static_cast<Line*>(launcher.take((size.m + size.n) * sizeof(Line)));
      launcher.lend_workspace([&] { find_moduli(launcher, op, product, lines, verdict); });
      multiply_panels(launcher, op, product, lines, &verdict->moduli, panel);
    });
    launcher.note("or else ", fallback.kernel);
    fallback.run(launcher, {&verdict->moduli, 0});
  };

  const auto moving = [&](std::int64_t elements, int bytes) {
    return streaming_cycles(gpu, static_cast<double>(elements) * bytes);
  };
  const auto across = static_cast<double>(ceil_div(n, panel.n));
  const auto panels = across * static_cast<double>(ceil_div(m, panel.m));
  // Converting takes about as long again as its bytes take to move.
  constexpr int each_element = 2 * (8 + least_moduli);
  // With few lines, the survey cannot fill the chip.
  const std::int64_t surveyed = std::max<std::int64_t>(m + n, line_group * gpu.multiprocessors);
  const double cycles = moving(surveyed * k, 17) + 6 * moving(0, 0) +
                        across * moving(panel.n * k, each_element) +
                        panels * (moving(panel.m * k, each_element) + product.cycles +
                                  moving(panel.m * panel.n, each_element));
  return {.kernel = "ozaki",
          .cycles = cycles,
          .run = run,
          .verdict_offset = offsetof(Verdict, moduli),
          .fallback = fallback.kernel};
}

}  // namespace gemmate::gpu::ozaki
