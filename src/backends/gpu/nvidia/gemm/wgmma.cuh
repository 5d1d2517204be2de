#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "gemmate/types.h"

// wgmma: four warps multiply 64 x N sums by 32 bytes of k, straight from shared memory and in the
// background. Tiles there are rows of 128 bytes with the 128-byte swizzle, as TMA leaves them.
namespace gemmate::gpu {

/// A tile is made of boxes of 64 rows. A k-major box is 64 lines; the other kind is 64 of k, by 64
/// lines.
inline constexpr unsigned box_bytes = 64 * 128;

/// Describes the `slice`th 32 bytes of k of the tile at `address`.
template <bool KMajor>
__device__ __forceinline__ std::uint64_t describe_slice(unsigned address, int slice) {
  constexpr std::uint64_t swizzle_128 = std::uint64_t{1} << 62;
  constexpr std::uint64_t between_8_rows = std::uint64_t{8 * 128 / 16} << 32;
  constexpr unsigned between_boxes = box_bytes / 16 << 16;
  const unsigned start = (address & 0x3FFFF) / 16 + slice * (KMajor ? 32 : 16 * 128) / 16;
  return swizzle_128 | between_8_rows | (between_boxes + start);
}

/// Comes between ordinary uses of the sums and a wgmma.
__device__ __forceinline__ void wgmma_begin() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving uses of the sums across a wait.
template <int Count>
__device__ __forceinline__ void pin(float (&sums)[Count]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <std::integral Word, int Count>
__device__ __forceinline__ void pin(Word (&words)[Count]) {
#pragma unroll
  for (Word& word : words) asm volatile("" : "+r"(word)::"memory");
}

// The instruction names each of its registers.
// clang-format off
#define GEMMATE_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define GEMMATE_NAMES_16 GEMMATE_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define GEMMATE_NAMES_24 GEMMATE_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define GEMMATE_NAMES_32 GEMMATE_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define GEMMATE_NAMES_40 GEMMATE_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define GEMMATE_NAMES_48 GEMMATE_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define GEMMATE_NAMES_56 GEMMATE_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define GEMMATE_NAMES_64 GEMMATE_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define GEMMATE_NAMES_72 GEMMATE_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define GEMMATE_NAMES_80 GEMMATE_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define GEMMATE_NAMES_88 GEMMATE_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define GEMMATE_NAMES_96 GEMMATE_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define GEMMATE_NAMES_104 GEMMATE_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define GEMMATE_NAMES_112 GEMMATE_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define GEMMATE_NAMES_120 GEMMATE_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define GEMMATE_NAMES_128 GEMMATE_NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define GEMMATE_SUMS_AT(in, i) in(sums[i]), in(sums[i + 1]), in(sums[i + 2]), in(sums[i + 3]), \
                               in(sums[i + 4]), in(sums[i + 5]), in(sums[i + 6]), in(sums[i + 7])
#define GEMMATE_SUMS_8(in) GEMMATE_SUMS_AT(in, 0)
#define GEMMATE_SUMS_16(in) GEMMATE_SUMS_8(in), GEMMATE_SUMS_AT(in, 8)
#define GEMMATE_SUMS_24(in) GEMMATE_SUMS_16(in), GEMMATE_SUMS_AT(in, 16)
#define GEMMATE_SUMS_32(in) GEMMATE_SUMS_24(in), GEMMATE_SUMS_AT(in, 24)
#define GEMMATE_SUMS_40(in) GEMMATE_SUMS_32(in), GEMMATE_SUMS_AT(in, 32)
#define GEMMATE_SUMS_48(in) GEMMATE_SUMS_40(in), GEMMATE_SUMS_AT(in, 40)
#define GEMMATE_SUMS_56(in) GEMMATE_SUMS_48(in), GEMMATE_SUMS_AT(in, 48)
#define GEMMATE_SUMS_64(in) GEMMATE_SUMS_56(in), GEMMATE_SUMS_AT(in, 56)
#define GEMMATE_SUMS_72(in) GEMMATE_SUMS_64(in), GEMMATE_SUMS_AT(in, 64)
#define GEMMATE_SUMS_80(in) GEMMATE_SUMS_72(in), GEMMATE_SUMS_AT(in, 72)
#define GEMMATE_SUMS_88(in) GEMMATE_SUMS_80(in), GEMMATE_SUMS_AT(in, 80)
#define GEMMATE_SUMS_96(in) GEMMATE_SUMS_88(in), GEMMATE_SUMS_AT(in, 88)
#define GEMMATE_SUMS_104(in) GEMMATE_SUMS_96(in), GEMMATE_SUMS_AT(in, 96)
#define GEMMATE_SUMS_112(in) GEMMATE_SUMS_104(in), GEMMATE_SUMS_AT(in, 104)
#define GEMMATE_SUMS_120(in) GEMMATE_SUMS_112(in), GEMMATE_SUMS_AT(in, 112)
#define GEMMATE_SUMS_128(in) GEMMATE_SUMS_120(in), GEMMATE_SUMS_AT(in, 120)

#define GEMMATE_WGMMA_AS(count, form, in, tiles, flag, rest)                                \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;\n"                          \
               "wgmma.mma_async.sync.aligned." form " {" GEMMATE_NAMES_##count "}, " tiles  \
               ", add" rest "; }"                                                           \
               : GEMMATE_SUMS_##count(in)                                                   \
               : "l"(a_slice), "l"(b_slice), "r"(int{add}), "n"(int{!AKMajor}),             \
                 "n"(int{!BKMajor}))
#define GEMMATE_WGMMA(count, shape, tiles, flag, turns)                                     \
  if constexpr (Count == count && std::is_same_v<T, BFloat16>)                              \
    GEMMATE_WGMMA_AS(count, shape "k16.f32.bf16.bf16", "+f", tiles, flag, ", 1, 1" turns);  \
  if constexpr (Count == count && std::is_same_v<T, Half>)                                  \
    GEMMATE_WGMMA_AS(count, shape "k16.f32.f16.f16", "+f", tiles, flag, ", 1, 1" turns);    \
  if constexpr (Count == count && std::is_same_v<T, float>)                                 \
    GEMMATE_WGMMA_AS(count, shape "k8.f32.tf32.tf32", "+f", tiles, flag, ", 1, 1");         \
  if constexpr (Count == count && std::is_same_v<Sum, int>)                                 \
    GEMMATE_WGMMA_AS(count, shape "k32.s32.s8.s8", "+r", tiles, flag, "")
#define GEMMATE_WGMMA_FROM_REGISTERS(count, shape, operands)                                \
  if constexpr (Count == count)                                                             \
    asm volatile("wgmma.mma_async.sync.aligned." shape "k8.f32.tf32.tf32 {"                 \
                 GEMMATE_NAMES_##count "}, " operands ", 1, 1, 1;"                          \
                 : GEMMATE_SUMS_##count("+f")                                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b_slice))
// clang-format on

/// Starts the product of `Slices` slices of the tiles at `a` and `b`, which have four. It is added
/// to `sums` if `accumulate`, and else replaces them. With sums of int, the tiles hold int8.
template <class T, bool AKMajor, bool BKMajor, int Slices, class Sum, int Count>
__device__ __forceinline__ void wgmma_slices(Sum (&sums)[Count], unsigned a, unsigned b, int first,
                                             bool accumulate) {
  static_assert(Count % 8 == 0 && Count >= 16 && Count <= 128 && Count != 24 && Count != 120);
  static_assert(sizeof(T) == 2 || (AKMajor && BKMajor), "only 16-bit tiles can be turned");
#pragma unroll
  for (int i = 0; i < Slices; ++i) {
    const std::uint64_t a_slice = describe_slice<AKMajor>(a, first + i);
    const std::uint64_t b_slice = describe_slice<BKMajor>(b, first + i);
    const bool add = accumulate || i > 0;
    GEMMATE_WGMMA(16, "m64n32", "%16, %17", "%18", ", %19, %20");
    GEMMATE_WGMMA(32, "m64n64", "%32, %33", "%34", ", %35, %36");
    GEMMATE_WGMMA(40, "m64n80", "%40, %41", "%42", ", %43, %44");
    GEMMATE_WGMMA(48, "m64n96", "%48, %49", "%50", ", %51, %52");
    GEMMATE_WGMMA(56, "m64n112", "%56, %57", "%58", ", %59, %60");
    GEMMATE_WGMMA(64, "m64n128", "%64, %65", "%66", ", %67, %68");
    GEMMATE_WGMMA(72, "m64n144", "%72, %73", "%74", ", %75, %76");
    GEMMATE_WGMMA(80, "m64n160", "%80, %81", "%82", ", %83, %84");
    GEMMATE_WGMMA(88, "m64n176", "%88, %89", "%90", ", %91, %92");
    GEMMATE_WGMMA(96, "m64n192", "%96, %97", "%98", ", %99, %100");
    GEMMATE_WGMMA(104, "m64n208", "%104, %105", "%106", ", %107, %108");
    GEMMATE_WGMMA(112, "m64n224", "%112, %113", "%114", ", %115, %116");
    GEMMATE_WGMMA(128, "m64n256", "%128, %129", "%130", ", %131, %132");
  }
}

/// Adds one slice in tf32, of which each warp holds A's 16 lines as mma.sync would.
template <int Count>
__device__ __forceinline__ void wgmma_from_registers(float (&sums)[Count], const unsigned (&a)[4],
                                                     unsigned b, int slice) {
  static_assert(Count % 32 == 0 && Count <= 128);
  const std::uint64_t b_slice = describe_slice<true>(b, slice);
  GEMMATE_WGMMA_FROM_REGISTERS(32, "m64n64", "{%32, %33, %34, %35}, %36");
  GEMMATE_WGMMA_FROM_REGISTERS(64, "m64n128", "{%64, %65, %66, %67}, %68");
  GEMMATE_WGMMA_FROM_REGISTERS(96, "m64n192", "{%96, %97, %98, %99}, %100");
  GEMMATE_WGMMA_FROM_REGISTERS(128, "m64n256", "{%128, %129, %130, %131}, %132");
}

}  // namespace gemmate::gpu
