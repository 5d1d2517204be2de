#pragma once

#include <cstdint>
#include <type_traits>

#include "gemmate/matrix.h"

// Each kernel that all devices have is described by a plain struct. Pointers are to the device's
// memory. Every kernel gives the same bits each time it runs on one device with the same thread
// count, and takes empty sizes. "Real" is the accumulator type: double for f64, else float.
namespace gemmate {

/// What changes from step to step. Ops read it from device memory, so recordings can be replayed.
/// The host computes it, because pow and cos round differently on each device.
struct StepScalars {
  std::uint64_t dropout_key = 0;
  std::int64_t first_row = 0;      ///< position of this rank's first row in the global batch
  double step_size = 0;            ///< the learning rate, over AdamW's first bias correction
  double second_moment_scale = 1;  ///< 1 / sqrt(AdamW's second bias correction)
  double weight_scale = 1;         ///< AdamW's decay: 1 - learning rate * weight decay
};

/// How the backward pass gets an activation's gradient from what the forward pass saved.
enum class Gate : std::uint8_t {
  none,
  positive,  ///< times gate_scale where saved > 0, else 0: ReLU, from its own output
  multiply,  ///< times saved, which is the forward pass's `slope`
};

/// What happens to each element of a product, in the order of these fields. See epilogue.h.
struct Epilogue {
  double alpha = 1;            ///< with 0, A and B are not read
  double beta = 0;             ///< with 0, C is not read
  const void* bias = nullptr;  ///< one Real for each column
  Activation activation = Activation::none;
  float dropout = 0;                  ///< the share of elements that are dropped
  const StepScalars* step = nullptr;  ///< needed for dropout
  std::uint32_t layer = 0;            ///< gives each layer its own dropout mask
  void* slope = nullptr;  ///< second output, d(result)/d(pre-activation); C's type and strides
  Gate gate = Gate::none;
  const void* saved = nullptr;  ///< C's type and strides
  double gate_scale = 1;

  /// Whether this is only BLAS's alpha and beta, so that rows and columns may swap roles.
  constexpr bool plain() const {
    return bias == nullptr && activation == Activation::none && dropout == 0 && slope == nullptr &&
           gate == Gate::none;
  }
};

/// C = epilogue(A B). A and B have the precision's storage type; C has that type or Real.
/// Any strides, and pointers aligned only to one element.
struct GemmOp {
  ConstMatrixView a;
  ConstMatrixView b;
  MatrixView c;
  Precision precision = Precision::f32;
  Epilogue epilogue = {};

  /// The product of C transposed, which is the same one if the epilogue is plain.
  GemmOp transposed() const {
    return {b.transposed(), a.transposed(), c.transposed(), precision, epilogue};
  }
};

/// to = from, with any strides, between any floating-point types.
struct ConvertOp {
  ConstMatrixView from;
  MatrixView to;
};

/// Pixels by which an image moves. Each is smaller than the image's side.
struct ImageShift {
  std::int16_t right = 0;
  std::int16_t down = 0;
  bool flip = false;  ///< it is first mirrored, left to right
};

/// The type in which a gather computes. Narrowing a column before its mean is taken off would erase
/// small differences between large values, such as times.
constexpr DType scaling_type(DType from, DType to) {
  return from == DType::f64 || to == DType::f64 ? DType::f64 : DType::f32;
}
template <class From, class To>
using ScalingOf = std::conditional_t<sizeof(From) == 8 || sizeof(To) == 8, double, float>;

/// to(r, c) = (from(rows[r], c) - mean[c]) * scale[c].
/// `from` is u8, f32 or f64. Both have a column stride of 1.
struct GatherOp {
  ConstMatrixView from;
  const std::int64_t* rows = nullptr;
  const void* mean = nullptr;  ///< of scaling_type, as is the scale
  const void* scale = nullptr;
  MatrixView to;
  /// Null, or one for each row of `to`: its image moves before it is standardised, and zeros come
  /// in at the edges. See image_shift.h.
  const ImageShift* shifts = nullptr;
  int image_width = 0;  ///< in pixels; times the channels, it divides the columns
  int image_channels = 1;

  /// The rows from `first` on, gathered into `target`.
  constexpr GatherOp part(std::int64_t first, MatrixView target) const {
    GatherOp op = *this;
    op.rows += first;
    op.to = target;
    if (shifts != nullptr) op.shifts += first;
    return op;
  }
};

struct LossTotals {
  double loss = 0;           ///< summed over rows
  std::int64_t correct = 0;  ///< rows whose first largest output is the label's
};

/// Stable softmax cross-entropy, or the mean over columns of (output - target)^2.
/// Column strides are 1. An output that is NaN makes the loss NaN.
struct LossOp {
  Loss loss = Loss::cross_entropy;
  ConstMatrixView outputs;        ///< Real
  const void* targets = nullptr;  ///< one int32 label a row, or a dense matrix of Real
  MatrixView gradient;            ///< gradient_scale * d(row's loss)/d(outputs); data may be null
  double gradient_scale = 1;
  LossTotals* totals = nullptr;  ///< overwritten
  double label_smoothing = 0;    ///< the part of cross-entropy's target that all classes share
};

/// sums[c] = alpha * (sum of column c) + beta * sums[c]. With beta 0, `sums` is not read.
struct ColumnSumOp {
  ConstMatrixView matrix;  ///< column stride 1
  void* sums = nullptr;    ///< Real
  double alpha = 1;
  double beta = 0;
};

struct OptimizerSettings {
  Optimizer kind = Optimizer::adamw;
  double momentum = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;  ///< SGD's; AdamW's is in StepScalars
};

/// One update of flat buffers, with the same bits on every back end. See optimizer_rule.h.
/// Buffers are aligned to 64 bytes, and `count` is a multiple of 16.
struct OptimizerOp {
  OptimizerSettings settings;
  const StepScalars* step = nullptr;
  Precision precision = Precision::f32;
  std::int64_t count = 0;
  void* weights = nullptr;  ///< this and the next three are Real
  const void* gradients = nullptr;
  void* first_moment = nullptr;
  void* second_moment = nullptr;  ///< null for SGD
  void* cast_weights = nullptr;   ///< for bf16 and f16: the new weights in that type
};

enum class Distribution : std::uint8_t { uniform, normal };

/// Fills a block of a larger random matrix, whose elements depend on key and position alone.
/// See random_fill.h.
struct RandomFillOp {
  MatrixView matrix;  ///< any strides
  std::uint64_t key = 0;
  Distribution distribution = Distribution::uniform;
  double offset = 0;  ///< the value is offset + scale * (uniform in [0, 1), or standard normal)
  double scale = 1;
  std::int64_t first_row = 0;
  std::int64_t first_col = 0;
};

}  // namespace gemmate
