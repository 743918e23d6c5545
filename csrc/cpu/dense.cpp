// A dense layer of a training step. The bias, the activation and dropout follow the product while
// its result is in cache. Threads divide the rows of each result, so their count changes no sum.
#include "cpu/gemm.h"
#include "cpu/tasks.h"
#include "cpu/tiles.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

constexpr int W = kLanes<float>;
using V = Vec<float>;

// A panel of the right-hand factor fits in the L1 cache. Narrow vectors read it in strips, which an
// odd number of lines a row spreads over all of that cache's sets.
constexpr int64_t kPanelWidth = 64, kPanelDepth = 128;
constexpr int64_t kPanelStride = kPanelWidth + (kRegisters / 8 * W < kPanelWidth ? 16 : 0);
// Rows that pass a panel before the next is laid out.
constexpr int64_t kBlockRows = 264;

void lay_out(const Matrix& b, int64_t k, int64_t depth, int64_t n, int64_t width, float* panel) {
  if (b.column_stride != 1) {
    return rows_to_lanes(b.transposed(), n, width, k, depth, panel, kPanelStride);
  }
  for (int64_t i = 0; i < depth; ++i) {
    for (int64_t c = 0; c < width; c += W) {
      store(panel + i * kPanelStride + c, load(b.at<float>(k + i, n + c), width - c));
    }
  }
}

// c = a @ b, for factors of any strides. finish(rows) follows each block of whole rows.
template <class F>
void product(const Threads& threads, const Matrix& a, const Matrix& b, float* c, const F& finish) {
  const int64_t inner = a.columns, columns = b.columns;
  parallel_ranges(threads, a.rows, 24, inner * ceil_div(columns, W) / 2.0, [&](Range own) {
    const FlushDenormals flush;
    const Scratch<float> panel(kPanelDepth * kPanelStride);
    for (int64_t m = own.begin; m < own.end; m += kBlockRows) {
      const int64_t rows = lesser(kBlockRows, own.end - m);
      if (!inner) memset(c + m * columns, 0, rows * columns * sizeof(float));
      for (int64_t k = 0; k < inner; k += kPanelDepth) {
        for (int64_t n = 0; n < columns; n += kPanelWidth) {
          const int64_t depth = lesser(kPanelDepth, inner - k);
          const int64_t width = lesser(kPanelWidth, columns - n);
          lay_out(b, k, depth, n, width, panel.data());
          multiply<float>({rows, width, depth, a.at<float>(m, k), a.row_stride, a.column_stride,
                           panel.data(), kPanelStride, c + m * columns + n, columns, k > 0});
        }
      }
      finish(Range{m, m + rows});
    }
  });
}

void product(const Threads& threads, const Matrix& a, const Matrix& b, float* c) {
  product(threads, a, b, c, [](Range) {});
}

void sum_columns(const Matrix& m, float* sums) {
  for (int64_t c = 0; c < m.columns; c += 2 * W) {
    V low{}, high{};
    for (int64_t r = 0; r < m.rows; ++r) {
      low += load(m.at<float>(r, c), m.columns - c);
      if (c + W < m.columns) high += load(m.at<float>(r, c + W), m.columns - c - W);
    }
    store(sums + c, low, m.columns - c);
    if (c + W < m.columns) store(sums + c + W, high, m.columns - c - W);
  }
}

// Even over all 32 bits, for the cells from `first` on.
DEEPTLF_INLINE Vec<int32_t> noise(uint32_t first) {
  Vec<uint32_t> bits = (Vec<uint32_t>(lane_numbers<float>()) + first) * 0x9e3779b1u;
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  return Vec<int32_t>((bits ^ bits >> 13) * 0xc2b2ae35u);
}

template <Activation Kind>
void activate(const DenseParams p, Range rows) {
  const int64_t outputs = p.weight.columns;
  const int32_t least_kept = int32_t(lesser(0x1p32 * p.dropout, 0x1p32 - 1) - 0x1p31);
  const V kept = splat(1 / (1 - p.dropout));
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    for (int64_t c = 0; c < outputs; c += W) {
      const int64_t cell = r * outputs + c, left = outputs - c;
      V z = load(p.out + cell, left) + load(p.start.at<float>(r, c), left);
      if constexpr (Kind != Activation::kNone) {
        V slope = !p.dropout ? kept : noise(p.seed + cell) >= least_kept ? kept : V{};
        if constexpr (Kind == Activation::kRelu) {
          slope = z > 0 ? slope : V{};
          z *= slope;  // so that NaN stays NaN
        } else {
          const V gate = sigmoid<float>(z), open = z * gate;
          z = open * slope;
          slope *= gate + open * (1 - gate);
        }
        store(p.slope + cell, slope, left);
      }
      store(p.out + cell, z, left);
    }
  }
}

}  // namespace

void dense_layer(const DenseParams& p, const Threads& threads) {
  const auto finish = p.activation == Activation::kRelu    ? activate<Activation::kRelu>
                      : p.activation == Activation::kSwish ? activate<Activation::kSwish>
                                                           : activate<Activation::kNone>;
  product(threads, p.x, p.weight, p.out, [&](Range rows) { finish(p, rows); });
}

void dense_layer_backward(const DenseParams& p, const Threads& threads) {
  const int64_t rows = p.x.rows, outputs = p.weight.columns;
  Matrix grad = p.start;
  if (p.slope) {
    parallel_ranges(threads, rows, 1, outputs / 4.0, [&](Range own) {
      for (int64_t r = own.begin; r < own.end; ++r) {
        const float *from = grad.at<float>(r, 0), *slope = p.slope + r * outputs;
        float* to = p.out + r * outputs;
        for (int64_t c = 0; c < outputs; c += W) {
          store(to + c, load(from + c, outputs - c) * load(slope + c, outputs - c), outputs - c);
        }
      }
    });
    grad = {p.out, grad.dtype, rows, outputs, outputs, 1};
  }
  if (p.grad_bias) sum_columns(grad, p.grad_bias);
  if (p.transposed) {
    product(threads, grad.transposed(), p.x, p.grad_weight);
  } else {
    product(threads, p.x.transposed(), grad, p.grad_weight);
  }
  if (p.grad_x) product(threads, grad, p.weight.transposed(), p.grad_x);
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
