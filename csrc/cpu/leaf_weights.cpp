// A tree to a lane: a vector's worth of trees is transposed, walked, and transposed back.
#include "cpu/soft_tree.h"
#include "cpu/tasks.h"
#include "cpu/tiles.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

// One array in heap order, leaves after nodes. Gradients replace the gates.
template <class T, bool Backward>
struct Heap {
  T *values, *leaves;

  T* at(int64_t node) const { return values + (node - 1) * kLanes<T>; }
  Vec<T> gate(int64_t node, int) const { return load(at(node)); }
  void gradient(int64_t node, int, Vec<T> d, Vec<T>) const { store(at(node), d); }
  Vec<T> leaf(int64_t index, Vec<T> reach) const {
    if (!Backward) store(leaves + index * kLanes<T>, reach);
    return load(leaves + index * kLanes<T>);
  }
};

template <class T, bool Backward>
void run(const LeafWeightsParams& p, const Threads& threads) {
  constexpr int W = kLanes<T>;
  const int64_t leaves = 1 << p.depth, nodes = leaves - 1;
  T* out = static_cast<T*>(p.out);
  // Memory is the limit. The hardware foresees shorter rows, and longer ones, by itself.
  constexpr int64_t kAhead = 1024 / sizeof(T);
  const bool prefetches = p.depth >= 4 && p.depth <= 7 && p.nodes.row_stride == nodes;
  parallel_ranges(threads, p.nodes.rows, W, leaves, [&](Range range) {
    const FlushDenormals flush;
    const Scratch<T> scratch((nodes + leaves) * W);
    const Heap<T, Backward> heap{scratch.data(), scratch.data() + nodes * W};
    for (int64_t row = range.begin; row < range.end; row += W) {
      const int64_t rows = lesser<int64_t>(W, range.end - row);
      for (int64_t i = kAhead; prefetches && i < kAhead + W * leaves; i += 64 / sizeof(T)) {
        __builtin_prefetch(p.nodes.at<T>(row, 0) + i);
        if (Backward) __builtin_prefetch(p.grad.at<T>(row, 0) + i);
        __builtin_prefetch(out + row * (Backward ? nodes : leaves) + i);
      }
      rows_to_lanes(p.nodes, row, rows, 0, nodes, heap.at(1), W);
      if constexpr (Backward) {
        rows_to_lanes(p.grad, row, rows, 0, leaves, heap.at(leaves), W);
        fold(heap, p.depth, splat(T(1)));
        lanes_to_rows(heap.at(1), W, rows, nodes, out + row * nodes, nodes);
      } else {
        descend(heap, p.depth, splat(T(1)));
        lanes_to_rows(heap.at(leaves), W, rows, leaves, out + row * leaves, leaves);
      }
    }
  });
}

}  // namespace

void leaf_weights(const LeafWeightsParams& p, const Threads& threads) {
  p.nodes.dtype == Dtype::kFloat64 ? run<double, false>(p, threads) : run<float, false>(p, threads);
}

void leaf_weights_backward(const LeafWeightsParams& p, const Threads& threads) {
  p.nodes.dtype == Dtype::kFloat64 ? run<double, true>(p, threads) : run<float, true>(p, threads);
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
