#include "backends/gpu/gemm/tiling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <limits>
#include <map>
#include <sstream>
#include <tuple>
#include <vector>

#include "core/numbers.h"
#include "core/process.h"
#include "core/text.h"
#include "gemmate/error.h"

namespace gemmate::gpu {
namespace {

// Fitted to sweeps of all tilings on an H100, in cycles and in bytes for each multiprocessor. Other
// GPUs are near enough to that for the choice between tilings.
constexpr double launch_cycles = 3000;
constexpr double tile_cycles = 220;
constexpr double hopper_cycles = 800;  // barriers and tensor maps
constexpr double cluster_cycles = 700;
constexpr double part_cycles = 155;  // for each split, in the kernel that sums them
constexpr double cache_bytes_per_cycle = 90;
constexpr double straddling_bytes_per_cycle = 24;
constexpr double load_bytes_per_cycle = 39;  // without TMA
constexpr double store_bytes_per_cycle = 24;
constexpr double lone_block_waves = 1.4;  // a small block needs a neighbour to hide its latencies
constexpr double throttling = 0.2;        // wgmma on every multiprocessor lowers the clock
constexpr std::size_t most_tilings_kept = 1024;
constexpr int most_splits = 256;
constexpr int least_shared_splits = 12;

/// The largest count up to `splits` that leaves no part empty.
int whole_splits(std::int64_t steps, int splits) {
  return static_cast<int>(ceil_div(steps, ceil_div(steps, splits)));
}

Tiling forced_tiling(const char* text, ProductSize size, std::span<const TileShape> shapes,
                     const Rates& rates) {
  std::istringstream fields(text);
  Tiling tiling;
  char comma = 0;
  fields >> tiling.shape >> comma >> tiling.cluster_rows >> comma >> tiling.cluster_cols >> comma >>
      tiling.splits;
  const auto valid_side = [](int side) { return side == 1 || side == 2; };
  if (!fields || tiling.shape < 0 || tiling.splits < 1 || tiling.splits > most_splits ||
      !valid_side(tiling.cluster_rows) || !valid_side(tiling.cluster_cols)) {
    throw InputError(concat("GEMMATE_GPU_TILING is '", text,
                            "'; use shape,cluster_rows,cluster_cols,splits, such as 0,2,1,1"));
  }
  if (!rates.clusters) tiling.cluster_rows = tiling.cluster_cols = 1;
  tiling.shape = std::min(tiling.shape, static_cast<int>(shapes.size()) - 1);
  tiling.tile = shapes[tiling.shape];
  tiling.splits = whole_splits(ceil_div(size.k, tiling.tile.depth), tiling.splits);
  return tiling;
}

Tiling cheapest_tiling(const GpuTraits& gpu, ProductSize size, std::span<const TileShape> shapes,
                       const Rates& rates) {
  constexpr std::array<std::array<int, 2>, 3> clusters = {{{1, 1}, {2, 1}, {1, 2}}};
  Tiling best{.cycles = std::numeric_limits<double>::infinity()};
  for (int shape = 0; shape < static_cast<int>(shapes.size()); ++shape) {
    const TileShape& tile = shapes[shape];
    const std::int64_t steps = ceil_div(size.k, tile.depth);
    const std::int64_t tiles = ceil_div(size.m, tile.rows) * ceil_div(size.n, tile.cols);
    // Splitting is for filling the chip; this also bounds the workspace.
    const std::int64_t limit =
        std::clamp<std::int64_t>(std::min(4L * gpu.multiprocessors / tiles, steps), 1, most_splits);
    for (const auto& [rows, cols] : std::span(clusters).first(rates.clusters ? 3 : 1)) {
      for (int splits = 1; splits <= limit; ++splits) {
        if (whole_splits(steps, splits) != splits) continue;
        Tiling tiling{shape, tile, rows, cols, splits};
        tiling.cycles = tiling_cycles(gpu, size, tiling, rates);
        if (tiling.cycles < best.cycles) best = tiling;
      }
    }
  }
  return best;
}

}  // namespace

double tiling_cycles(const GpuTraits& gpu, ProductSize size, const Tiling& tiling,
                     const Rates& rates) {
  const TileShape& tile = tiling.tile;
  const std::int64_t blocks = round_up(ceil_div(size.m, tile.rows), tiling.cluster_rows) *
                              round_up(ceil_div(size.n, tile.cols), tiling.cluster_cols) *
                              tiling.splits;
  const auto waves = static_cast<double>(ceil_div(blocks, gpu.multiprocessors));
  const double busy = static_cast<double>(blocks) / waves / gpu.multiprocessors;
  const auto depth =
      static_cast<double>(ceil_div(ceil_div(size.k, tile.depth), tiling.splits) * tile.depth);
  const double area = tile.rows * tile.cols;

  const bool hopper = rates.clusters;
  const double arithmetic =
      area / rates.products_per_cycle / tile.efficiency * (hopper ? 1 + throttling * busy : 1);
  const double loading =
      hopper ? 0 : (tile.rows + tile.cols) * rates.operand_bytes / load_bytes_per_cycle;
  const double lines =
      1.0 * tile.rows / tiling.cluster_cols + 1.0 * tile.cols / tiling.cluster_rows;
  const double cache = busy * lines * rates.operand_bytes /
                       (rates.straddles ? straddling_bytes_per_cycle : cache_bytes_per_cycle);
  const double rounds = !hopper && area <= 64 * 64 ? std::max(waves, lone_block_waves) : waves;
  // Limits overlap, but not fully, so the lesser ones decide among equals.
  const double work = rounds * depth * (std::max({arithmetic, loading, cache}) + 0.016 * cache);
  const double operand_bytes =
      (static_cast<double>(size.m) / rates.repeats_in_a + static_cast<double>(size.n)) *
      static_cast<double>(size.k) * rates.operand_bytes;
  const double memory = operand_bytes / (gpu.memory_bytes_per_cycle * gpu.multiprocessors);
  const double store = area * rates.sum_bytes / store_bytes_per_cycle;

  double cycles = launch_cycles + std::max(work, memory) + 0.08 * std::min(work, memory) +
                  waves * tile_cycles + (hopper ? hopper_cycles : 0) +
                  (hopper && tile.holds_sums ? 1 : waves) * store;
  if (tiling.cluster() > 1) cycles += cluster_cycles;
  if (tiling.splits > 1) {
    const double part_bytes = static_cast<double>(size.m * size.n) * rates.sum_bytes;
    // Few threads wait for their parts one after another.
    const int lanes = finishing_lanes(gpu, size.m * size.n, tiling.splits);
    const int in_turn = lanes == 1 ? tiling.splits : least_shared_splits + tiling.splits / lanes;
    cycles += streaming_cycles(gpu, part_bytes * tiling.splits) + part_cycles * in_turn;
  }
  return cycles;
}

std::ostream& operator<<(std::ostream& out, const Tiling& tiling) {
  out << tiling.tile.rows << "x" << tiling.tile.cols << " tiles";
  if (tiling.cluster() > 1)
    out << " in " << tiling.cluster_rows << "x" << tiling.cluster_cols << " clusters";
  if (tiling.splits > 1) out << ", k in " << tiling.splits << " parts";
  return out;
}

int finishing_lanes(const GpuTraits& gpu, std::int64_t elements, int splits) {
  int lanes = 1;
  while (splits >= least_shared_splits && lanes < 32 && lanes * 4 < splits &&
         elements / 4 * lanes < 512L * gpu.multiprocessors) {
    lanes *= 2;
  }
  return lanes;
}

double streaming_cycles(const GpuTraits& gpu, double bytes) {
  return launch_cycles + bytes / (gpu.memory_bytes_per_cycle * gpu.multiprocessors);
}

Tiling choose_tiling(const GpuTraits& gpu, ProductSize size, std::span<const TileShape> shapes,
                     const Rates& rates) {
  if (const char* text = std::getenv("GEMMATE_GPU_TILING")) {
    Tiling tiling = forced_tiling(text, size, shapes, rates);
    tiling.cycles = tiling_cycles(gpu, size, tiling, rates);
    return tiling;
  }

  // The search can take longer than a small product, and programs repeat their sizes.
  struct Found {
    std::vector<TileShape> shapes;
    Tiling tiling;
  };
  const std::tuple key(size.m, size.n, size.k, gpu.multiprocessors, gpu.memory_bytes_per_cycle,
                       rates);
  auto& earlier = per_thread<std::multimap<std::remove_const_t<decltype(key)>, Found>>();
  for (auto [each, end] = earlier.equal_range(key); each != end; ++each) {
    if (std::ranges::equal(each->second.shapes, shapes)) return each->second.tiling;
  }
  if (earlier.size() == most_tilings_kept) earlier.clear();
  const Tiling tiling = cheapest_tiling(gpu, size, shapes, rates);
  earlier.emplace(key, Found{{shapes.begin(), shapes.end()}, tiling});
  return tiling;
}

Divisor::Divisor(std::int64_t value)
    : value_(static_cast<int>(value)),
      shift_(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(value - 1)))),
      reciprocal_(
          static_cast<unsigned>((((std::int64_t{1} << shift_) - value) << 32) / value + 1)) {}

TileOrder::TileOrder(ProductSize size, const Tiling& tiling)
    : rows_(static_cast<int>(ceil_div(ceil_div(size.m, tiling.tile.rows), tiling.cluster_rows))),
      cols_(static_cast<int>(ceil_div(ceil_div(size.n, tiling.tile.cols), tiling.cluster_cols))),
      count_(rows_ * cols_ * tiling.splits),
      steps_(static_cast<int>(ceil_div(size.k, tiling.tile.depth))),
      steps_per_split_(static_cast<int>(ceil_div(steps_, tiling.splits))),
      tiles_(std::int64_t{rows_} * cols_),
      // One wave of the largest tiles then covers a square of C.
      height_(std::min(rows_, 16 / tiling.cluster_rows)),
      last_height_((rows_ - 1) % height_.value() + 1),
      band_tiles_(std::int64_t{height_.value()} * cols_) {}

}  // namespace gemmate::gpu
