#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "device/device.h"
#include "dropin/gpu_offer.h"

namespace gemmate::dropin {

/// What the dispatcher needs of the GPU that a program is using. Any thread may call it.
class GpuContext : public Interface {
 public:
  /// Multiply-adds a second of the vendor's GEMM, at its best.
  virtual double native_rate(Precision precision) const = 0;
  /// While the result lives, this thread may allocate without ending somebody's capture of a graph.
  virtual std::unique_ptr<Interface> permit_during_capture() = 0;
  virtual bool is_capturing(void* stream) = 0;
  /// Slow: it may run the known-answer test. It may be called again.
  virtual std::unique_ptr<Device> open() = 0;
  /// For the work that is enqueued on `stream` while the result lives. Null if memory is short.
  virtual Buffer workspace(void* stream, std::int64_t bytes) = 0;
};

/// Decides which of one GPU's products to take, and enqueues those.
class GpuDispatcher {
 public:
  explicit GpuDispatcher(std::unique_ptr<GpuContext> context) : context_(std::move(context)) {}

  Refusal take(const GpuOffer& offer);

 private:
  using Plans = std::vector<std::unique_ptr<KernelPlan>>;
  /// All of a call that its plan may depend on.
  using Kind = std::array<std::int64_t, 15>;
  struct Verdict {
    bool declined;
    int calls_left;
  };

  static Kind kind_of(const GpuOffer& offer);
  Refusal earlier_refusal(const Kind& kind);
  Refusal open(void* stream, double native_seconds);
  Refusal plan(const GpuOffer& offer, const Kind& kind, double native_seconds, Plans& plans);
  Refusal enqueue(const GpuOffer& offer, const Kind& kind, const Plans& plans);
  bool needs_verdict(const Kind& kind, void* stream);

  std::unique_ptr<GpuContext> context_;
  std::mutex mutex_;  // for the rest
  std::unique_ptr<Device> device_;
  std::string open_error_;
  // Opening is slow, so after each shortage it pauses twice as long. The pause is counted in the
  // predicted time of the products passed on, of which the attempts are then an ever smaller part.
  double pause_left_s_ = 0;
  double next_pause_s_ = 1;
  std::map<Kind, Refusal> refusals_;
  std::map<Kind, Verdict> verdicts_;
};

}  // namespace gemmate::dropin
