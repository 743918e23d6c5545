// The features of a training step. Columns and lookups go a row at a time, and curves a row to a
// lane. The backward pass recomputes the sines.
#include "cpu/tasks.h"
#include "cpu/tiles.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

constexpr int W = kLanes<float>;
constexpr int kWaves = FeaturesParams::kWaves, kCurves = FeaturesParams::kCurves;
constexpr float kTurn = 6.283185307179586f;
constexpr int64_t kTile = 64;
using V = Vec<float>;

// A fit's codes also carry their row's group, above the table's size.
DEEPTLF_INLINE int64_t wrapped(uint32_t code, uint32_t size) {
  return code < size ? code : code % size;
}

// to = from * scales, where there are any.
DEEPTLF_INLINE void copy(const float* from, const float* scales, int64_t n, float* to) {
  for (int64_t c = 0; c < n; c += W) {
    const V value = load(from + c, n - c);
    store(to + c, scales ? value * load(scales + c, n - c) : value, n - c);
  }
}

DEEPTLF_INLINE const float* scales_from(const FeaturesParams& p, int64_t column) {
  return p.scales ? p.scales + column : nullptr;
}

// One curved column of a tile of rows. Its weights include the scales of its curves.
struct Curved {
  alignas(64) float values[kTile] = {};
  float pace[kWaves], phase[kWaves], scale[kCurves], weight[kCurves][kWaves];

  Curved(const FeaturesParams& p, int64_t j, int64_t row, int64_t rows) {
    const float* column = p.dense + row * p.n_dense + bounded(p.curved[j], p.n_dense - 1);
    for (int64_t r = 0; r < rows; ++r) values[r] = column[r * p.n_dense];
    for (int w = 0; w < kWaves; ++w) {
      pace[w] = p.wave_scale[j * kWaves + w], phase[w] = p.wave_bias[j * kWaves + w] * (1 / kTurn);
    }
    for (int o = 0; o < kCurves; ++o) {
      scale[o] = p.scales ? p.scales[p.first_curve() + j * kCurves + o] : 1;
      for (int w = 0; w < kWaves; ++w) {
        weight[o][w] = scale[o] * p.wave_weight[(j * kCurves + o) * kWaves + w];
      }
    }
  }

  DEEPTLF_INLINE V turns(int w, int64_t r) const { return phase[w] + pace[w] * load(values + r); }
};

void forward_tile(const FeaturesParams p, int64_t row, int64_t rows, float* curves) {
  const int64_t width = p.width();
  for (int64_t r = row; r < row + rows; ++r) {
    float* out = p.out + r * width;
    copy(p.dense + r * p.n_dense, p.scales, p.n_dense, out);
    for (int64_t j = 0; j < p.n_labels; ++j) {
      const int64_t code = p.codes[r * p.n_labels + j], at = p.n_dense + j * p.size;
      copy(p.embedding + wrapped(code, p.n_codes) * p.size, scales_from(p, at), p.size, out + at);
      copy(p.means + wrapped(code, p.n_means) * p.mean_size, nullptr, p.mean_size,
           out + p.scaled() + j * p.mean_size);
    }
  }
  for (int64_t j = 0; j < p.n_curved; ++j) {
    const Curved column(p, j, row, rows);
    for (int64_t r = 0; r < rows; r += W) {
      V sums[kCurves] = {};
      DEEPTLF_UNROLL
      for (int w = 0; w < kWaves; ++w) {
        const V sine = sine_of_turns<float>(column.turns(w, r));
        for (int o = 0; o < kCurves; ++o) sums[o] += column.weight[o][w] * sine;
      }
      for (int o = 0; o < kCurves; ++o) store(curves + (j * kCurves + o) * kTile + r, sums[o]);
    }
  }
  lanes_to_rows(curves, kTile, rows, p.n_curved * kCurves, p.out + row * width + p.first_curve(),
                width);
}

void lookups_backward(const FeaturesParams p) {
  const int64_t width = p.width(), scaled = p.scaled();
  const Scratch<float> logs(round_up(scaled, W));
  memset(logs.data(), 0, round_up(scaled, W) * sizeof(float));
  memset(p.grad_embedding, 0, p.n_codes * p.size * sizeof(float));
  for (int64_t r = 0; r < p.rows; ++r) {
    const float *grad = p.grad + r * width, *out = p.out + r * width;
    for (int64_t c = 0; p.scales && c < scaled; c += W) {
      const V term = load(grad + c, scaled - c) * load(out + c, scaled - c);
      store(logs.data() + c, load(logs.data() + c) + term);
    }
    for (int64_t j = 0; j < p.n_labels; ++j) {
      const float* from = grad + p.n_dense + j * p.size;
      const float* scales = scales_from(p, p.n_dense + j * p.size);
      float* to = p.grad_embedding + wrapped(p.codes[r * p.n_labels + j], p.n_codes) * p.size;
      // Not masked vectors: a load that overlaps a masked store waits for it to retire.
      for (int64_t c = 0; c < p.size; ++c) to[c] += from[c] * (scales ? scales[c] : 1);
    }
  }
  if (p.scales) memcpy(p.grad_log_scales, logs.data(), scaled * sizeof(float));
}

void curves_backward(const FeaturesParams p) {
  // For each wave: the gradients of its weights, of its bias and of its frequency, by lane.
  constexpr int kSums = kCurves + 2;
  const int64_t n_sums = p.n_curved * kWaves * kSums, n_curves = p.n_curved * kCurves;
  const Scratch<float> lines(n_curves * kTile);
  const Scratch<V> sums(n_sums);
  for (int64_t i = 0; i < n_sums; ++i) sums.data()[i] = V{};
  const Matrix grad{p.grad, Dtype::kFloat32, p.rows, p.width(), p.width(), 1};
  for (int64_t row = 0; row < p.rows; row += kTile) {
    const int64_t rows = lesser(kTile, p.rows - row);
    rows_to_lanes(grad, row, rows, p.first_curve(), n_curves, lines.data(), kTile);
    for (int64_t j = 0; j < p.n_curved; ++j) {
      const Curved column(p, j, row, rows);
      for (int64_t r = 0; r < rows; r += W) {
        V outer[kCurves];
        for (int o = 0; o < kCurves; ++o) {
          const V line = load(lines.data() + (j * kCurves + o) * kTile + r);
          outer[o] = lane_numbers<float>() < int32_t(rows - r) ? line : V{};
        }
        for (int w = 0; w < kWaves; ++w) {
          V *sum = sums.data() + (j * kWaves + w) * kSums, inner{};
          const V turns = column.turns(w, r), sine = sine_of_turns<float>(turns);
          for (int o = 0; o < kCurves; ++o) {
            sum[o] += column.scale[o] * outer[o] * sine;
            inner += column.weight[o][w] * outer[o];
          }
          inner *= sine_of_turns<float>(turns + 0.25f);
          sum[kCurves] += inner;
          sum[kCurves + 1] += inner * load(column.values + r);
        }
      }
    }
  }
  for (int64_t wave = 0; wave < p.n_curved * kWaves; ++wave) {
    float total[kSums] = {};
    for (int i = 0; i < kSums * W; ++i) total[i / W] += sums.data()[wave * kSums + i / W][i % W];
    for (int o = 0; o < kCurves; ++o) {
      p.grad_wave_weight[(wave / kWaves * kCurves + o) * kWaves + wave % kWaves] = total[o];
    }
    p.grad_wave_bias[wave] = total[kCurves];
    p.grad_wave_scale[wave] = total[kCurves + 1] * kTurn;
  }
}

}  // namespace

void features(const FeaturesParams& p, const Threads& threads) {
  parallel_ranges(threads, p.rows, kTile, p.width() + 8.0 * p.n_curved, [&](Range own) {
    const Scratch<float> curves(p.n_curved * kCurves * kTile);
    for (int64_t row = own.begin; row < own.end; row += kTile) {
      forward_tile(p, row, lesser(kTile, own.end - row), curves.data());
    }
  });
}

void features_backward(const FeaturesParams& p, const Threads&) {
  const FlushDenormals flush;
  lookups_backward(p);
  curves_backward(p);
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
