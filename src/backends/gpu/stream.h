#pragma once

#include <memory>

#include "backends/gpu/launcher.h"
#include "device/device.h"

namespace gemmate::gpu {

/// Throws InputError if the memory is not there.
Buffer allocate_on(const GpuTraits& gpu, std::int64_t bytes);

std::unique_ptr<Stream> make_stream(const GpuTraits& gpu);
std::unique_ptr<Stream> wrap_stream(const GpuTraits& gpu, StreamHandle borrowed);
std::unique_ptr<Event> make_event(const GpuTraits& gpu);

/// The runtime's handle of a stream that one of these made.
StreamHandle handle_of(Stream& stream);

}  // namespace gemmate::gpu
