// The soft_forest of a prepared model. A booster repeats its tests, so each distinct gate is opened
// once; then a node is one multiply-add, from the bottom of its tree up. Rows lie in the lanes.
// A few rows go one at a time instead, with gates in the lanes, through the same arithmetic.
#pragma once

#include <limits>

#include "cpu/layers.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

template <class T>
class GatedForest {
  static constexpr int W = kLanes<T>, kTile = 2 * W;

 public:
  GatedForest(const Step& step, const Matrix& x, Rows<T> out)
      : step_(step),
        x_(x),
        out_(out),
        lanes_(x.rows > kTile / 8 ? kTile : 1),
        values_(step.forest.n_slots * lanes_),
        gates_(step.size * lanes_ + W),
        subtrees_((largest_tree() + 1) * lanes_),
        sums_(out.width * lanes_) {}

  void run() const {
    for (int64_t row = 0; row < x_.rows;) {
      const bool many = x_.rows - row > kTile / 8;
      many ? add<Vec<T>, kTile>(row) : add<T, 1>(row);
      row += many ? kTile : 1;
    }
  }

 private:
  int64_t largest_tree() const {
    int32_t most = 0;
    for (int64_t t = 0, begin = 0; t < step_.count; begin = step_.index[2 * t++]) {
      most = greater<int32_t>(most, step_.index[2 * t] - begin);
    }
    return most;
  }

  // A gap becomes the infinity on its own side, which opens or shuts any gate. A categorical slot
  // holds its bins' bits.
  template <int N>
  void read(int64_t row) const {
    constexpr T most = std::numeric_limits<T>::max(), infinity = __builtin_inf();
    const KeepDenormals keep;
    const ForestView forest = step_.forest;
    const Matrix x = x_;
    for (int32_t s = 0; s < forest.n_slots; ++s) {
      const Group group = forest.group(forest.slots[s] >> 1);
      T* line = values_.data() + s * N;
      if (group.categorical()) {
        int32_t bins[N];
        find_bins<N>(forest, group, x, row, bins);
        for (int r = 0; r < N; ++r) line[r] = bit_cast<T>(IntOf<T>(bins[r]));
        continue;
      }
      const T gap = forest.slots[s] & 1 ? infinity : -infinity;
      for (int r = 0; r < N; ++r) line[r] = x.read<T>(lesser(row + r, x.rows - 1), group.feature);
      for (int r = 0; r < N; ++r) {
        line[r] = is_missing(forest, group, line[r]) ? gap : greater(lesser(line[r], most), -most);
      }
    }
  }

  template <int N>
  void open_gates() const {
    const T *threshold = static_cast<const T*>(step_.bias),
            *sharpness = static_cast<const T*>(step_.weight);
    const Gate* gate = step_.gates;
    const T* values = values_.data();
    T* gates = gates_.data();
    int64_t n = step_.size;
    for (; n && gate[n - 1].set_start >= 0; --n) {
      const Gate last = gate[n - 1];
      for (int r = 0; r < N; ++r) {
        const uint32_t bin = bit_cast<IntOf<T>>(values[last.slot * N + r]);
        gates[(n - 1) * N + r] = step_.forest.in_set(last.set_start, bin);
      }
    }
    if constexpr (N == 1) {
      for (int64_t g = 0; g < n; ++g) gates[g] = values[gate[g].slot];
      for (int64_t g = 0; g < n; g += W) {
        const Vec<T> distance = load(gates + g, n - g) - load(threshold + g, n - g);
        store(gates + g, sigmoid<T>(load(sharpness + g, n - g) * distance), n - g);
      }
    } else {
      for (int64_t g = 0; g < n; ++g) {
        DEEPTLF_UNROLL
        for (int r = 0; r < N; r += W) {
          const Vec<T> distance = load(values + gate[g].slot * N + r) - threshold[g];
          store(gates + g * N + r, sigmoid<T>(sharpness[g] * distance));
        }
      }
    }
  }

  // N rows from `row` on, as values of type V.
  template <class V, int N>
  __attribute__((noinline)) void add(int64_t row) const {
    constexpr int kParts = N * sizeof(T) / sizeof(V);
    read<N>(row);
    open_gates<N>();
    const V* gates = reinterpret_cast<const V*>(gates_.data());
    V *subtrees = reinterpret_cast<V*>(subtrees_.data()),
      *sums = reinterpret_cast<V*>(sums_.data());
    memset(subtrees, 0, N * sizeof(T));
    memset(sums, 0, out_.width * N * sizeof(T));
    const auto *nodes = static_cast<const GatedNode<T>*>(step_.nodes), *node = nodes;
    for (const int32_t *tree = step_.index, *last = tree + 2 * step_.count; tree < last;
         tree += 2) {
      V* value = subtrees;
      for (const auto* end = nodes + tree[0]; node < end; ++node) {
        const GatedNode<T> n = *node;
        value += kParts;
        DEEPTLF_UNROLL
        for (int i = 0; i < kParts; ++i) {
          const V left = subtrees[n.left * kParts + i], right = subtrees[n.right * kParts + i];
          value[i] = left + gates[int64_t(n.gate) * kParts + i] * (n.rise + right - left);
        }
      }
      for (int i = 0; i < kParts; ++i) sums[tree[1] * kParts + i] += value[i];
    }
    for (int64_t r = 0; r < lesser<int64_t>(N, x_.rows - row); ++r) {
      for (int64_t o = 0; o < out_.width; ++o) out_[row + r][o] += sums_.data()[o * N + r];
    }
  }

  const Step& step_;
  const Matrix x_;
  const Rows<T> out_;
  const int64_t lanes_;
  const Scratch<T> values_, gates_, subtrees_, sums_;
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA
