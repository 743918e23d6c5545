// The layers of a prepared model, an output or a tree to a lane, so that one row fills the vectors.
// Every row takes the same additions in the same order, whichever rows are beside it.
#pragma once

#include "core/program.h"
#include "cpu/gemm.h"
#include "cpu/soft_tree.h"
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

// Products of a block's rows, a tile at a time. A tile passes over the inputs that are zero in all
// of it, as most flags are. Adding zero times a finite weight would change nothing.
template <class T>
class Tiles {
  static constexpr int W = kLanes<T>, kVectors = kLine<T> / W, kSums = kRegisters * 3 / 4;

 public:
  static constexpr int kRows = lesser(6, kSums / kVectors);

  // `weight` is [lines, inputs, line], and the result has whole lines.
  struct Layer {
    const T *weight, *bias;
    int64_t lines;
    bool add = false, relu = false;
  };

  explicit Tiles(Rows<T> in)
      : in_(in), whole_(in.count / kRows), inputs_(size()), lists_(size() * (in.width + W)) {
    for (int64_t t = 0; t < size(); ++t) t < whole_ ? list_inputs<kRows>(t) : list_inputs<1>(t);
  }

  // Rows that fill no tile go one by one.
  int64_t size() const { return whole_ + in_.count % kRows; }
  Range rows(int64_t t) const {
    const int64_t first = t + lesser(t, whole_) * (kRows - 1);
    return {first, first + (t < whole_ ? kRows : 1)};
  }

  void multiply(int64_t t, const Layer& layer, T* out, int64_t stride) const {
    t < whole_ ? panels<kRows>(t, layer, 0, out, stride) : panels<1>(t, layer, 0, out, stride);
  }

 private:
  // The inputs that a tile takes: all before `head`, some that are listed, and all from `tail` on.
  struct Inputs {
    int32_t head, tail;
    const int32_t *begin, *end;
  };

  template <int M>
  void list_inputs(int64_t t) const {
    const Rows<T> in{in_[rows(t).begin], in_.stride, in_.width};
    int32_t *first = lists_.data() + t * (in.width + W), *end = first;
    for (int32_t k = 0; k < in.width; k += W) {
      Vec<IntOf<T>> any{};
      DEEPTLF_UNROLL
      for (int i = 0; i < M; ++i) any |= load(in[i] + k, in.width - k) != 0;
      IntOf<T> lanes[W];
      store(lanes, any);
      DEEPTLF_UNROLL
      for (int j = 0; j < W; ++j) *end = k + j, end -= lanes[j];
    }
    int32_t head = 0, tail = int32_t(in.width);
    for (; first < end && *first == head; ++first) ++head;
    for (; first < end && end[-1] == tail - 1; --end) --tail;
    inputs_.data()[t] = {head, tail, first, end};
  }

  template <int M, int Lines = lesser(4, kSums / (M * kVectors))>
  __attribute__((noinline)) void panels(int64_t t, const Layer layer, int64_t line, T* out,
                                        int64_t stride) const {
    constexpr int V = Lines * kVectors;
    const int64_t panel = in_.width * kLine<T>;
    const T* in[M];
    DEEPTLF_UNROLL
    for (int i = 0; i < M; ++i) in[i] = opaque(in_[rows(t).begin + i]);
    const Inputs inputs = inputs_.data()[t];
    for (; line + Lines <= layer.lines; line += Lines) {
      const T *weight = layer.weight + line * panel, *bias = layer.bias + line * kLine<T>;
      Vec<T> sum[M][V];
      DEEPTLF_UNROLL
      for (int i = 0; i < M * V; ++i) sum[i / V][i % V] = load(bias + i % V * W);
      auto term = [&](int64_t k) DEEPTLF_INLINE_LAMBDA {
        const T* lines = weight + k * kLine<T>;
        if (M > 1 && Lines == 1) __builtin_prefetch(lines + panel);
        Vec<T> w[V];
        DEEPTLF_UNROLL
        for (int v = 0; v < V; ++v) w[v] = load(lines + v / kVectors * panel + v % kVectors * W);
        DEEPTLF_UNROLL
        for (int i = 0; i < M; ++i) {
          const Vec<T> element = splat(in[i][k]);
          DEEPTLF_UNROLL
          for (int v = 0; v < V; ++v) sum[i][v] += element * w[v];
        }
      };
      for (int64_t k = 0; k < inputs.head; ++k) term(k);
      for (const int32_t* k = inputs.begin; k < inputs.end; ++k) term(*k);
      for (int64_t k = inputs.tail; k < in_.width; ++k) term(k);
      T* at = out + line * kLine<T>;
      DEEPTLF_UNROLL
      for (int i = 0; i < M; ++i, at = opaque(at + stride)) {
        DEEPTLF_UNROLL
        for (int v = 0; v < V; ++v) {
          const Vec<T> s = layer.add ? sum[i][v] + load(at + v * W) : sum[i][v];
          store(at + v * W, layer.relu ? (s < 0 ? Vec<T>{} : s) : s);
        }
      }
    }
    if constexpr (Lines > 1) {
      if (line < layer.lines) panels<M, Lines - 1>(t, layer, line, out, stride);
    }
  }

  const Rows<T> in_;
  const int64_t whole_;
  const Scratch<Inputs> inputs_;
  const Scratch<int32_t> lists_;
};

template <class T>
void dense(const Step& step, Rows<T> in, Rows<T> out) {
  const Activation activation = Activation(step.size);
  const typename Tiles<T>::Layer layer{static_cast<const T*>(step.weight),
                                       static_cast<const T*>(step.bias), out.stride / kLine<T>,
                                       step.count == 1, activation == Activation::kRelu};
  const Tiles<T> tiles(in);
  for (int64_t t = 0; t < tiles.size(); ++t) {
    const Range rows = tiles.rows(t);
    tiles.multiply(t, layer, out[rows.begin], out.stride);
    if (activation != Activation::kSwish) continue;
    for (T* at = out[rows.begin]; at < out[rows.end]; at += kLanes<T>) {
      store(at, load(at) * sigmoid<T>(load(at)));
    }
  }
}

// A vector of trees on one row. Gates and leaves are each a line. With `Values` the leaves are
// read, and otherwise they are given their shares.
template <class T, bool Oblivious, bool Values>
struct TreeLanes {
  const T* gates;
  std::conditional_t<Values, const T, T>* leaves;

  DEEPTLF_INLINE Vec<T> gate(int64_t node, int level) const {
    return load(gates + (Oblivious ? level : node - 1) * kLine<T>);
  }
  DEEPTLF_INLINE Vec<T> leaf(int64_t index, Vec<T> reach) const {
    if constexpr (!Values) store(leaves + index * kLine<T>, reach);
    return load(leaves + index * kLine<T>);
  }
  void gradient(int64_t, int, Vec<T>, Vec<T>) const {}
};

// Adds a line of trees to a row's `sums`, which are a vector for each output.
template <class T, bool Oblivious>
DEEPTLF_INLINE void add_line(int depth, int64_t outputs, const T* gates, const T* leaves, T* reach,
                             T* sums) {
  constexpr int W = kLanes<T>, L = kLine<T>;
  for (int v = 0; v < L; v += W) {
    if (outputs == 1) {
      const TreeLanes<T, Oblivious, true> trees{gates + v, leaves + v};
      store(sums, load(sums) + fold(trees, depth, Vec<T>{}));
    } else {
      descend(TreeLanes<T, Oblivious, false>{gates + v, reach + v}, depth, splat(T(1)));
    }
  }
  for (int64_t o = 0; outputs > 1 && o < outputs; ++o, sums += W) {
    Vec<T> even = load(sums), odd{};
    for (int64_t i = 0; i < L << depth; i += 2 * W, leaves += 2 * W) {
      even += load(reach + i) * load(leaves);
      odd += load(reach + i + W) * load(leaves + W);
    }
    store(sums, even + odd);
  }
}

// A line of trees stays in the L2 cache for all the rows, and a tile's gates in the L1 cache.
template <class T>
void add_soft_trees(const Step& step, Rows<T> in, Rows<T> out) {
  constexpr int W = kLanes<T>, L = kLine<T>;
  const int depth = int(step.size);
  const int64_t n_gates = step.index[0], width = n_gates * L, n_sums = in.count * out.width;
  const Tiles<T> tiles(in);
  const Scratch<T> gates(tiles.kRows * width), reach(L << depth), sums(round_up(n_sums, W) * W);
  memset(sums.data(), 0, round_up(n_sums, W) * W * sizeof(T));
  for (int64_t line = 0; line < step.count; ++line) {
    const T* weight = static_cast<const T*>(step.weight) + line * width * in.width;
    const T* bias = static_cast<const T*>(step.bias) + line * (width + (out.width * L << depth));
    for (int64_t t = 0; t < tiles.size(); ++t) {
      const auto [first, end] = tiles.rows(t);
      tiles.multiply(t, {weight, bias, n_gates}, gates.data(), width);
      open_gates<true>(gates.data(), (end - first) * width, gates.data());
      for (int64_t r = first; r < end; ++r) {
        const T* own = gates.data() + (r - first) * width;
        T* sum = sums.data() + r * out.width * W;
        n_gates == depth
            ? add_line<T, true>(depth, out.width, own, bias + width, reach.data(), sum)
            : add_line<T, false>(depth, out.width, own, bias + width, reach.data(), sum);
      }
    }
  }
  // `sum_each` adds the lanes of all its vectors in one order.
  for (int64_t i = 0; i < n_sums; i += W) {
    Vec<T> block[W];
    DEEPTLF_UNROLL
    for (int j = 0; j < W; ++j) block[j] = load(sums.data() + (i + j) * W);
    const Vec<T> totals = sum_each<T>(block);
    for (int64_t j = i; j < lesser(i + W, n_sums); ++j) {
      out[j / out.width][j % out.width] += totals[j - i];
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
