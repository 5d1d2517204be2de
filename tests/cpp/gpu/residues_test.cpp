// The arithmetic of emulated f64, and its choice of moduli. These need no GPU.
#include <gtest/gtest.h>

#include <random>

#include "backends/gpu/nvidia/gemm/ozaki/survey.h"
#include "gpu/input_kinds.h"

namespace gemmate::gpu::ozaki {
namespace {

constexpr Tables tables;
using Lines = std::vector<std::vector<double>>;

Survey survey_of(const std::vector<double>& line) {
  Survey survey;
  for (const double x : line) survey.add(std::array{x});
  return survey;
}

/// What the kernels would allow, for a C that is too large for DGEMM to split k.
float error_allowed_for(const Lines& a, const Lines& b) {
  std::array<float, 64> samples{};
  for (std::size_t i = 0; i < samples.size(); ++i) {
    const std::vector<double>& row = a[i % a.size()];
    const std::vector<double>& col = b[(i + i / a.size()) % b.size()];
    const std::array lines = {survey_of(row).line(), survey_of(col).line()};
    std::array<RunningSums, 2> halves{};
    for (std::size_t k = 0; k < row.size(); ++k) {
      halves[2 * k / row.size()].add(lines[0].share(row[k]) * lines[1].share(col[k]));
    }
    samples[i] = halves[0].followed_by(halves[1]).squared_error();
  }
  return allowed_error(samples, 0x1p24F, static_cast<float>(a[0].size()));
}

float overlap_of(const std::vector<double>& row, const std::vector<double>& col) {
  const std::array surveys = {survey_of(row), survey_of(col)};
  std::uint32_t sum = 0;
  for (std::size_t k = 0; k < row.size(); ++k) {
    sum += surveys[0].magnitude(row[k]) * surveys[1].magnitude(col[k]);
  }
  return static_cast<float>(sum) * surveys[0].line().unit_in_norm * surveys[1].line().unit_in_norm;
}

int moduli_for(const Lines& a, const Lines& b) {
  float least = 1;
  for (const auto& row : a) {
    for (const auto& col : b) least = std::min(least, overlap_of(row, col));
  }
  return moduli_needed(tables, least, error_allowed_for(a, b));
}

/// The length must be a multiple of 4.
double emulated(const std::vector<double>& row, const std::vector<double>& col, int moduli) {
  const Basis& basis = tables.basis(moduli);
  const std::array shifts = {survey_of(row).line().shift(basis),
                             survey_of(col).line().shift(basis)};
  std::vector<int> sums(moduli);
  for (std::size_t k = 0; k < row.size(); k += 4) {
    std::array<Integer<3>, 8> integers{};
    for (int i = 0; i < 4; ++i) {
      integers[i] = scaled_integer(row[k + i], shifts[0]);
      integers[4 + i] = scaled_integer(col[k + i], shifts[1]);
    }
    for (int plane = 0; plane < moduli; ++plane) {
      const auto bytes = [&](int first) {
        return bits_as<std::array<std::int8_t, 4>>(
            tables.moduli[plane].signed_residues(&integers[first]));
      };
      for (int i = 0; i < 4; ++i) sums[plane] += bytes(0)[i] * bytes(4)[i];
    }
  }
  Remainders remainders;
  for (int plane = 0; plane < moduli; ++plane) {
    const Integer<1> sum = {static_cast<std::uint32_t>(sums[plane])};
    remainders.add(basis, plane, tables.moduli[plane].residue(sum));
  }
  return remainders.value(basis, shifts[0] + shifts[1]);
}

Lines lines_of(const std::string& kind, int side, std::int64_t count, std::int64_t depth) {
  Lines lines(count, std::vector<double>(depth));
  for (std::int64_t i = 0; i < count * depth; ++i) {
    lines[i / depth][i % depth] = test::input_kinds<double>().at(kind)(side, i / depth, i % depth);
  }
  return lines;
}

TEST(Residues, AreThoseOfTheNumber) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const auto word = static_cast<std::int32_t>(trial < 2 ? (1U << 31) - trial : random());
    const double x =
        std::ldexp(static_cast<double>(static_cast<std::int64_t>(random())), -trial % 70);
    const int shift = trial % 31;
    const auto whole = static_cast<__int128_t>(std::round(std::ldexp(x, shift)));
    for (const Modulus& modulus : tables.moduli) {
      const int p = static_cast<int>(modulus.value());
      ASSERT_EQ(modulus.residue(Integer<1>{static_cast<std::uint32_t>(word)}), (word % p + p) % p);
      ASSERT_EQ(modulus.residue(scaled_integer(x, shift)), static_cast<int>(whole % p + p) % p)
          << x;
    }
  }
}

// Equal lines reach the bound that the scaling leaves room for.
TEST(Residues, GiveTheRoundedProductOfWholeNumbers) {
  std::mt19937_64 random(2);
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<double> row(8);
    std::vector<double> col(8);
    __int128_t exact = 0;
    for (int k = 0; k < 8; ++k) {
      const std::int64_t x = static_cast<std::int64_t>(random()) >> (13 + trial % 50);
      const std::int64_t other = static_cast<std::int64_t>(random()) >> (13 + trial % 47);
      const std::int64_t y = std::array{x, -x, other}[trial % 3];
      row[k] = std::ldexp(x, trial % 800 - 400);
      col[k] = static_cast<double>(y);
      exact += __int128_t{x} * y;
    }
    ASSERT_EQ(emulated(row, col, least_moduli + trial % 7),
              std::ldexp(static_cast<double>(exact), trial % 800 - 400))
        << trial;
  }
}

TEST(Residues, KeepWhatCancellingLeavesAndTheEndsOfTheRange) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  for (int moduli = least_moduli; moduli <= most_moduli; ++moduli) {
    for (int bit = 0; bit < 52; ++bit) {
      const double small = std::ldexp(1, -bit);
      EXPECT_EQ(emulated({1, 1, small, 0}, {1, -1, -small, 0}, moduli), -small * small);
    }
    EXPECT_EQ(emulated({1, 1, 0, 0}, {1, -1, 0, 0}, moduli), 0);
    EXPECT_EQ(emulated({0, 0, 0, 0}, {1e300, -1, 0, 0}, moduli), 0);
    EXPECT_EQ(emulated({0x1p-500, 0x1p-1070, 0, 0}, {0x3p-570, 0, 0, 0}, moduli), 0x3p-1070);
    EXPECT_EQ(emulated({0x1p1023, 0x1p1023, 0, 0}, {0.5, 0.25, 0, 0}, moduli), 0x3p1021);
    EXPECT_EQ(emulated({0x1p1023, 0, 0, 0}, {-0x1p1023, 0, 0, 0}, moduli), -infinity);
  }
}

TEST(Moduli, GrowWithTheRangeAndWithCancelling) {
  const auto needed = [](const char* kind) {
    return moduli_for(lines_of(kind, 0, 8, 4096), lines_of(kind, 1, 8, 4096));
  };
  for (const char* kind : {"normal", "positive", "far_apart_lines"}) {
    EXPECT_EQ(needed(kind), least_moduli) << kind;
  }
  EXPECT_GT(needed("rectified"), least_moduli);
  EXPECT_GT(needed("cancelling_at_once"), least_moduli);
  EXPECT_GT(needed("log_normal_2"), needed("rectified"));
  for (const char* kind : {"one_outlier", "scaled_k"}) EXPECT_EQ(needed(kind), 0) << kind;
}

TEST(Moduli, NoneServeInfNanOrDenormalLines) {
  const std::vector<double> ones(4, 1);
  const std::vector<double> zeros(4, 0);
  EXPECT_EQ(moduli_for({ones, zeros}, {ones, zeros}), least_moduli);
  for (const double odd : {std::numeric_limits<double>::infinity(), std::nan(""), 0x1p-1074}) {
    EXPECT_EQ(moduli_for({ones, {0, odd, 0, 0}}, {ones}), 0) << odd;
    EXPECT_EQ(moduli_for({zeros}, {{0, odd, 0, 0}}), 0) << odd;
  }
}

class EmulatedFloat64 : public ::testing::TestWithParam<std::string> {};

// Each pair of lines is judged alone, and so gets the fewest moduli that it may ever get.
TEST_P(EmulatedFloat64, IsAsAccurateAsASumInFloat64) {
  for (const std::int64_t depth : {32, 1024}) {
    std::array<double, 2> squares{};
    std::array<double, 2> largest{};
    const Lines a = lines_of(GetParam(), 0, 12, depth);
    const Lines b = lines_of(GetParam(), 1, 12, depth);
    const float allowed = error_allowed_for(a, b);
    for (const auto& row : a) {
      for (const auto& col : b) {
        long double exact = 0;
        double plain = 0;
        double magnitudes = 0;
        for (std::int64_t k = 0; k < depth; ++k) {
          exact += static_cast<long double>(row[k]) * col[k];
          plain = std::fma(row[k], col[k], plain);
          magnitudes += std::abs(row[k] * col[k]);
        }
        const int moduli = moduli_needed(tables, overlap_of(row, col), allowed);
        const std::array results = {plain, moduli == 0 ? plain : emulated(row, col, moduli)};
        for (int i = 0; i < 2; ++i) {
          const double error = results[i] == exact ? 0 : std::abs(results[i] - exact) / magnitudes;
          squares[i] += error * error;
          largest[i] = std::max(largest[i], error);
        }
      }
    }
    EXPECT_LE(std::sqrt(squares[1]), 2 * std::sqrt(squares[0])) << depth;
    EXPECT_LE(largest[1], 2 * largest[0]) << depth;
  }
}

INSTANTIATE_TEST_SUITE_P(Host, EmulatedFloat64,
                         ::testing::ValuesIn(test::input_kind_names<double>()),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace gemmate::gpu::ozaki
