// Intel's matrix unit. Registers 0 to 3 hold 32 x 32 sums, 4 and 5 hold A, and 6 and 7 hold B.
#include "backends/cpu/simd/avx512.h"
#include "backends/cpu/simd/pack_pairs.h"

namespace gemmate::cpu {
namespace {

struct Local {
  static constexpr bool pairs = false;
};
using Floats = Avx512Floats<Local>;

constexpr std::int64_t half = 16;  // a register has 16 rows of 64 bytes
constexpr std::int64_t side = 2 * half;

struct alignas(64) TileConfiguration {
  std::uint8_t palette = 1;
  std::uint8_t reserved[15] = {};
  std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// GCC's intrinsics do not tell the optimiser which memory they touch.
void fence() { asm volatile("" ::: "memory"); }

// Brings a strip's lookahead into L2, a few cache lines at each of the strip's steps.
class Prefetcher {
 public:
  explicit Prefetcher(const Strip& strip)
      : ahead_(strip.ahead),
        bytes_a_step_(ahead_.runs * ahead_.run_bytes /
                          ((strip.cols + side - 1) / side * (strip.depth / side) + 1) +
                      1) {}

  void step() {
    if (ahead_.runs <= 0) return;
    const auto* run = static_cast<const char*>(ahead_.first);
    for (const std::int64_t end = done_ + bytes_a_step_; done_ < end; done_ += 64) {
      __builtin_prefetch(run + done_, 0, 2);
    }
    if (done_ < ahead_.run_bytes) return;
    done_ = 0;
    ahead_.first = run + ahead_.stride_bytes;
    --ahead_.runs;
  }

 private:
  Strip::Lookahead ahead_;
  std::int64_t bytes_a_step_;
  std::int64_t done_ = 0;  // of the present run
};

[[gnu::always_inline]] inline void sum_tile(const Strip& strip, const BFloat16* b, float* out,
                                            std::int64_t stride, bool add, Prefetcher& prefetcher) {
  const std::int64_t out_bytes = stride * 4;
  float* lower = out + half * stride;
  fence();
  if (add) {
    _tile_loadd(0, out, out_bytes);
    _tile_loadd(1, out + half, out_bytes);
    _tile_loadd(2, lower, out_bytes);
    _tile_loadd(3, lower + half, out_bytes);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  const auto* a = static_cast<const BFloat16*>(strip.a);
  const std::int64_t a_stride = strip.a_row_stride;
  for (std::int64_t left = strip.depth; left > 0; left -= side, a += side, b += side * side) {
    // B is streamed, so that it does not push the strip of A out of L1.
    _tile_loadd(4, a, a_stride * 2);
    _tile_stream_loadd(6, b, side * 4);
    _tile_dpbf16ps(0, 4, 6);
    _tile_stream_loadd(7, b + side, side * 4);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, a + half * a_stride, a_stride * 2);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
    prefetcher.step();
  }
  _tile_stored(0, out, out_bytes);
  _tile_stored(1, out + half, out_bytes);
  _tile_stored(2, lower, out_bytes);
  _tile_stored(3, lower + half, out_bytes);
  fence();
}

// Rows and columns beyond the strip are computed from whatever the workspace holds, and dropped.
void multiply_by_tiles(const Strip& strip) {
  // Set each time, since other libraries on this thread have shapes of their own.
  static constexpr TileConfiguration configuration;
  _tile_loadconfig(&configuration);
  const bool only_sums = strip.ending.only_sums() && strip.rows == side;
  const auto* b = static_cast<const BFloat16*>(strip.b);
  alignas(64) float sums[side * side];
  Prefetcher prefetcher(strip);
  for (std::int64_t col = 0; col < strip.cols; col += side, b += strip.b_panel_stride) {
    if (strip.ahead.c) prefetch_tile<Floats, 2>(strip, strip.c, col + side);
    if (only_sums && col + side <= strip.cols) {
      sum_tile(strip, b, static_cast<float*>(strip.c) + col, strip.c_row_stride,
               strip.ending.beta != 0, prefetcher);
      continue;
    }
    sum_tile(strip, b, sums, side, false, prefetcher);
    strip.cols - col > half ? store_tile<Floats, 2>(strip, sums, side, col)
                            : store_tile<Floats, 1>(strip, sums, side, col);
  }
  _tile_release();
}

}  // namespace

constinit const MicroKernel amx_kernel = [] {
  MicroKernel kernel = assemble_pair_kernel<Floats, side>(side, side, multiply_by_tiles);
  kernel.is_bound_by_memory = true;
  return kernel;
}();

}  // namespace gemmate::cpu
