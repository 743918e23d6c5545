// An output to a lane, one chunk of the table at a time (TableShape). A bunch of groups is built
// and read while it is in the L2 cache. Rows are binned a block at a time, once for all chunks.
//
// The backward pass adds the gradient into a histogram over one group's bins, in the L1 cache, and
// folds it back to the nodes. In both passes the rows are bound by the L2 cache's bandwidth, and
// the nodes by the latency of memory. Threads own whole (chunk, group) pairs, so no sum is shared.
#include <numeric>

#include "cpu/sorted_rows.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

constexpr int kPrefetchEntries = 12;
// Between two bunches, the sums of up to kSumRows rows wait in memory. Fewer groups do not repay
// that.
constexpr int64_t kBunchBytes = 128 * 1024, kLeastGroups = 4, kSumRows = 1024;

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
    auto put = [&](int64_t count) DEEPTLF_INLINE_LAMBDA {
      DEEPTLF_UNROLL
      for (int i = 0; i < V; ++i) store(to + i * W, v[i], count - i * W);
    };
    n == Width ? put(Width) : put(n);
  }
  DEEPTLF_INLINE Line plus(const Line& other, T sign = 1) const {
    return make([&](int i) DEEPTLF_INLINE_LAMBDA { return v[i] + sign * other.v[i]; });
  }
};

template <class T>
struct Lines {
  T* data;
  int64_t stride, width;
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

  static DEEPTLF_INLINE void prefetch(const T* line) {
    DEEPTLF_UNROLL
    for (int i = 0; i < Width; i += 64 / sizeof(T)) __builtin_prefetch(line + i);
  }

  // An entry's part of the weights, or of their gradient. Its place is nothing that the hardware
  // could foresee. Any index will do.
  template <class U>
  DEEPTLF_INLINE U* line_of(U* weight, int64_t entry) const {
    return weight + forest.entry(bounded(entry, forest.n_entries - 1)).node * outputs + column;
  }

  // The entries of a group's bins from `bin` on.
  DEEPTLF_INLINE Range entries_from(const Group& group, int32_t bin) const {
    return {forest.first_entry(group.first_bin + bin),
            forest.first_entry(group.first_bin + group.n_bins())};
  }

  // Calls body(entry, bin) for a numeric group's cuts. Each has an entry, and there is no loop over
  // a bin's own, whose end would be mispredicted.
  template <class F>
  DEEPTLF_INLINE void each_cut_entry(const Group& group, const F& body) const {
    auto [e, end] = entries_from(group, kFirstCutBin);
    for (int32_t bin = group.first_bin + kFirstCutBin; e < end;) {
      body(e, bin);
      bin += ++e >= forest.first_entry(bin + 1);
    }
  }

  DEEPTLF_INLINE Row plus_entries(Row sum, const T* weight, int32_t bin) const {
    for (int32_t e = forest.first_entry(bin), end = forest.first_entry(bin + 1); e < end; ++e) {
      prefetch(line_of(weight, e + kPrefetchEntries));
      sum = sum.plus(Row::read(line_of(weight, e), columns), forest.entries[e] < 0 ? -1 : 1);
    }
    return sum;
  }

  // The rows of a group's bins. Its gaps take up to half of its entries, so they need `has_gap`.
  void build(int32_t g, const T* weight, bool has_gap, T* table) const {
    const Chunk self = *this;  // a copy that no store can alias
    const Group group = forest.group(g);
    auto row = [&](int64_t bin) { return table + bin * Width; };
    const int32_t gap = group.first_bin + kMissingBin, base = group.first_bin + kBaseBin;
    if (has_gap) self.plus_entries({}, weight, gap).write(row(gap));
    Row sum = self.plus_entries({}, weight, base);
    sum.write(row(base));
    if (group.categorical()) {
      for (int32_t bin = base + 1; bin <= base + group.n_cuts; ++bin) {
        self.plus_entries(Row::read(row(base)), weight, bin).write(row(bin));
      }
      return;
    }
    const int64_t end = entries_from(group, kFirstCutBin).end;
    const int64_t next_gaps = entries_from(forest.group(g + 1), kBaseBin).begin - end;
    self.each_cut_entry(group, [&](int64_t e, int64_t bin) DEEPTLF_INLINE_LAMBDA {
      const int64_t ahead = e + kPrefetchEntries;
      prefetch(self.line_of(weight, ahead + (ahead >= end) * next_gaps));
      sum = sum.plus(Row::read(self.line_of(weight, e), self.columns));
      sum.write(row(bin));
    });
  }

  // to[i] = from[i] + the table's lines for the i-th row in these groups.
  __attribute__((noinline)) void look_up(const T* table, const Bins& bins, Range groups, Range rows,
                                         const T* from, int64_t from_stride, Lines<T> to) const {
    const int64_t span = (groups.end - groups.begin) * kBinRows;
    auto add = [&]<int N>(int64_t row) DEEPTLF_INLINE_LAMBDA {
      const int32_t* bin = bins.at(row, groups.begin);
      Row sums[N];
      DEEPTLF_UNROLL
      for (int i = 0; i < N; ++i, from += from_stride) {
        sums[i] = Row::read(from);
        if (to.stride > Width) prefetch(to.data + (i + 8) * to.stride);
      }
      for (int64_t at = 0; at < span; at += kBinRows) {
        DEEPTLF_UNROLL
        for (int i = 0; i < N; ++i) {
          sums[i] = sums[i].plus(Row::read(table + int64_t(bin[at + i]) * Width));
        }
      }
      DEEPTLF_UNROLL
      for (int i = 0; i < N; ++i, to.data += to.stride) sums[i].write(to.data, to.width);
    };
    // Narrow lines take several rows at a time, whose additions overlap.
    constexpr int kTogether = Row::V <= 2 ? 4 : Row::V <= 4 ? 2 : 1;
    int64_t row = rows.begin;
    for (; row + kTogether <= rows.end; row += kTogether) add.template operator()<kTogether>(row);
    for (; row < rows.end; ++row) add.template operator()<1>(row);
  }

  // Rows of this chunk of the gradient, side by side.
  void gather(const Matrix grad, int64_t row, int64_t rows, T* to) const {
    if (grad.column_stride != 1) return pad_rows(grad, row, rows, column, columns, T(1), to, Width);
    const T* from = grad.at<T>(row, column);
    for (int64_t r = 0, count = columns; r < rows; ++r, from += grad.row_stride) {
      prefetch(from + kPrefetchEntries * grad.row_stride);
      Row::read(from, count).write(to + r * Width);
    }
  }

  void count(const Bins& bins, int32_t g, Range rows, const T* grad, T* histogram) const {
    bins.each_row(g, rows, [=](int64_t i, int32_t bin) DEEPTLF_INLINE_LAMBDA {
      T* at = histogram + int64_t(bin) * Width;
      Row::read(at).plus(Row::read(grad + i * Width)).write(at);
    });
  }

  // The same sums as `count`. No node goes right below its group's first cut.
  void count(const SortedRows& sorted, const Group group, const T* grad, bool begun,
             T* histogram) const {
    for (int32_t bin = 0; bin < group.n_bins(); ++bin, histogram += Width) {
      Row sum = begun ? Row::read(histogram) : Row{};
      if (bin != kBaseBin || group.categorical()) {
        sorted.each_row(bin, [&](int64_t row) DEEPTLF_INLINE_LAMBDA {
          sum = sum.plus(Row::read(grad + row * Width));
        });
      }
      sum.write(histogram);
    }
  }

  DEEPTLF_INLINE void add_to_entries(const T* sum, int32_t bin, T* grad_weight) const {
    for (int32_t e = forest.first_entry(bin), end = forest.first_entry(bin + 1); e < end; ++e) {
      prefetch(line_of(grad_weight, e + kPrefetchEntries));
      T* at = line_of(grad_weight, e);
      Row::read(at, columns)
          .plus(Row::read(sum), forest.entries[e] < 0 ? -1 : 1)
          .write(at, columns);
    }
  }

  // `build`, transposed. A numeric node has one entry among the cuts, which come first here, so
  // with `overwrite` its gradient needs no initial value.
  void fold(const Group group, T* histogram, bool has_gap, bool overwrite, T* grad_weight) const {
    const Chunk self = *this;  // a copy that no store can alias
    auto row = [&](int64_t bin) { return histogram + (bin - group.first_bin) * Width; };
    const int32_t gap = group.first_bin + kMissingBin, base = group.first_bin + kBaseBin;
    Row above{};
    for (int32_t bin = base + group.n_cuts; bin >= base; --bin) {
      above = above.plus(Row::read(row(bin)));
      if (bin == base || !group.categorical()) above.write(row(bin));
    }
    if (group.categorical()) {
      for (int32_t bin = base + group.n_cuts; bin >= base; --bin) {
        self.add_to_entries(row(bin), bin, grad_weight);
      }
    } else {
      const int64_t last = entries_from(group, kFirstCutBin).end - 1;
      self.each_cut_entry(group, [&](int64_t e, int64_t bin) DEEPTLF_INLINE_LAMBDA {
        prefetch(self.line_of(grad_weight, lesser(e + kPrefetchEntries, last)));
        T* at = self.line_of(grad_weight, e);
        const Row sum = Row::read(row(bin));
        (overwrite ? sum : sum.plus(Row::read(at, self.columns))).write(at, self.columns);
      });
    }
    if (has_gap) self.add_to_entries(row(gap), gap, grad_weight);
  }
};

// Whether any of a block's rows may lack each group's value.
struct Gaps : Scratch<bool> {
  Gaps(const Bins& bins, int64_t rows, int32_t groups) : Scratch(groups) {
    for (int32_t g = 0; g < groups; ++g) data()[g] = bins.may_have_gap(rows, g);
  }
};

// The end of the bunch of groups that begins at g. None has a bin before g's, even if it is forged.
inline int32_t end_of_bunch(const ForestView& forest, int32_t g, int64_t line_bytes) {
  int32_t end = g + 1;
  for (; end < forest.n_groups; ++end) {
    const int64_t bytes = (forest.group(end).first_bin - forest.group(g).first_bin) * line_bytes;
    if (bytes < 0 || (bytes >= kBunchBytes && end - g >= kLeastGroups)) break;
  }
  return end;
}

// Some chunks of the result, for some rows of the block whose result is `out`.
template <class T, int Width>
void forward_part(const TreeLinearParams& p, const Bins& bins, const Gaps& gaps, Range chunks,
                  Range rows, T* out) {
  const T *weight = static_cast<const T*>(p.weight), *bias = static_cast<const T*>(p.bias);
  const int64_t size = TableShape(p.forest, p.outputs).chunk_size(), n_rows = rows.end - rows.begin;
  const Scratch<T> own(weight ? size : 0), sums(weight ? lesser(n_rows, kSumRows) * Width : 0);
  for (int64_t c = chunks.begin; c < chunks.end; ++c) {
    const Chunk<T, Width> chunk(p, c);
    using Row = Line<T, Width>;
    alignas(64) T start[Width];
    (bias ? Row::read(bias + chunk.column, chunk.columns) : Row{}).write(start);
    for (int64_t row = rows.begin; row < rows.end; row += kSumRows) {
      const Lines<T> result{out + row * p.outputs + chunk.column, p.outputs, chunk.columns};
      for (int32_t g = 0, end = p.forest.n_groups; g < p.forest.n_groups; g = end) {
        T* table = weight ? own.data() : static_cast<T*>(p.table) + c * size;
        if (weight) end = end_of_bunch(p.forest, g, sizeof start);
        // With one pass over the rows, all bunches can use the same, warm, memory.
        if (weight && n_rows <= kSumRows) table -= int64_t(p.forest.group(g).first_bin) * Width;
        for (int32_t i = g; weight && row == rows.begin && i < end; ++i) {
          chunk.build(i, weight, gaps.data()[i], table);
        }
        chunk.look_up(table, bins, {g, end}, {row, lesser(row + kSumRows, rows.end)},
                      g ? sums.data() : start, g ? Width : 0,
                      end < p.forest.n_groups ? Lines<T>{sums.data(), Width, Width} : result);
      }
    }
  }
}

template <class T, int Width>
void forward(const TreeLinearParams& p, const Threads& threads) {
  const TableShape shape(p.forest, p.outputs);
  const Bins bins(p);
  bins.each_block(threads, [&](int64_t first, int64_t rows) {
    const Gaps gaps(bins, rows, p.weight ? p.forest.n_groups : 0);
    const int64_t lines = rows * p.forest.n_groups + (p.weight ? 4 * shape.bins : 0);
    const int64_t tasks = threads_for(threads, lines * shape.chunks * Width / 8.0);
    // Threads that share a chunk each build it, so they divide the chunks if that comes out even.
    const int64_t chunk_parts = std::gcd(tasks, shape.chunks);
    const int64_t row_parts = lesser(tasks / chunk_parts, ceil_div(rows, kBinRows));
    parallel(threads, chunk_parts * row_parts, [&](int64_t task) {
      forward_part<T, Width>(p, bins, gaps, share(shape.chunks, task / row_parts, chunk_parts),
                             share(rows, task % row_parts, row_parts, kBinRows),
                             static_cast<T*>(p.out) + first * p.outputs);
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
    const Gaps gaps(bins, rows, groups);
    const int64_t n_sorted = ceil_div(rows, kGradRows) * groups;
    if (sorts)
      parallel_ranges(threads, n_sorted, 1, 6.0 * lesser(rows, kGradRows), [&](Range range) {
        for (int64_t i = range.begin; i < range.end; ++i) {
          const int64_t row = i / groups * kGradRows, g = i % groups;
          const Range part{row, lesser(row + kGradRows, rows)};
          const Group group = p.forest.group(g);
          if (SortedRows::repay(group, part)) sorted.data()[i].sort(bins, g, part);
        }
      });
    const double cycles = (rows + 4.0 * shape.bins / groups) * Width / 6;
    parallel_ranges(threads, shape.chunks * groups, 1, cycles, [&](Range pairs) {
      const Scratch<T> grad(lesser(rows, kGradRows) * Width), histograms(shape.chunk_size());
      for (int64_t c = pairs.begin / groups; c * groups < pairs.end; ++c) {
        const Chunk<T, Width> chunk(p, c);
        for (int64_t row = 0; row < rows; row += kGradRows) {
          const Range part{row, lesser(row + kGradRows, rows)};
          chunk.gather(p.grad, first + row, part.end - row, grad.data());
          const int64_t end = lesser(pairs.end - c * groups, groups);
          for (int64_t g = greater<int64_t>(pairs.begin - c * groups, 0); g < end; ++g) {
            const Group group = p.forest.group(g);
            // With one pass over the rows, all groups can use the same, warm, memory.
            T* histogram =
                histograms.data() + (rows > kGradRows) * int64_t(group.first_bin) * Width;
            if (sorts && SortedRows::repay(group, part)) {
              chunk.count(sorted.data()[row / kGradRows * groups + g], group, grad.data(), row > 0,
                          histogram);
            } else {
              if (row == 0) memset(histogram, 0, sizeof(T) * group.n_bins() * Width);
              chunk.count(bins, g, part, grad.data(), histogram);
            }
            if (part.end == rows)
              chunk.fold(group, histogram, gaps.data()[g], numeric && first == 0, out);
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
        const Chunk<T, Width> chunk(p, c);
        T* table = static_cast<T*>(p.table) + c * shape.chunk_size();
        for (int32_t g = 0; g < p.forest.n_groups; ++g) {
          chunk.build(g, static_cast<const T*>(p.weight), true, table);
        }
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
