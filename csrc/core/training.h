// What the layers of an estimator's training step take, all in float32. Their twins are the
// networks' own code, in deeptlf_kernels/networks. Outputs need no initial value.
#pragma once

#include "core/program.h"
#include "core/views.h"

namespace deeptlf {

// dropout(activation(start + x @ weight))
struct DenseParams {
  Matrix x;       // [rows, inputs]
  Matrix weight;  // [inputs, outputs]
  Matrix start;   // [rows, outputs], with adjacent columns; backward, the gradient of the result
  Activation activation;
  float dropout;
  uint32_t seed;
  float* out;    // [rows, outputs]; backward, the gradient of `start`
  float* slope;  // of the result in `start`; null without an activation, and then so is that `out`
  float *grad_x, *grad_bias;  // either may be null; the second is that of `start`, over all rows
  float* grad_weight;         // [outputs, inputs] if `transposed`
  bool transposed;
};

// The weight and bias of soft trees' gates, each gate with a learned L1 norm.
struct GatesParams {
  enum Squash { kIdentity, kTanh, kHardTanh } squash;
  int64_t gates, inputs;
  const float *weight, *bias, *norm;
  float *out_weight, *out_bias;  // backward, their gradients, which become those of the arguments
  float* grad_norm;
};

// A row is its dense columns, its labels' embeddings and its curves, all scaled, then label means.
struct FeaturesParams {
  static constexpr int kWaves = 8, kCurves = 4;  // of one curved column
  int64_t rows, n_dense, n_labels, n_curved;
  int64_t n_codes, size, n_means, mean_size;  // the shapes of `embedding` and `means`
  const float *dense, *embedding, *means;
  const int64_t *codes, *curved;
  const float *wave_scale, *wave_bias, *wave_weight;
  const float* scales;  // [scaled()], or null
  float* out;           // backward, as the forward pass left it
  const float* grad;
  float *grad_embedding, *grad_wave_scale, *grad_wave_bias, *grad_wave_weight;
  float* grad_log_scales;

  DEEPTLF_INLINE int64_t first_curve() const { return n_dense + n_labels * size; }
  DEEPTLF_INLINE int64_t scaled() const { return first_curve() + n_curved * kCurves; }
  DEEPTLF_INLINE int64_t width() const { return scaled() + n_labels * mean_size; }
};

}  // namespace deeptlf
