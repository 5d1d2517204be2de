#include "distributed_gemm/run/device_resources.h"

#include "core/clock.h"
#include "core/host.h"
#include "device/planning.h"

namespace gemmate::mm {
namespace {

bool all_in_place(const Problem& problem, const Layouts& layouts, bool on_gpu) {
  const DType storage = storage_type(problem.precision);
  const DType real = accumulator_type(problem.precision);
  return layouts[Operand::a].in_place({0, 0, problem.m, problem.k}, storage, on_gpu) &&
         layouts[Operand::b].in_place({0, 0, problem.k, problem.n}, storage, on_gpu) &&
         (problem.splits_k || layouts[Operand::c].in_place(problem.all_of_c(), real, on_gpu));
}

Tiling tiling_for(const Problem& problem, bool on_cpu, bool in_place, std::int64_t budget) {
  // Each panel passes over C, which a GPU feels, and a small C makes each of them short.
  if (in_place) return on_cpu && !problem.splits_k ? Tiling{} : Tiling{.depth = most_depth};
  return problem.splits_k ? tiling_to_split_k(problem, on_cpu, budget).value()
                          : choose_tiling(problem, on_cpu, budget);
}

// One core copies at a fifth of PCIe's speed. CPU ranks beside a GPU are mostly idle, so it does
// not keep to its part of the cores.
int gpu_copy_threads(const OpenPlace& place) {
  return std::clamp(default_thread_count() / place.ranks_on_device, 1, 8);
}

// A rank that computes in place has buffers only to measure its speed on.
Tiling tiling_to_measure(const Problem& problem) {
  const auto side = [](std::int64_t size) { return std::clamp<std::int64_t>(size, 1, 1024); };
  return {side(problem.m), side(problem.n), side(problem.k), side(problem.n), false};
}

}  // namespace

std::int64_t memory_budget(OpenPlace& place, const Problem& problem, std::int64_t limit) {
  const bool on_cpu = place.device->info().is_cpu();
  // The rest is for the kernel's workspace, and for messages.
  std::int64_t bytes =
      place.device->free_memory() / 4 * 3 / (on_cpu ? place.ranks_on_host : place.ranks_on_device);
  if (limit > 0) return std::min(bytes, limit);
  if (on_cpu) {
    // Beyond half of the operands' size, more memory saves little traffic.
    const std::int64_t elements = problem.m * problem.n + (problem.m + problem.n) * problem.k;
    bytes =
        std::min(bytes, std::max<std::int64_t>(
                            elements * size_of(accumulator_type(problem.precision)) / 2, 64 << 20));
  }
  return bytes;
}

DeviceResources::DeviceResources(OpenPlace& place, const Problem& problem, const Layouts& layouts,
                                 std::int64_t budget)
    : problem(problem),
      layouts(layouts),
      device(*place.device),
      on_cpu(device.info().is_cpu()),
      in_place(all_in_place(problem, layouts, !on_cpu)),
      threads(on_cpu ? place.threads : gpu_copy_threads(place)),
      tiling(tiling_for(problem, on_cpu, in_place, budget)),
      upload(device.create_stream()),
      compute(device.create_stream()),
      download(device.create_stream()),
      kernel_(place.kernel),
      buffered_(in_place ? tiling_to_measure(problem) : tiling),
      slots_(
          device.allocate((in_place ? 1 : tiling.slots(problem)) * buffered_.slot_bytes(problem))),
      results_(device.allocate((in_place && !problem.splits_k ? 1 : Tiling::results) *
                               buffered_.result_bytes(problem))) {
  if (in_place) return;
  stages_ = device.allocate_pinned(Tiling::stages * tiling.stage_bytes(problem));
  if (!on_cpu)
    host_results_ = device.allocate_pinned(Tiling::results * tiling.result_bytes(problem));
}

MatrixView DeviceResources::slot(Operand operand, std::int64_t index) const {
  const DType type = storage_type(problem.precision);
  const Order order = layouts[operand].order;
  std::byte* data = slots_.get() + index * buffered_.slot_bytes(problem);
  if (operand == Operand::a)
    return padded_view(data, type, buffered_.task_rows, buffered_.depth, order);
  return padded_view(data + padded_bytes(type, buffered_.task_rows, buffered_.depth), type,
                     buffered_.depth, buffered_.band_cols, order);
}

MatrixView DeviceResources::stage(Operand operand, int index, Rect rect) const {
  const DType type = storage_type(problem.precision);
  std::byte* data = stages_.get() + index * tiling.stage_bytes(problem);
  if (operand == Operand::b) data += padded_bytes(type, tiling.task_rows, tiling.depth);
  return dense_view(data, type, rect.rows, rect.cols, layouts[operand].order);
}

MatrixView DeviceResources::result_on_device(int index, Rect task) const {
  std::byte* data = results_.get() + index * buffered_.result_bytes(problem);
  return (on_cpu ? dense_view : padded_view)(data, accumulator_type(problem.precision), task.rows,
                                             task.cols, layouts[Operand::c].order);
}

MatrixView DeviceResources::result_on_host(int index, Rect task) const {
  if (on_cpu) return result_on_device(index, task);
  return dense_view(host_results_.get() + index * tiling.result_bytes(problem),
                    accumulator_type(problem.precision), task.rows, task.cols,
                    layouts[Operand::c].order);
}

std::unique_ptr<KernelPlan> DeviceResources::plan(MatrixView a, MatrixView b, MatrixView c,
                                                  Scales scaled) {
  std::unique_ptr<KernelPlan> plan = plan_gemm(
      device, {a, b, c, problem.precision, {.alpha = scaled.alpha, .beta = scaled.beta}}, kernel_);
  return with_workspace(std::move(plan), [&](std::int64_t bytes) {
    if (bytes <= workspace_.bytes()) return;
    compute->synchronize();
    workspace_.at_least(device, bytes);
  });
}

void DeviceResources::enqueue(const KernelPlan& plan) {
  plan.enqueue(*compute, workspace_.at_least(device, plan.workspace_bytes()));
}

void DeviceResources::enqueue_upload(Operand operand, Rect rect, MatrixView staged,
                                     MatrixView target) const {
  const std::vector<Piece> pieces = layouts[operand].cut(rect);
  for (const Piece& piece : pieces) {
    if (!piece.reachable() || piece.on_gpu) continue;
    copy_in_parallel(piece.view, part_of(staged, rect, piece.rect), threads);
  }
  if (staged.data != target.data && !std::ranges::all_of(pieces, &Piece::on_gpu)) {
    enqueue_copy(*upload, staged, target);
  }
  for (const Piece& piece : pieces) {
    if (piece.on_gpu) upload->run(ConvertOp{piece.view, part_of(target, rect, piece.rect)});
  }
}

double DeviceResources::measure_flops(double seconds) {
  // These bytes make ordinary numbers in every type, and denormals could be slow.
  compute->fill_bytes(slots_.get(), 0x3C, buffered_.slot_bytes(problem));
  const std::unique_ptr<Event> begin = device.create_event();
  const std::unique_ptr<Event> end = device.create_event();
  for (std::int64_t side = 128;; side *= 2) {
    const Rect task{0, 0, std::min(side, buffered_.task_rows), std::min(side, buffered_.task_cols)};
    const std::unique_ptr<KernelPlan> product = plan(
        slot(Operand::a, 0).block(0, 0, task.rows, buffered_.depth),
        slot(Operand::b, 0).block(0, 0, buffered_.depth, task.cols), result_on_device(0, task), {});
    const auto time_each = [&](int count) {
      compute->mark(*begin);
      for (int i = 0; i < count; ++i) enqueue(*product);
      compute->mark(*end);
      end->wait();
      return std::max(end->seconds_since(*begin) / count, 1e-9);
    };
    // The first run loads code and touches pages.
    double once = time_each(1);
    if (side == 128 || once < 2e-3) once = std::min(once, time_each(1));
    const bool largest = task.rows == buffered_.task_rows && task.cols == buffered_.task_cols;
    if (!largest && 4 * once < seconds) continue;
    const auto count = static_cast<int>(std::clamp(seconds / once, 1.0, 200.0));
    return 2 * static_cast<double>(task.area() * buffered_.depth) / time_each(count);
  }
}

double DeviceResources::measure_copies() {
  if (in_place) return RankModel::no_copies;
  // A GPU's copying threads take some rounds to wake and to spread over the cores.
  const int rounds = on_cpu ? 2 : 12;
  double best = 1e8;  // panels that are empty or tiny say nothing
  for (int round = 0; round < rounds; ++round) {
    // Each round reads another panel, so that the cache flatters none.
    const std::int64_t first =
        round % std::max<std::int64_t>(problem.k / tiling.depth, 1) * tiling.depth;
    const Rect rect =
        intersect({first, 0, tiling.depth, tiling.task_cols}, {0, 0, problem.k, problem.n});
    const MatrixView staged = stage(Operand::b, 0, rect);
    const double start = now_seconds();
    enqueue_upload(Operand::b, rect, staged, slot(Operand::b, 0).block(0, 0, rect.rows, rect.cols));
    upload->synchronize();
    best = std::max(best, static_cast<double>(rect.area() * size_of(staged.type)) /
                              std::max(now_seconds() - start, 1e-9));
  }
  return best;
}

}  // namespace gemmate::mm
