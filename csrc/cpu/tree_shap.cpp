// The trees are prepared in stages, and tiles of rows pass through one stage after another, a row
// to a lane. tree_shap_cover.h and tree_shap_background.h have the two methods. No sum crosses
// lanes and no stage depends on the rows, so a row's result is the same in any batch.
#include <atomic>
#include <deque>

#include "cpu/tree_shap_background.h"
#include "cpu/tree_shap_cover.h"

namespace deeptlf::cpu::DEEPTLF_ISA {
namespace {

using namespace shap;

// The stages that are held at once. A caller may keep them, if they are all that there are.
constexpr int64_t kBytesKept = 128 << 20, kBytesForThread = 2 << 20;
constexpr double kCyclesOfPiece = 1 << 27;

// Threads take the pieces as they come free. So the caller's, which alone can notice Ctrl-C, never
// waits long for another.
template <class F>
void in_pieces(const Threads& threads, int64_t workers, int64_t pieces, const F& body) {
  std::atomic<int64_t> next = 0;
  parallel(threads, lesser(workers, pieces), [&](int64_t) {
    const FlushDenormals flush;
    for (int64_t piece; (piece = next++) < pieces;) body(piece);
  });
}

// Threads plan runs of trees side by side, since that takes as long as some hundred rows. Runs and
// stages decide the order of additions, so neither depends on the threads.
template <class Planner>
class Planning {
 public:
  using Stages = std::vector<typename Planner::Planned>;

  explicit Planning(const TreeShapParams& p) : p_(p), n_runs_(count_runs(p)) {}
  bool more() const { return begun_ < n_runs_ || !runs_.empty(); }

  Stages next_stages(const Threads& threads, int64_t budget) {
    Stages stages;
    for (int64_t bytes = 0; more() && bytes < budget;) {
      while (begun_ < n_runs_ && int64_t(runs_.size()) < threads.count) {
        runs_.emplace_back(p_, share(p_.trees.n_trees, begun_++, n_runs_));
      }
      in_pieces(threads, threads.count, runs_.size(), [&](int64_t i) { plan(runs_[i]); });
      for (; !runs_.empty(); runs_.pop_front()) {
        for (auto& stage : std::exchange(runs_.front().stages, {})) {
          bytes += stages.emplace_back(std::move(stage)).bytes();
        }
        if (runs_.front().planner.more()) break;
      }
    }
    return stages;
  }

 private:
  struct Run {
    Run(const TreeShapParams& p, Range trees) : planner(p, trees) {}

    Planner planner;
    Stages stages;  // that wait for those of the runs before
  };

  // A run is about one stage, which costs a row as much for each slot as for a node. The work of
  // a background's stages is in `finish`.
  static int64_t count_runs(const TreeShapParams& p) {
    const int64_t nodes = p.forest.n_nodes * p.width(), least = 32ll * p.forest.n_slots + 512;
    const int64_t runs = round_up(ceil_div(nodes, greater<int64_t>(6400, least)), 2);
    return lesser<int64_t>(p.cover && nodes >= 2 * least ? runs : 1, p.trees.n_trees);
  }

  void plan(Run& run) const {
    if (!run.stages.empty()) return;
    for (int64_t bytes = 0; run.planner.more() && bytes < kBytesForThread;) {
      run.stages.emplace_back().means.resize(p_.outputs);
      run.planner.fill(run.stages.back());
      bytes += run.stages.back().bytes();
    }
  }

  const TreeShapParams& p_;
  const int64_t n_runs_;
  int64_t begun_ = 0;
  std::deque<Run> runs_;
};

template <class T, class Walker, class Planned>
void add_stage(const TreeShapParams& p, const Planned& stage, Range range, double done) {
  const int64_t n_cells = stage.cells.size(), stride = p.outputs * p.per_output();
  TileKeys<T> keys(p.forest, stage, p.x);
  Walker walker(p, stage);
  const Scratch<Vec<T>> cells(n_cells * kVectors);
  for (int64_t row = range.begin; row < range.end; row += kTile<T>) {
    if (p.stopped(done)) return;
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
    const int64_t rows = p.x.rows, workers = threads_for(threads, rows * cycles);
    const int64_t step = lesser(round_up(int64_t(kCyclesOfPiece / (cycles + 1)) + 1, 4 * kTile<T>),
                                round_up(ceil_div(rows, workers), kLanes<T>));
    in_pieces(threads, workers, ceil_div(rows, step), [&](int64_t piece) {
      const Range range{piece * step, lesser((piece + 1) * step, rows)};
      const double so_far = done + (stages.back().done - done) * range.begin / rows;
      if (p.stopped(so_far)) return;
      T* out = static_cast<T*>(p.out);
      if (first) std::fill(out + range.begin * stride, out + range.end * stride, T(0));
      for (const auto& stage : stages) add_stage<T, Walker>(p, stage, range, so_far);
      if (last) finish_rows<T>(p, means, range);
    });
    done = stages.back().done;
  };

  if (p.prepared && *p.prepared) {
    return add(*static_cast<const Stages*>(p.prepared->get()), true, true);
  }
  Planning<Planner> planning(p);
  for (bool first = true; planning.more(); first = false) {
    const int64_t budget = p.prepared && first ? kBytesKept : threads.count * kBytesForThread;
    const auto stages = std::make_shared<Stages>(planning.next_stages(threads, budget));
    const bool kept = p.prepared && first && !planning.more();
    in_pieces(threads, p.cover ? 1 : threads.count, stages->size(),
              [&](int64_t i) { (*stages)[i].finish(p, kept); });
    if (p.stopped(done)) return;
    if (kept) *p.prepared = stages;
    add(*stages, first, !planning.more());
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
