#include "data/loader.h"

#include <algorithm>

#include "core/numbers.h"
#include "core/views.h"
#include "device/registry.h"

namespace gemmate {
namespace {

Matrix means_and_scales(const Scaling& scaling, DType type) {
  std::vector<double> values = scaling.mean;
  for (const double deviation : scaling.deviation) values.push_back(1 / deviation);
  return {type, row_major(values.data(), 2, static_cast<std::int64_t>(scaling.mean.size()))};
}

}  // namespace

Loader::Loader(Device& device, const Samples& samples, const Scaling& scaling,
               const Options& options)
    : device_(device),
      samples_(samples),
      options_(options),
      target_bytes_(samples.labels.empty()
                        ? samples.targets.cols * size_of(accumulator_type(options.precision))
                        : std::int64_t{sizeof(std::int32_t)}),
      copy_stream_(device.create_stream()),
      host_scaling_(means_and_scales(scaling, accumulator_type(options.precision))) {
  gather_.from = samples.features;
  gather_.from.col_stride = 1;
  ConstMatrixView scaling_view = host_scaling_.view();
  if (!options.resident) {
    host_ = open_device("cpu", options.threads);
    host_stream_ = host_->create_stream();
  } else if (!device.info().is_cpu()) {
    device_features_ = upload(gather_.from);
    gather_.from.data = device_features_.get();
    gather_.from.row_stride = gather_.from.cols;
    device_scaling_ = upload(scaling_view);
    scaling_view.data = device_scaling_.get();
  }
  gather_.mean = scaling_view.data;
  gather_.scale = scaling_view.block(1, 0, 1, scaling_view.cols).data;

  const std::int64_t bytes = offsets(options.most_rows).end;
  for (Slot& slot : slots_) {
    slot = {device.allocate_pinned(bytes),
            device.info().is_cpu() ? Buffer() : device.allocate(bytes), device.create_event(),
            device.create_event()};
  }
}

Buffer Loader::upload(ConstMatrixView matrix) {
  const Matrix dense = matrix.row_stride == matrix.cols ? Matrix() : Matrix(matrix.type, matrix);
  const std::int64_t bytes = matrix.rows * matrix.cols * size_of(matrix.type);
  Buffer buffer = device_.allocate(bytes);
  copy_stream_->copy(buffer.get(), dense.rows() > 0 ? dense.view().data : matrix.data, bytes);
  copy_stream_->synchronize();
  return buffer;
}

Loader::Offsets Loader::offsets(std::int64_t rows) const {
  constexpr std::int64_t alignment = 256;
  const std::int64_t feature_bytes =
      round_up(samples_.features.cols, row_padding) * size_of(storage_type(options_.precision));
  Offsets at{};
  at.rows = round_up(options_.most_steps * std::int64_t{sizeof(StepScalars)}, alignment);
  at.targets = at.rows + round_up(rows * std::int64_t{sizeof(std::int64_t)}, alignment);
  at.features = at.targets + round_up(rows * target_bytes_, alignment);
  at.end = at.features + (options_.resident ? 0 : rows * feature_bytes);
  return at;
}

void Loader::gather_targets(std::span<const std::int64_t> rows, std::byte* to) const {
  if (!samples_.labels.empty()) {
    std::ranges::transform(rows, reinterpret_cast<std::int32_t*>(to),
                           [&](std::int64_t row) { return samples_.labels[row]; });
    return;
  }
  const std::int64_t width = samples_.targets.cols;
  if (width == 0) return;
  for (const std::int64_t row : rows) {
    copy_matrix(samples_.targets.block(row, 0, 1, width),
                {to, accumulator_type(options_.precision), 1, width, width, 1});
    to += target_bytes_;
  }
}

Delivery Loader::load(std::span<const std::int64_t> rows, std::span<const StepScalars> scalars) {
  Delivery delivery{.slot = next_slot_, .target_bytes = target_bytes_, .gather = gather_};
  const Slot& slot = slots_[next_slot_];
  next_slot_ = (next_slot_ + 1) % slots;
  slot.released->wait();

  const auto count = static_cast<std::int64_t>(rows.size());
  const Offsets at = offsets(count);
  std::byte* const host = slot.pinned.get();
  std::byte* const device = slot.on_device ? slot.on_device.get() : host;
  std::ranges::copy(scalars, reinterpret_cast<StepScalars*>(host));
  std::ranges::copy(rows, reinterpret_cast<std::int64_t*>(host + at.rows));
  gather_targets(rows, host + at.targets);
  if (!options_.resident) {
    const std::int64_t width = samples_.features.cols;
    GatherOp gather = gather_;
    gather.rows = rows.data();
    gather.to = {host + at.features,
                 storage_type(options_.precision),
                 count,
                 width,
                 round_up(width, row_padding),
                 1};
    host_stream_->run(gather);
    delivery.features = gather.to;
    delivery.features.data = device + at.features;
  }
  if (slot.on_device) {
    copy_stream_->copy(device, host, at.end);
    copy_stream_->mark(*slot.copied);
  }

  delivery.scalars = reinterpret_cast<const StepScalars*>(device);
  delivery.gather.rows = reinterpret_cast<const std::int64_t*>(device + at.rows);
  delivery.targets = device + at.targets;
  return delivery;
}

void Loader::acquire(const Delivery& delivery, Stream& stream) {
  stream.wait_for(*slots_[delivery.slot].copied);
}

void Loader::release(const Delivery& delivery, Stream& stream) {
  stream.mark(*slots_[delivery.slot].released);
}

}  // namespace gemmate
