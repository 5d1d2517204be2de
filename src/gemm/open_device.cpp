#include "gemm/open_device.h"

#include <algorithm>
#include <array>

#include "core/numbers.h"
#include "device/planning.h"
#include "gemm/batching.h"

namespace gemmate {
namespace {

// The two products that `op` falls into when its longest side is halved.
std::array<GemmOp, 2> halves(const GemmOp& op, bool may_halve_k) {
  const std::int64_t m = op.c.rows;
  const std::int64_t n = op.c.cols;
  const std::int64_t k = op.a.cols;
  const std::int64_t longest = std::max({m, n, may_halve_k ? k : 0});
  // Cutting at a multiple of every kernel's tile keeps the second half aligned.
  const std::int64_t cut = longest > 1024 ? round_up(longest / 2, 256) : longest / 2;
  std::array<GemmOp, 2> parts = {op, op};
  for (int half = 0; half < 2; ++half) {
    const std::int64_t first = half * cut;
    const std::int64_t count = half == 0 ? cut : longest - cut;
    GemmOp& part = parts.at(half);
    if (longest == m) {
      part.a = op.a.block(first, 0, count, k);
      part.c = op.c.block(first, 0, count, n);
    } else if (longest == n) {
      part.b = op.b.block(0, first, k, count);
      part.c = op.c.block(0, first, m, count);
    } else {
      part.a = op.a.block(0, first, m, count);
      part.b = op.b.block(first, 0, count, n);
      if (half == 1) part.epilogue.beta = 1;
    }
  }
  return parts;
}

// Whether to run `op` in parts, each under a second. The rule reads no clock, so that equal
// products give equal bits.
bool is_long(const OpenDevice& open, const GemmOp& op, const Batch& batch,
             const std::string& kernel) {
  constexpr double for_a_plain_loop = 0x1p27;
  constexpr double least_of_a_product = 0x1p14;  // starting one takes as long
  const double each = static_cast<double>(op.c.rows) * static_cast<double>(op.c.cols) *
                      static_cast<double>(op.a.cols);
  const double multiply_adds =
      static_cast<double>(batch.count()) * std::max(each, least_of_a_product);
  if (multiply_adds <= for_a_plain_loop || std::max({op.c.rows, op.c.cols, batch.count()}) == 1) {
    return false;
  }
  const bool plain = kernel == "naive" || kernel == "coalesced" || kernel == "tiled";
  const double cores = open.device->info().is_cpu() ? open.threads : 128;
  return multiply_adds > cores * for_a_plain_loop * (plain ? 1 : 64);
}

// Calls `use` with the batch's one plan, or else with that of each product in turn.
void for_each_plan(Device& device, const GemmOp& op, const Batch& batch, const std::string& kernel,
                   const auto& reserve, const auto& use) {
  if (auto plan = plan_batch(device, op, batch, kernel))
    return use(*with_workspace(std::move(plan), reserve));
  batch.for_each(op, 0, batch.count(), [&](const GemmOp& each) {
    use(*with_workspace(plan_gemm(device, each, kernel), reserve));
  });
}

void run(OpenDevice& open, const GemmOp& op, const Batch& batch, const std::string& kernel,
         const std::function<void()>& poll) {
  if (poll && is_long(open, op, batch, kernel)) {
    std::array ops = batch.axes.empty() ? halves(op, false) : std::array{op, op};
    std::array batches = {batch, batch};
    if (!batch.axes.empty()) {
      batches[0].axes[0].count /= 2;
      batches[1].axes[0].count -= batches[0].axes[0].count;
      ops[1] = batch.at(op, batches[0].count());
      for (int half = 0; half < 2; ++half) fold(ops.at(half), batches.at(half));
    }
    run(open, ops[0], batches[0], kernel, poll);
    poll();
    return run(open, ops[1], batches[1], kernel, poll);
  }
  const auto reserve = [&](std::int64_t bytes) {
    return open.workspace.at_least(*open.device, bytes);
  };
  for_each_plan(*open.device, op, batch, kernel, reserve, [&](const KernelPlan& plan) {
    plan.enqueue(*open.stream, reserve(plan.workspace_bytes()));
    open.stream->synchronize();
  });
}

// Holds `later`'s further work back until `earlier` has done what it holds now.
void order(Device& device, Stream& earlier, Stream& later) {
  const std::unique_ptr<Event> event = device.create_event();
  earlier.mark(*event);
  later.wait_for(*event);
}

}  // namespace

void multiply_from_host(OpenDevice& open, const GemmOp& op, const std::string& kernel,
                        const std::function<void()>& poll, const Batch& batch) {
  if (open.device->info().is_cpu()) return run(open, op, batch, kernel, poll);
  if (!batch.axes.empty()) {
    return batch.for_each(op, 0, batch.count(), [&](const GemmOp& each) {
      if (poll) poll();
      multiply_from_host(open, each, kernel, poll);
    });
  }
  const auto room = [](ConstMatrixView host) {
    return padded_bytes(host.type, host.rows, host.cols);
  };
  const std::int64_t bytes = room(op.a) + room(op.b) + room(op.c);
  // Half of the memory is left for the kernel's workspace.
  if (bytes > open.operands.bytes() && std::max({op.c.rows, op.c.cols, op.a.cols}) > 1 &&
      bytes > (open.device->free_memory() + open.operands.bytes()) / 2) {
    for (const GemmOp& half : halves(op, true)) {
      if (poll) poll();
      multiply_from_host(open, half, kernel, poll);
    }
    return;
  }

  std::byte* next = open.operands.at_least(*open.device, bytes);
  const auto place = [&](ConstMatrixView host, bool needed) {
    const MatrixView view = padded_view(next, host.type, host.rows, host.cols, order_of(host));
    next += room(host);
    if (needed) enqueue_copy(*open.stream, host, view);
    return view;
  };
  GemmOp placed = op;
  placed.a = place(op.a, op.epilogue.alpha != 0);
  placed.b = place(op.b, op.epilogue.alpha != 0);
  placed.c = place(op.c, op.epilogue.beta != 0);
  run(open, placed, {}, kernel, poll);
  enqueue_copy(*open.stream, placed.c, op.c);
  open.stream->synchronize();
}

void multiply_in_place(Device& device, GemmOp op, const std::string& kernel,
                       const CallerStream& caller, const Batch& batch) {
  check_kernel(device, kernel, op.precision);
  const std::unique_ptr<Stream> stream = device.borrow_stream(caller.handle);
  for (void* other : caller.others) order(device, *device.borrow_stream(other), *stream);

  std::vector<Buffer> own;
  const auto allocate = [&](std::int64_t bytes) -> std::byte* {
    if (bytes == 0) return nullptr;
    if (caller.allocate) return static_cast<std::byte*>(caller.allocate(bytes));
    return own.emplace_back(device.allocate(bytes)).get();
  };
  const auto convert = [&](ConstMatrixView from, MatrixView to) {
    stream->run(ConvertOp{from, to});
  };
  Batch used = batch;
  const auto stand_in = [&](ConstMatrixView view, BatchStride stride, DType type, bool needed) {
    MatrixView copy = padded_view(nullptr, type, view.rows, view.cols, order_of(view));
    copy.data = allocate(restride(used, stride, copy) + padded_bytes(type, view.rows, view.cols));
    if (needed) copy_each(view, batch, copy, used, stride, convert);
    return copy;
  };
  const DType storage = storage_type(op.precision);
  const DType real = accumulator_type(op.precision);
  const MatrixView c = op.c;
  if (c.type != storage && c.type != real) {
    op.c = stand_in(c, &BatchAxis::c_stride, real, op.epilogue.beta != 0);
  }
  for (const auto& [operand, stride] :
       {std::pair(&op.a, &BatchAxis::a_stride), std::pair(&op.b, &BatchAxis::b_stride)}) {
    if (operand->type != storage || may_overlap(*operand, stride, op.c, used)) {
      *operand = stand_in(*operand, stride, storage, op.epilogue.alpha != 0);
    }
  }
  // A matrix that is aligned differently from those before it may need more workspace.
  std::byte* workspace = nullptr;
  std::int64_t room = 0;
  const auto reserve = [&](std::int64_t bytes) {
    if (bytes <= room) return;
    workspace = allocate(bytes);
    room = bytes;
  };
  for_each_plan(device, op, used, kernel, reserve,
                [&](const KernelPlan& plan) { plan.enqueue(*stream, workspace); });
  if (op.c.type != c.type) copy_each(op.c, used, c, batch, &BatchAxis::c_stride, convert);

  for (void* other : caller.others) order(device, *stream, *device.borrow_stream(other));
  if (!caller.allocate) stream->synchronize();
}

std::pair<std::intptr_t, std::intptr_t> extent(ConstMatrixView view) {
  const std::int64_t size = size_of(view.type);
  const std::int64_t down = (view.rows - 1) * view.row_stride * size;
  const std::int64_t across = (view.cols - 1) * view.col_stride * size;
  const auto start = reinterpret_cast<std::intptr_t>(view.data);
  return {start + std::min<std::int64_t>(down, 0) + std::min<std::int64_t>(across, 0),
          start + std::max<std::int64_t>(down, 0) + std::max<std::int64_t>(across, 0) + size};
}

bool may_overlap(ConstMatrixView operand, ConstMatrixView c) {
  if (operand.empty() || c.empty()) return false;
  const auto [first, end] = extent(operand);
  const auto [c_first, c_end] = extent(c);
  if (end <= c_first || c_end <= first) return false;

  for (ConstMatrixView* view : {&operand, &c}) {
    if (order_of(*view) == Order::column_major) *view = view->transposed();
  }
  const std::int64_t pitch = c.row_stride * size_of(c.type);
  if (operand.type != c.type || operand.col_stride != 1 || c.col_stride != 1 ||
      operand.row_stride != c.row_stride || pitch <= 0) {
    return true;
  }
  const std::int64_t shift = ((first - c_first) % pitch + pitch) % pitch;
  return shift < c.cols * size_of(c.type) || shift + operand.cols * size_of(c.type) > pitch;
}

}  // namespace gemmate
