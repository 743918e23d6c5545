// The trees are prepared in stages, and tiles of rows pass through one stage after another, a row
// to a lane. tree_shap_cover.h and tree_shap_background.h have the two methods. No sum crosses
// lanes and no stage depends on the rows, so a row's result is the same in any batch.
#include "cpu/tree_shap_background.h"
#include "cpu/tree_shap_cover.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

using namespace shap;

// The stages that are held at once. A caller may keep them, if they are all that there are.
constexpr int64_t kBytesKept = 128 << 20, kBytesForThread = 2 << 20;

template <class Planner>
std::vector<typename Planner::Planned> next_stages(Planner& planner, const TreeShapParams& p,
                                                   const Threads& threads, int64_t budget) {
  std::vector<typename Planner::Planned> stages;
  for (int64_t bytes = 0; planner.more() && bytes < budget; bytes += stages.back().bytes()) {
    stages.emplace_back().means.resize(p.outputs);
    planner.fill(stages.back());
  }
  const int64_t parts = p.cover ? 1 : lesser<int64_t>(threads.count, stages.size());
  parallel(threads, parts, [&](int64_t part) {
    for (size_t i = part; i < stages.size(); i += parts) stages[i].finish(p);
  });
  return stages;
}

template <class T, class Walker, class Planned>
void add_stage(const TreeShapParams& p, const Planned& stage, Range range, double done_before) {
  const int64_t n_cells = stage.cells.size(), stride = p.outputs * p.per_output();
  TileKeys<T> keys(p.forest, stage, p.x);
  Walker walker(p, stage);
  const Scratch<Vec<T>> cells(n_cells * kVectors);
  for (int64_t row = range.begin; row < range.end; row += kTile<T>) {
    const double part = double(row - range.begin) / (range.end - range.begin);
    if (p.stopped(done_before + part * (stage.done - done_before))) return;
    const int64_t rows = lesser<int64_t>(kTile<T>, range.end - row);
    keys.fill(row, rows);
    memset(cells.data(), 0, n_cells * kVectors * kVectorBytes);
    walker.run(keys, cells.data());
    for (int64_t r = 0; r < rows; ++r) {
      T* out = static_cast<T*>(p.out) + (row + r) * stride;
      const T* sums = reinterpret_cast<const T*>(cells.data()) + r;
      for (int64_t c = 0; c < n_cells; ++c) out[stage.cells[c]] += sums[c * kTile<T>];
    }
  }
}

// Sets the bias. Pairs are mirrored, and the diagonal keeps what they leave of a player's value.
template <class T>
void finish_rows(const TreeShapParams& p, const std::vector<double>& means, Range range) {
  const int64_t side = p.players + 1;
  for (int64_t k = range.begin * p.outputs; k < range.end * p.outputs; ++k) {
    T* out = static_cast<T*>(p.out) + k * p.per_output();
    out[p.per_output() - 1] = T(means[k % p.outputs]);
    for (int64_t i = 0; p.pairs && i < p.players; ++i) {
      double shared = 0;
      for (int64_t j = 0; j < i; ++j) shared += out[i * side + j] = out[j * side + i];
      for (int64_t j = i + 1; j < p.players; ++j) shared += out[i * side + j];
      out[i * side + i] -= shared;
    }
  }
}

template <class T, class Planner, class Walker>
void explain(const TreeShapParams& p, const Threads& threads) {
  using Stages = std::vector<typename Planner::Planned>;
  const int64_t stride = p.outputs * p.per_output();
  std::vector<double> means(p.outputs);
  for (int64_t o = 0; p.bias && o < p.outputs; ++o) means[o] = static_cast<const T*>(p.bias)[o];

  double done = 0;
  auto add = [&](const Stages& stages, bool first, bool last) {
    double cycles = first || last ? stride : 0;
    for (const Stage& stage : stages) {
      cycles += stage.cycles;
      for (int64_t o = 0; o < p.outputs; ++o) means[o] += stage.means[o];
    }
    parallel_ranges(threads, p.x.rows, kLanes<T>, cycles, [&](Range range) {
      const FlushDenormals flush;
      T* out = static_cast<T*>(p.out);
      if (first) std::fill(out + range.begin * stride, out + range.end * stride, T(0));
      for (size_t i = 0; i < stages.size(); ++i) {
        add_stage<T, Walker>(p, stages[i], range, i ? stages[i - 1].done : done);
      }
      if (last) finish_rows<T>(p, means, range);
    });
    done = stages.back().done;
  };

  if (p.prepared && *p.prepared) {
    return add(*static_cast<const Stages*>(p.prepared->get()), true, true);
  }
  Planner planner(p);
  for (bool first = true; planner.more(); first = false) {
    const int64_t budget = p.prepared && first ? kBytesKept : threads.count * kBytesForThread;
    const auto stages = std::make_shared<const Stages>(next_stages(planner, p, threads, budget));
    if (p.stopped(done)) return;
    if (p.prepared && first && !planner.more()) *p.prepared = stages;
    add(*stages, first, !planner.more());
  }
}

template <class T>
void explain(const TreeShapParams& p, const Threads& threads) {
  if (!p.cover) return explain<T, BackgroundPlanner<T>, BackgroundWalker<T>>(p, threads);
  if (p.pairs) return explain<T, CoverPlanner<T>, CoverWalker<T, true>>(p, threads);
  explain<T, CoverPlanner<T>, CoverWalker<T, false>>(p, threads);
}

}  // namespace

void tree_shap(const TreeShapParams& p, const Threads& threads) {
  const FlushDenormals flush;  // whatever the caller has set, so that it changes no result
  p.dtype == Dtype::kFloat32 ? explain<float>(p, threads) : explain<double>(p, threads);
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
