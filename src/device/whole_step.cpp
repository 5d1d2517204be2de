#include "device/whole_step.h"

#include <cstdlib>
#include <string_view>

#include "core/text.h"
#include "device/fused_ops.h"
#include "gemmate/error.h"

namespace gemmate {
namespace {

std::string_view setting() {
  const char* given = std::getenv("GEMMATE_WHOLE_STEP");
  const std::string_view text = given != nullptr ? given : "auto";
  if (text != "auto" && text != "on" && text != "off") {
    throw InputError(concat("GEMMATE_WHOLE_STEP is '", text, "'; use auto, on or off"));
  }
  return text;
}

}  // namespace

std::unique_ptr<WholeStepPlan> Device::claim_whole_step(const WholeStepOp& /*op*/) {
  return nullptr;
}

bool plain_ops_forced() { return setting() == "off"; }

std::unique_ptr<WholeStepPlan> plan_whole_step(Device& device, WholeStepOp op) {
  if (plain_ops_forced()) return nullptr;
  // A device on which a kernel gave wrong answers keeps to those that were checked.
  if (!device.failed_kernels.empty()) return nullptr;
  op.forced = setting() == "on";
  return device.claim_whole_step(op);
}

}  // namespace gemmate
