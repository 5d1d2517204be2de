#include "device/whole_step.h"

#include <cstdlib>
#include <string_view>

#include "core/text.h"
#include "gemmate/error.h"

namespace gemmate {

std::unique_ptr<WholeStepPlan> Device::claim_whole_step(const WholeStepOp& /*op*/) {
  return nullptr;
}

std::unique_ptr<WholeStepPlan> plan_whole_step(Device& device, WholeStepOp op) {
  const char* setting = std::getenv("GEMMATE_WHOLE_STEP");
  const std::string_view text = setting != nullptr ? setting : "auto";
  if (text == "off") return nullptr;
  if (text != "auto" && text != "on") {
    throw InputError(concat("GEMMATE_WHOLE_STEP is '", text, "'; use auto, on or off"));
  }
  op.forced = text == "on";
  return device.claim_whole_step(op);
}

}  // namespace gemmate
