#include "backends/cpu/instruction_set.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "core/process.h"
#include "core/text.h"
#include "device/self_test/known_answers.h"
#include "gemmate/error.h"

namespace gemmate::cpu {
namespace {

using Sets = std::vector<const InstructionSet*>;

#if defined(__x86_64__)
InstructionSet extended(const char* name, const MicroKernel& bf16) {
  InstructionSet set = avx512;
  set.name = name;
  set.bf16 = &bf16;
  return set;
}

bool amx_is_usable() {
  std::array<unsigned, 4> registers{};
  auto& [eax, ebx, ecx, edx] = registers;
  constexpr unsigned bf16_and_tiles = 1U << 22 | 1U << 24;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  // Linux saves tile registers only for a process that has asked: ARCH_REQ_XCOMP_PERM.
  constexpr int request_permission = 0x1023;
  constexpr int tile_data = 18;
  return (edx & bf16_and_tiles) == bf16_and_tiles &&
         syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}
#endif

Sets supported_sets() {
  Sets sets = {&portable};
#if defined(__x86_64__)
  // These checks include the operating system's support. Every CPU with AVX2 has F16C.
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(&avx2);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512vl") ||
      !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) {
    return sets;
  }
  sets.push_back(&avx512);
  if (!__builtin_cpu_supports("avx512bf16")) return sets;
  sets.push_back(&per_process([] { return extended("avx512bf16", avx512bf16_kernel); }));
  if (amx_is_usable()) sets.push_back(&per_process([] { return extended("amx", amx_kernel); }));
#endif
  return sets;
}

Sets allowed_sets() {
  Sets sets = supported_sets();
  const char* setting = std::getenv("GEMMATE_CPU_ISA");
  if (setting == nullptr || *setting == '\0') return sets;
  std::vector<std::string> names;
  for (const InstructionSet* set : sets) {
    names.emplace_back(set->name);
    if (names.back() == setting) return {sets.begin(), sets.begin() + std::ssize(names)};
  }
  throw InputError(concat("GEMMATE_CPU_ISA is '", setting,
                          "', which this CPU does not run; unset it, or use one of ", join(names)));
}

/// vdpbf16ps does twice the work of an FMA on AMD's cores, and less than one on Intel's.
bool beats_widening(const InstructionSet& set) {
#if defined(__x86_64__)
  if (__builtin_cpu_is("amd")) return set.bf16 != nullptr;
#endif
  return std::string_view(set.name) == "amx";
}

thread_local bool only_portable = false;

struct PortableScope final : Interface {
  PortableScope() { only_portable = true; }
  ~PortableScope() override { only_portable = false; }
};

}  // namespace

std::span<const InstructionSet* const> instruction_sets() {
  const std::span<const InstructionSet* const> sets = per_process([] { return allowed_sets(); });
  return only_portable ? sets.first(1) : sets;
}

const InstructionSet& best_set(Precision precision) {
  auto set = instruction_sets().rbegin();
  if (precision == Precision::bf16 && beats_widening(**set)) return **set;
  while ((*set)->bf16 != nullptr) ++set;
  return **set;
}

const InstructionSet& best_set(const GemmOp& op) {
  const InstructionSet& set = best_set(op.precision);
  // Widening has its own ways for a thin C, whose time goes into reading the large operand.
  const bool thin = std::min(op.c.rows, op.c.cols) < 32;
  return thin && !set.kernel(op.precision).is_bound_by_memory ? best_set(Precision::f32) : set;
}

const LayerLoops& layer_loops(DType type) {
  const auto& loops = instruction_sets().back()->layer_loops;
  if (type == DType::f64) return loops.f64;
  if (type == DType::f32) return loops.f32;
  return type == DType::bf16 ? loops.bf16 : loops.f16;
}

}  // namespace gemmate::cpu

std::unique_ptr<gemmate::Interface> gemmate::use_portable_cpu_kernels() {
  return std::make_unique<cpu::PortableScope>();
}
