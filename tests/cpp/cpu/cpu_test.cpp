#include <gtest/gtest.h>
#include <omp.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <thread>
#include <utility>
#include <vector>

#include "backends/cpu/instruction_set.h"
#include "backends/cpu/ops/functions.h"
#include "core/host.h"
#include "core/team.h"
#include "device/planning.h"
#include "device/registry.h"
#include "gemmate/gemm.h"
#include "support/child.h"

extern "C" void cblas_sgemm(int, int, int, int, int, int, float, const float*, int, const float*,
                            int, float, float*, int);

namespace gemmate::cpu {
namespace {

// A and B hold small integers, so every kernel's sums are exact.
struct Product {
  static constexpr int side = 150;
  std::vector<float> a, b, c, expected;

  explicit Product(int seed) : a(std::size_t{side} * side), b(a), c(a.size(), NAN), expected(a) {
    for (std::size_t i = 0; i < a.size(); ++i) {
      a[i] = static_cast<float>(random_bits(seed, 2 * i) % 9) - 4;
      b[i] = static_cast<float>(random_bits(seed, 2 * i + 1) % 9) - 4;
    }
    for (int i = 0; i < side * side; ++i) {
      for (int j = 0; j < side; ++j) expected[i / side * side + j] += a[i] * b[i % side * side + j];
    }
  }

  bool right_on(Device& device) {
    const auto plan =
        plan_gemm(device, {row_major(a.data(), side, side), row_major(b.data(), side, side),
                           row_major(c.data(), side, side)});
    plan->enqueue(*device.create_stream(), device.allocate(plan->workspace_bytes()).get());
    return right();
  }

  bool right_by_blas() {
    cblas_sgemm(101, 111, 111, side, side, side, 1, a.data(), side, b.data(), side, 0, c.data(),
                side);
    return right();
  }

  bool right_by_gemm(const char* kernel = "auto") {
    gemm(row_major(a.data(), side, side), row_major(b.data(), side, side),
         row_major(c.data(), side, side), {.kernel = kernel, .device = "cpu", .threads = 2});
    return right();
  }

  bool right() { return std::exchange(c, std::vector<float>(c.size(), NAN)) == expected; }
};

TEST(CpuKernels, AutoMultipliesPairsOfBf16OnAmdUnlessCIsThin) {
  if (instruction_sets().back()->name != std::string_view("avx512bf16")) {
    GTEST_SKIP() << "this CPU has AMX, or no avx512bf16";
  }
  const std::unique_ptr<Device> device = open_device("cpu", 1);
  const auto kernel = [&](std::int64_t m, std::int64_t n) {
    Matrix a(DType::bf16, m, 64);
    Matrix b(DType::bf16, 64, n);
    Matrix c(DType::f32, m, n);
    return device->plan_auto({a.view(), b.view(), c.view(), Precision::bf16})->kernel();
  };
  const bool amd = device->info().name.find("AMD") != std::string::npos;
  EXPECT_EQ(kernel(64, 64), amd ? "avx512bf16" : "avx512");
  EXPECT_EQ(kernel(4, 64), "avx512");
  EXPECT_EQ(kernel(64, 1), "avx512");
}

// CTest also runs this with OMP_PROC_BIND, which ties the main thread to one core.
TEST(CpuThreads, MayUseEveryCpuThatTheProgramStartedWith) {
  int cpus = 0;
  for (const std::vector<int>& core : allowed_cores()) cpus += static_cast<int>(core.size());
  EXPECT_EQ(cpus, omp_get_num_procs());
}

TEST(CpuThreads, StayOnTheCoreThatTheProgramChoosesLater) {
  const int last = allowed_cores().back().back();
  EXPECT_TRUE(test::holds_in_child([=] {
    cpu_set_t one{};
    CPU_SET(last, &one);
    return sched_setaffinity(0, sizeof one, &one) == 0 && default_thread_count() == 1;
  }));
}

TEST(CpuThreads, AnyCountGivesTheProduct) {
  Product product(1);
  for (const int threads : {1, 2, 4, 5, 6, 16, 40}) {
    EXPECT_TRUE(product.right_on(*open_device("cpu", threads))) << threads;
  }
}

TEST(CpuThreads, SeveralCallersAtOnceAreSafe) {
  const auto device = open_device("cpu", 2);
  std::vector<std::jthread> callers;
  callers.reserve(4);
  for (int seed = 0; seed < 4; ++seed) {
    callers.emplace_back([&device, seed] {
      Product product(seed);
      for (int i = 0; i < 10; ++i)
        EXPECT_TRUE(product.right_on(*device) && product.right_by_blas());
    });
  }
}

TEST(CpuThreads, ACallFromAParallelRegionDoesAllItsWork) {
  const auto device = open_device("cpu", 4);
#pragma omp parallel num_threads(2)
  {
    Product product(omp_get_thread_num());
    EXPECT_TRUE(product.right_on(*device) && product.right_by_blas());
  }
}

TEST(CpuThreads, SharesCoverEverythingOnce) {
  for (const std::int64_t total : {0, 1, 15, 16, 17, 1000}) {
    for (const int parts : {1, 2, 3, 70}) {
      std::int64_t next = 0;
      for (int part = 0; part < parts; ++part) {
        const Range share = split(total, 16, part, parts);
        EXPECT_EQ(share.first, next);
        EXPECT_TRUE(share.count == 0 || share.first % 16 == 0);
        next = share.end();
      }
      EXPECT_EQ(next, total);
    }
  }
}

TEST(Lifetime, ProductsWorkInTheChildOfAProgramThatUsedOpenMp) {
  std::atomic<int> members = 0;
#pragma omp parallel num_threads(2)
  ++members;
  Product product(1);
  const auto multiply = [&] { return product.right_by_blas() && product.right_by_gemm(); };
  EXPECT_TRUE(test::holds_in_child(multiply));
  ASSERT_TRUE(multiply());
  EXPECT_TRUE(test::holds_in_child(multiply));
}

// Timing the kernels holds a lock for most of the other thread's life.
TEST(Lifetime, ProductsWorkInAChildThatWasForkedDuringAnotherThreadsCall) {
  Product product(1);
  Product other(2);
  std::atomic<bool> done = false;
  const std::jthread caller([&] {
    EXPECT_TRUE(other.right_by_gemm("fastest"));
    done = true;
  });
  while (!done) {
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    ASSERT_TRUE(test::holds_in_child([&] { return product.right_by_gemm("fastest"); }));
  }
}

void multiply_or_abort() {
  Product product(1);
  if (!product.right_by_blas() || !product.right_by_gemm()) std::abort();
}

TEST(Lifetime, ProductsWorkInAnExitHandler) {
  // A new process, in which the handler is older than all that the first product makes.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto program = [] {
    std::atexit(multiply_or_abort);
    multiply_or_abort();
    std::exit(0);
  };
  EXPECT_EXIT(program(), testing::ExitedWithCode(0), "");
}

TEST(Lifetime, ProductsWorkWhileAThreadEnds) {
  struct Last {
    ~Last() { multiply_or_abort(); }
  };
  std::thread([] {
    thread_local const Last last;
    multiply_or_abort();
  }).join();
}

TEST(Blas, SumsAllOfALongK) {
  constexpr int k = 70'001;
  std::vector<float> a(std::size_t{2} * k, 1);
  std::vector<float> b(std::size_t{3} * k);
  for (std::size_t i = 0; i < b.size(); ++i) b[i] = static_cast<float>(i % 3);
  std::vector<float> c(6, 5);
  cblas_sgemm(101, 111, 111, 2, 3, k, 2, a.data(), k, b.data(), 3, -1, c.data(), 3);
  EXPECT_EQ(c, (std::vector<float>{-5, 2 * k - 5, 4 * k - 5, -5, 2 * k - 5, 4 * k - 5}));
}

TEST(Blas, RaisesInvalidOnlyIfItMakesANan) {
  const auto raises = [](int n, float last_of_b) {
    constexpr int m = 7, k = 3;
    std::vector<float> a(std::size_t{m} * k, 1), b(std::size_t{k} * n, 1), c(std::size_t{m} * n);
    a.back() = INFINITY;
    b.back() = last_of_b;
    cblas_sgemm(101, 111, 111, m, n, k, 1, a.data(), k, b.data(), n, 0, c.data(), n);
    return std::fetestexcept(FE_INVALID) != 0;
  };
  for (int n = 1; n <= 70; ++n) {
    std::feclearexcept(FE_INVALID);
    EXPECT_FALSE(raises(n, 1)) << n;
    EXPECT_TRUE(raises(n, 0)) << n;
    EXPECT_TRUE(raises(n, 1)) << n;  // The caller's flag stays.
  }
}

TEST(Blas, NamesABadArgumentAndLeavesCAlone) {
  float c = 5;
  ::testing::internal::CaptureStderr();
  cblas_sgemm(101, 111, 111, 1, 1, 2, 1, &c, 1, &c, 1, 0, &c, 1);
  EXPECT_EQ(::testing::internal::GetCapturedStderr(),
            "gemmate: argument 9 of cblas_sgemm is not valid\n");
  EXPECT_EQ(c, 5);
}

TEST(CpuFunctions, MatchTheCLibraryAndAreNeverDenormal) {
  for (int step = -120'000; step <= 120'000; ++step) {
    const float x = static_cast<float>(step) * 1e-3F;
    const double exact = std::exp(-std::fabs(double{x}));
    ASSERT_NEAR(decay(-std::fabs(x)), exact, 0x1p-22 * exact + 0x1p-57) << x;
    for (const Activation kind : {Activation::gelu, Activation::tanh}) {
      const Activated<float> got = kind == Activation::gelu ? fast_gelu(x) : fast_tanh(x);
      const Activated<double> wanted = activate<double>(kind, x);
      ASSERT_NEAR(got.value, wanted.value, 0x1p-21 * std::fabs(x)) << x;
      ASSERT_NEAR(got.slope, wanted.slope, 0x1p-21) << x;
      for (const float value : {got.value, got.slope}) {
        ASSERT_TRUE(value == 0 || std::fabs(value) > 0x1p-70F) << x;
      }
    }
  }
  EXPECT_TRUE(std::isnan(decay(NAN)) && std::isnan(fast_gelu(NAN).value) &&
              std::isnan(fast_tanh(NAN).value));
}

}  // namespace
}  // namespace gemmate::cpu
