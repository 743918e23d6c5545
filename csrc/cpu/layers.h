// The layers of a prepared model, an output or a tree to a lane, so that one row fills the vectors.
// Every row takes the same additions in the same order, whichever rows are beside it.
#pragma once

#include "core/program.h"
#include "cpu/tasks.h"
#include "cpu/tiles.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

// A Span in a block of rows.
template <class T>
struct Rows {
  T* data;
  int64_t stride, width, count;

  T* operator[](int64_t row) const { return data + row * stride; }
  Matrix matrix() const {
    return {data, sizeof(T) == 4 ? Dtype::kFloat32 : Dtype::kFloat64, count, width, stride, 1};
  }
};

// A tile of rows passes over the inputs that are zero in all of it, as most flags are. Adding zero
// times a finite weight would change nothing.
template <class T>
class DenseLayer {
  static constexpr int W = kLanes<T>, kVectors = kLine<T> / W;
  static constexpr int kSums = kRegisters * 3 / 4, kRows = lesser(6, kSums / kVectors);

 public:
  DenseLayer(const Step& step, Rows<T> in, Rows<T> out)
      : step_(step), in_(in), out_(out), used_(in.width + 1) {}

  void run() const {
    int64_t row = 0;
    for (; row + kRows <= in_.count; row += kRows) tile<kRows>(row);
    for (; row < in_.count; ++row) tile<1>(row);
  }

 private:
  template <int M>
  void tile(int64_t row) const {
    int32_t* end = used_.data();
    for (int32_t k = 0; k < in_.width; k += W) {
      Vec<IntOf<T>> any{};
      DEEPTLF_UNROLL
      for (int i = 0; i < M; ++i) any |= load(in_[row + i] + k, in_.width - k) != 0;
      IntOf<T> lanes[W];
      store(lanes, any);
      DEEPTLF_UNROLL
      for (int j = 0; j < W; ++j) *end = k + j, end -= lanes[j];
    }
    panels<M, lesser(4, kSums / (M * kVectors))>(row, 0, end);
  }

  template <int M, int Lines>
  void panels(int64_t row, int64_t column, const int32_t* end) const {
    for (; column + Lines * kLine<T> <= out_.stride; column += Lines * kLine<T>) {
      panel<M, Lines * kVectors>(row, column, end);
    }
    if constexpr (Lines > 1) panels<M, Lines - 1>(row, column, end);
  }

  template <int M, int V>
  __attribute__((noinline)) void panel(int64_t row, int64_t column, const int32_t* end) const {
    const int64_t in_stride = in_.stride, out_stride = out_.stride, line = in_.width * kLine<T>;
    const T *in = in_[row], *bias = static_cast<const T*>(step_.bias) + column;
    const T* weight = static_cast<const T*>(step_.weight) + column * in_.width;
    T* out = out_[row] + column;
    Vec<T> sum[M * V];
    auto each = [&](auto act) DEEPTLF_INLINE_LAMBDA {
      DEEPTLF_UNROLL
      for (int i = 0; i < M * V; ++i) act(sum[i], out + i / V * out_stride + i % V * W, i % V * W);
    };
    each([&](Vec<T>& s, T*, int c) DEEPTLF_INLINE_LAMBDA { s = load(bias + c); });
    for (const int32_t* k = used_.data(); k < end; ++k) {
      const T* lines = weight + int64_t(*k) * kLine<T>;
      Vec<T> w[V];
      DEEPTLF_UNROLL
      for (int v = 0; v < V; ++v) w[v] = load(lines + v / kVectors * line + v % kVectors * W);
      DEEPTLF_UNROLL
      for (int i = 0; i < M; ++i) {
        const Vec<T> element = splat(in[i * in_stride + *k]);
        DEEPTLF_UNROLL
        for (int v = 0; v < V; ++v) sum[i * V + v] += element * w[v];
      }
    }
    if (step_.count) each([](Vec<T>& s, T* at, int) DEEPTLF_INLINE_LAMBDA { s += load(at); });
    if (Activation(step_.size) == Activation::kRelu) {
      each([](Vec<T>& s, T*, int) DEEPTLF_INLINE_LAMBDA { s = s < 0 ? Vec<T>{} : s; });
    }
    each([](Vec<T>& s, T* at, int) DEEPTLF_INLINE_LAMBDA { store(at, s); });
    if (Activation(step_.size) != Activation::kSwish) return;
    for (int i = 0; i < M * V; ++i) {
      T* at = out + i / V * out_stride + i % V * W;
      store(at, load(at) * sigmoid<T>(load(at)));
    }
  }

  const Step& step_;
  const Rows<T> in_, out_;
  const Scratch<int32_t> used_;
};

// A vector of rows adds up its lanes at once, which `sum_each` does in one order for all of them.
template <class T>
void add_soft_trees(const Step& step, Rows<T> in, Rows<T> out) {
  constexpr int W = kLanes<T>, L = kLine<T>;
  const int64_t n_leaves = 1 << step.size;
  const bool oblivious = step.count != n_leaves - 1;
  const Scratch<T> scratch(2 * n_leaves * L), sums(out.width * W * W);
  T* reach = scratch.data();  // by heap order
  for (int v = 0; v < L; v += W) store(reach + L + v, splat(T(1)));
  for (int64_t first = 0; first < in.count; first += W) {
    const int64_t rows = lesser<int64_t>(W, in.count - first);
    for (int64_t r = 0; r < rows; ++r) {
      T* gates = in[first + r];
      for (int64_t g = 0; g < step.count * L; g += W) store(gates + g, sigmoid<T>(load(gates + g)));
    }
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t node = 1; node < n_leaves; ++node) {
        const T* gate = in[first + r] + (oblivious ? 63 - __builtin_clzll(node) : node - 1) * L;
        DEEPTLF_UNROLL
        for (int v = 0; v < L; v += W) {
          const Vec<T> here = load(reach + node * L + v), share = load(gate + v);
          store(reach + 2 * node * L + v, here * share);
          store(reach + (2 * node + 1) * L + v, here * (1 - share));
        }
      }
      const T* leaves = static_cast<const T*>(step.weight);
      for (int64_t o = 0; o < out.width; ++o) {
        Vec<T> even{}, odd{};
        for (int64_t i = n_leaves * L; i < 2 * n_leaves * L; i += 2 * W, leaves += 2 * W) {
          even += load(reach + i) * load(leaves);
          odd += load(reach + i + W) * load(leaves + W);
        }
        store(sums.data() + (o * W + r) * W, even + odd);
      }
    }
    for (int64_t o = 0; o < out.width; ++o) {
      Vec<T> block[W];
      DEEPTLF_UNROLL
      for (int r = 0; r < W; ++r) block[r] = load(sums.data() + (o * W + (r < rows) * r) * W);
      const Vec<T> totals = sum_each<T>(block);
      for (int64_t r = 0; r < rows; ++r) out[first + r][o] += totals[r];
    }
  }
}

template <class T>
void waves(const Step& step, Rows<T> in, Rows<T> out) {
  constexpr int W = kLanes<T>;
  const int64_t n = step.count, n_waves = step.size;
  const Scratch<T> sines(n_waves * W);
  for (int64_t j = 0; j < n; j += W) {
    const T *bias = static_cast<const T*>(step.bias) + j,
            *weight = static_cast<const T*>(step.weight) + j;
    const int64_t left = lesser<int64_t>(W, n - j);
    // Gathered well before they are read as vectors, which would wait for the stores.
    for (int64_t r = 0; r < in.count; ++r) {
      for (int64_t i = j; i < j + left; ++i) out[r][i] = in[r][step.index[i]];
    }
    for (int64_t r = 0; r < in.count; ++r) {
      const Vec<T> value = load(out[r] + j, left);
      for (int64_t w = 0; w < n_waves; ++w) {
        const T* wave = bias + 2 * w * n;
        store(sines.data() + w * W,
              sine_of_turns<T>(load(wave, left) + load(wave + n, left) * value));
      }
      for (int64_t o = 0; o * n < out.width; ++o) {
        Vec<T> sum{};
        for (int64_t w = 0; w < n_waves; ++w) {
          sum += load(weight + (o * n_waves + w) * n, left) * load(sines.data() + w * W);
        }
        store(out[r] + o * n + j, sum, left);
      }
    }
  }
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
