#include "dropin/run/gpu_dispatcher.h"

#include <algorithm>
#include <iostream>

#include "core/text.h"
#include "device/planning.h"
#include "device/self_test/known_answers.h"
#include "dropin/run/failure.h"

namespace gemmate::dropin {
namespace {

// A prediction is not exact, and a wrong one must not slow the program.
constexpr double least_gain = 1.15;
// What planning and about ten launches cost the host beyond cuBLAS's one. A program that waits for
// each product, or whose host sets the pace, pays that in full.
constexpr double host_seconds = 50e-6;
constexpr std::size_t most_refusals_kept = 4096;
// The device judges the operands, and ours is slower than cuBLAS when it declines them. So one call
// in this many of a kind waits for the verdict, which holds for the others. It reads no clock.
constexpr int calls_a_verdict = 32;

constexpr Refusal short_of_memory = "the GPU is short of memory";

/// As the transposed product, so that C lies by rows and the bias has one for each column.
GemmOp op_of(const GpuOffer& offer, std::int64_t item) {
  BlasCall call = offer.call;
  const std::int64_t bytes = item * size_of(call.type);
  call.a = static_cast<const std::byte*>(call.a) + offer.a_step * bytes;
  call.b = static_cast<const std::byte*>(call.b) + offer.b_step * bytes;
  call.c = static_cast<std::byte*>(call.c) + offer.c_step * bytes;
  return {call.b_view().transposed(), call.a_view().transposed(), call.c_view().transposed(),
          call.precision(), Epilogue{.alpha = call.alpha, .beta = call.beta, .bias = offer.bias}};
}

}  // namespace

Refusal GpuDispatcher::take(const GpuOffer& offer) {
  const BlasCall& call = offer.call;
  const double native_seconds = call.multiply_adds() / context_->native_rate(call.precision());
  if (native_seconds <= host_seconds || call.alpha == 0 || offer.batch == 0) return too_small;
  const Kind kind = kind_of(offer);
  if (const Refusal refusal = earlier_refusal(kind)) return refusal;
  if (offer.last_check != nullptr) {
    if (const Refusal refusal = offer.last_check(offer.subject)) return refusal;
  }
  try {
    const auto permission = context_->permit_during_capture();
    Plans plans;
    if (const Refusal refusal = plan(offer, kind, native_seconds, plans)) return refusal;
    return enqueue(offer, kind, plans);
  } catch (const std::exception& error) {
    return refusal_for(error);
  }
}

GpuDispatcher::Kind GpuDispatcher::kind_of(const GpuOffer& offer) {
  const BlasCall& call = offer.call;
  const auto alignment = [](const void* data) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(data) | 32;
    return data != nullptr ? static_cast<std::int64_t>(address & -address) : 0;
  };
  return {call.m,
          call.n,
          call.k,
          size_of(call.type),
          call.a_form,
          call.b_form,
          call.lda,
          call.ldb,
          call.ldc,
          alignment(call.a),
          alignment(call.b),
          alignment(call.c),
          alignment(offer.bias),
          call.beta != 0,
          offer.batch > 1 ? 1 + (offer.a_step | offer.b_step | offer.c_step) % 8 : 0};
}

Refusal GpuDispatcher::earlier_refusal(const Kind& kind) {
  const std::lock_guard lock(mutex_);
  if (!open_error_.empty()) return open_error_.c_str();
  if (const auto verdict = verdicts_.find(kind); verdict != verdicts_.end()) {
    if (--verdict->second.calls_left == 0) {
      verdicts_.erase(verdict);
    } else if (verdict->second.declined) {
      return "its operands did not suit the emulation a few calls ago";
    }
  }
  const auto found = refusals_.find(kind);
  return found != refusals_.end() ? found->second : nullptr;
}

Refusal GpuDispatcher::open(void* stream, double native_seconds) {
  if (device_ != nullptr) return nullptr;
  if (!open_error_.empty()) return open_error_.c_str();
  pause_left_s_ -= native_seconds;
  if (pause_left_s_ > 0) return short_of_memory;
  // Opening frees memory, which waits for the whole GPU.
  if (context_->is_capturing(stream)) return "a graph was captured before any large product ran";
  try {
    std::unique_ptr<Device> device = context_->open();
    // A kernel that had no room for its test would be left out for good.
    if (std::ranges::none_of(device->failed_kernels, is_shortage, &KernelFailure::message)) {
      device_ = std::move(device);
      return nullptr;
    }
  } catch (const std::exception& error) {
    if (!is_shortage(error.what())) {
      open_error_ = error.what();
      std::cerr << concat("gemmate: taking no products on a GPU: ", open_error_, "\n");
      return open_error_.c_str();
    }
  }
  pause_left_s_ = next_pause_s_;
  next_pause_s_ *= 2;
  return short_of_memory;
}

Refusal GpuDispatcher::plan(const GpuOffer& offer, const Kind& kind, double native_seconds,
                            Plans& plans) {
  const std::lock_guard lock(mutex_);
  const double batch_seconds = native_seconds * static_cast<double>(offer.batch);
  if (const Refusal refusal = open(offer.stream, batch_seconds)) return refusal;
  for (std::int64_t item = 0; item < offer.batch; ++item) {
    const double gain =
        plans.emplace_back(plan_gemm(*device_, op_of(offer, item)))->gain_over_native();
    if (gain > least_gain && native_seconds * (1 - 1 / gain) > host_seconds) continue;
    if (refusals_.size() == most_refusals_kept) refusals_.clear();
    return refusals_[kind] = gain > least_gain ? too_small : no_gain;
  }
  return nullptr;
}

Refusal GpuDispatcher::enqueue(const GpuOffer& offer, const Kind& kind, const Plans& plans) {
  std::int64_t bytes = 1;
  for (const auto& plan : plans) bytes = std::max(bytes, plan->workspace_bytes());
  const Buffer workspace = context_->workspace(offer.stream, bytes);
  if (workspace == nullptr) return short_of_memory;
  const std::unique_ptr<Stream> stream = device_->borrow_stream(offer.stream);
  *offer.spoiled = offer.call.beta != 0;
  for (const auto& plan : plans) plan->enqueue(*stream, workspace.get());
  if (needs_verdict(kind, offer.stream)) {
    const bool declined = plans.back()->declined(*stream, workspace.get());
    const std::lock_guard lock(mutex_);
    if (verdicts_.size() == most_refusals_kept) verdicts_.clear();
    verdicts_[kind] = {declined, calls_a_verdict};
  }
  *offer.spoiled = false;
  return nullptr;
}

bool GpuDispatcher::needs_verdict(const Kind& kind, void* stream) {
  const std::lock_guard lock(mutex_);
  return !verdicts_.contains(kind) && !context_->is_capturing(stream);
}

}  // namespace gemmate::dropin
