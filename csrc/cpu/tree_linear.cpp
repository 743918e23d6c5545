// An output to a lane, one chunk of the table at a time (TableShape), so that a chunk is built and
// read while it is in the L2 cache. Rows are binned a block at a time, once for all chunks.
//
// The backward pass adds the gradient into a histogram over one group's bins, in the L1 cache, and
// folds it back to the nodes. Both passes are bound by the L2 cache's bandwidth. Threads own whole
// (chunk, group) pairs, so no sum is shared.
#include <numeric>

#include "cpu/sorted_rows.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

constexpr int kPrefetchEntries = 16;

// One row of a chunk of the table, in registers.
template <class T, int Width>
struct Line {
  static constexpr int W = kLanes<T>, V = Width / W;
  Vec<T> v[V];

  template <class F>
  static DEEPTLF_INLINE Line make(F f) {
    Line line;
    DEEPTLF_UNROLL
    for (int i = 0; i < V; ++i) line.v[i] = f(i);
    return line;
  }
  static DEEPTLF_INLINE Line read(const T* from, int64_t n = Width) {
    if (n == Width) return make([&](int i) DEEPTLF_INLINE_LAMBDA { return load(from + i * W); });
    return make([&](int i) DEEPTLF_INLINE_LAMBDA { return load(from + i * W, n - i * W); });
  }
  DEEPTLF_INLINE void write(T* to, int64_t n = Width) const {
    DEEPTLF_UNROLL
    for (int i = 0; i < V; ++i) store(to + i * W, v[i], n - i * W);
  }
  DEEPTLF_INLINE Line plus(const Line& other, T sign = 1) const {
    return make([&](int i) DEEPTLF_INLINE_LAMBDA { return v[i] + sign * other.v[i]; });
  }
};

template <class T, int Width>
struct Chunk {
  using Row = Line<T, Width>;
  const ForestView forest;
  const int64_t outputs, column, columns;

  Chunk(const TreeLinearParams& p, int64_t index)
      : forest(p.forest),
        outputs(p.outputs),
        column(index * Width),
        columns(lesser<int64_t>(Width, p.outputs - column)) {}

  // Entries visit the weights in no order that the hardware could foresee.
  DEEPTLF_INLINE void prefetch(const T* weight, int64_t entry) const {
    const T* row = weight + forest.entry(bounded(entry, forest.n_entries - 1)).node * outputs;
    DEEPTLF_UNROLL
    for (int i = 0; i < Width; i += 64 / sizeof(T)) __builtin_prefetch(row + column + i);
  }

  // A group's gaps take up to half of its entries, so their row is left out unless has_gap(group).
  template <class F>
  void build(const T* weight, T* table, const F& has_gap) const {
    for (int32_t g = 0; g < forest.n_groups; ++g) {
      const Group group = forest.group(g);
      Row parent{};
      for (int32_t i = has_gap(g) ? kMissingBin : kBaseBin; i < group.n_bins(); ++i) {
        const int32_t bin = group.first_bin + i, end = forest.first_entry(bin + 1);
        Row sum = parent;
        for (int32_t e = forest.first_entry(bin); e < end; ++e) {
          prefetch(weight, e + kPrefetchEntries);
          const auto [node, subtract] = forest.entry(e);
          sum = sum.plus(Row::read(weight + node * outputs + column, columns), subtract ? -1 : 1);
        }
        sum.write(table + int64_t(bin) * Width);
        if (i == kBaseBin || (i > kBaseBin && !group.categorical())) parent = sum;
      }
    }
  }

  void look_up(const T* table, const Bins& bins, Range rows, const T* bias, T* out) const {
    const Row start = bias ? Row::read(bias + column, columns) : Row{};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int32_t* bin = bins.at(row, 0);
      Row sum = start;
      for (int32_t g = 0; g < forest.n_groups; ++g, bin += kBinRows) {
        sum = sum.plus(Row::read(table + int64_t(*bin) * Width));
      }
      sum.write(out + row * outputs + column, columns);
    }
  }

  void count(const Bins& bins, int32_t g, Range rows, const T* grad, T* histogram) const {
    bins.each_row(g, rows, [=](int64_t i, int32_t bin) DEEPTLF_INLINE_LAMBDA {
      T* at = histogram + int64_t(bin) * Width;
      Row::read(at).plus(Row::read(grad + i * Width)).write(at);
    });
  }

  // The same sums as `count`, in the same order. No node goes right below its group's first cut.
  void count(const SortedRows& sorted, const Group& group, const T* grad, T* histogram) const {
    for (int32_t bin = 0; bin < group.n_bins(); ++bin, histogram += Width) {
      if (bin == kBaseBin && !group.categorical()) continue;
      Row sum = Row::read(histogram);
      for (int i = sorted.start[bin], end = sorted.start[bin + 1]; i < end; ++i) {
        sum = sum.plus(Row::read(grad + int64_t(sorted.row[i]) * Width));
      }
      sum.write(histogram);
    }
  }

  // `build`, transposed. A numeric node has one entry among the cuts, which come first here, so
  // with `overwrite` its gradient needs no initial value.
  void fold(const Group& group, const T* histogram, bool has_gap, bool overwrite,
            T* grad_weight) const {
    Row below{};
    for (int32_t i = group.n_bins() - 1; i >= (has_gap ? kMissingBin : kBaseBin); --i) {
      Row sum = Row::read(histogram + int64_t(i) * Width);
      if (i >= kBaseBin) below = below.plus(sum);
      if (i == kBaseBin || (i > kBaseBin && !group.categorical())) sum = below;
      const int32_t bin = group.first_bin + i, begin = forest.first_entry(bin);
      for (int32_t e = forest.first_entry(bin + 1) - 1; e >= begin; --e) {
        prefetch(grad_weight, e - kPrefetchEntries);
        const auto [node, subtract] = forest.entry(e);
        T* at = grad_weight + node * outputs + column;
        const Row old = overwrite && i >= kFirstCutBin ? Row{} : Row::read(at, columns);
        old.plus(sum, subtract ? -1 : 1).write(at, columns);
      }
    }
  }
};

template <class T, int Width>
void forward(const TreeLinearParams& p, const Threads& threads) {
  const TableShape shape(p.forest, p.outputs);
  const Bins bins(p);
  bins.each_block(threads, [&](int64_t first, int64_t rows) {
    const int64_t lines = rows * p.forest.n_groups + (p.weight ? 4 * shape.bins : 0);
    const int64_t tasks = threads_for(threads, lines * shape.chunks * Width / 8.0);
    // Threads that share a chunk each build it, so they divide the chunks if that comes out even.
    const int64_t chunk_parts = std::gcd(tasks, shape.chunks);
    const int64_t row_parts = lesser(tasks / chunk_parts, rows);
    parallel(threads, chunk_parts * row_parts, [&](int64_t task) {
      const Scratch<T> own(p.weight ? shape.chunk_size() : 0);
      const Range chunks = share(shape.chunks, task / row_parts, chunk_parts);
      for (int64_t c = chunks.begin; c < chunks.end; ++c) {
        const Chunk<T, Width> chunk(p, c);
        T* table = p.weight ? own.data() : static_cast<T*>(p.table) + c * shape.chunk_size();
        if (p.weight)
          chunk.build(static_cast<const T*>(p.weight), table,
                      [&](int32_t g) { return bins.may_have_gap(rows, g); });
        chunk.look_up(table, bins, share(rows, task % row_parts, row_parts),
                      static_cast<const T*>(p.bias), static_cast<T*>(p.out) + first * p.outputs);
      }
    });
  });
}

template <class T, int Width>
void backward(const TreeLinearParams& p, const Threads& threads) {
  const TableShape shape(p.forest, p.outputs);
  const int64_t groups = p.forest.n_groups;
  T* out = static_cast<T*>(p.out);
  const bool numeric = p.forest.n_set_words == 0;
  if (!numeric) memset(out, 0, p.forest.n_nodes * p.outputs * sizeof(T));

  const Bins bins(p);
  // Sorting is worth its time only if several chunks share it.
  const bool sorts = shape.chunks > 1;
  const Scratch<SortedRows> sorted(sorts * ceil_div(bins.block(), kGradRows) * groups);
  bins.each_block(threads, [&](int64_t first, int64_t rows) {
    const int64_t n_sorted = ceil_div(rows, kGradRows) * groups;
    if (sorts)
      parallel_ranges(threads, n_sorted, 1, 6.0 * lesser(rows, kGradRows), [&](Range range) {
        for (int64_t i = range.begin; i < range.end; ++i) {
          const int64_t row = i / groups * kGradRows, g = i % groups;
          const Range part{row, lesser(row + kGradRows, rows)};
          const Group group = p.forest.group(g);
          if (SortedRows::repay(group, part)) sorted.data()[i].sort(bins, group, g, part);
        }
      });
    const double cycles = (rows + 4.0 * shape.bins / groups) * Width / 6;
    parallel_ranges(threads, shape.chunks * groups, 1, cycles, [&](Range pairs) {
      const Scratch<T> grad(lesser(rows, kGradRows) * Width), histograms(shape.chunk_size());
      for (int64_t c = pairs.begin / groups; c * groups < pairs.end; ++c) {
        const Chunk<T, Width> chunk(p, c);
        for (int64_t row = 0; row < rows; row += kGradRows) {
          const Range part{row, lesser(row + kGradRows, rows)};
          pad_rows(p.grad, first + row, part.end - row, chunk.column, chunk.columns, T(1),
                   grad.data(), Width);
          const int64_t end = lesser(pairs.end - c * groups, groups);
          for (int64_t g = greater<int64_t>(pairs.begin - c * groups, 0); g < end; ++g) {
            const Group group = p.forest.group(g);
            // With one pass over the rows, all groups can use the same, warm, memory.
            T* histogram =
                histograms.data() + (rows > kGradRows) * int64_t(group.first_bin) * Width;
            if (row == 0) memset(histogram, 0, sizeof(T) * group.n_bins() * Width);
            if (sorts && SortedRows::repay(group, part)) {
              chunk.count(sorted.data()[row / kGradRows * groups + g], group, grad.data(),
                          histogram);
            } else {
              chunk.count(bins, g, part, grad.data(), histogram);
            }
            if (part.end == rows)
              chunk.fold(group, histogram, bins.may_have_gap(rows, g), numeric && first == 0, out);
          }
        }
      }
    });
  });
}

// Calls body.operator()<T, Width>() for the element type and the table's width.
template <class F>
void specialise(const TreeLinearParams& p, const F& body) {
  auto by_width = [&]<class T>(T) {
    const int width = TableShape(p.forest, p.outputs).width;
    if (width == 16) return body.template operator()<T, 16>();
    if (width == 32) return body.template operator()<T, 32>();
    if (width == 48) return body.template operator()<T, 48>();
    body.template operator()<T, 64>();
  };
  p.dtype == Dtype::kFloat64 ? by_width(double()) : by_width(float());
}

}  // namespace

void tree_table(const TreeLinearParams& p, const Threads& threads) {
  const TableShape shape(p.forest, p.outputs);
  specialise(p, [&]<class T, int Width>() {
    parallel_ranges(threads, shape.chunks, 1, shape.chunk_size(), [&](Range chunks) {
      for (int64_t c = chunks.begin; c < chunks.end; ++c) {
        Chunk<T, Width>(p, c).build(static_cast<const T*>(p.weight),
                                    static_cast<T*>(p.table) + c * shape.chunk_size(),
                                    [](int32_t) { return true; });
      }
    });
  });
}

void tree_linear(const TreeLinearParams& p, const Threads& threads) {
  specialise(p, [&]<class T, int Width>() { forward<T, Width>(p, threads); });
}

void tree_linear_backward(const TreeLinearParams& p, const Threads& threads) {
  specialise(p, [&]<class T, int Width>() { backward<T, Width>(p, threads); });
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
