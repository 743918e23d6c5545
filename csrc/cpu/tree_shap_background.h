// Shapley values against background rows, a leaf at a time.
//
// A leaf sees of a row only its pattern: a bit for each player on the path, set if the row leaves
// one of that player's edges. A row and a background row reach the leaf together only if their
// patterns are disjoint. With a bits set in the background's and b in the row's, and
// C = a! b! / (a + b)!, each of the a players then gains C / a of the leaf, and each of the b loses
// C / b.
//
// So the background is first reduced to each leaf's patterns and their counts. Where there are more
// rows than patterns that a leaf could see, its answers are tabled, and the work is rows plus
// background. A table is filled by the code that answers rows, so both give the same bits.
#pragma once

#include "cpu/tree_shap_stage.h"

namespace deeptlf::cpu::DEEPTLF_ISA::shap {

struct Edge {
  Test test;
  int32_t bit : 31;
  uint32_t right : 1;
};

struct Leaf {
  int32_t number, level, players;
  int32_t shared;  // the levels that it has in common with the leaf before, whose edges it omits
  bool counted;    // whether the background is counted by pattern, or else listed row by row
  int32_t output;
  // Two leaves of one value each, whose parent has a new player, differ only in a pattern's top
  // bit. They share their counts and their table, and the second has no edges or cells.
  bool first_twin, second_twin;
  int64_t patterns = 0, table = -1;  // how many it has, and where its table starts

  int32_t flipped_bit() const { return second_twin ? 1 << (players - 1) : 0; }
};

template <class T>
struct BackgroundStage : Stage {
  using Word = std::make_unsigned_t<IntOf<T>>;
  static constexpr int W = kLanes<T>, kBits = 8 * sizeof(T), kMostTabled = 12;

  // Each leaf's part of these follows that of the leaf before.
  std::vector<Leaf> leaves;
  std::vector<Edge> edges;
  std::vector<int32_t> leaf_cells;  // [output][player]
  std::vector<Word> patterns;       // `words` each, by the number of bits set
  std::vector<T> counts, tables;
  int32_t words = 1, most_players = 0;
  int64_t planned_bytes = 0;

  int64_t bytes() const { return planned_bytes; }

  // A short table is [player][pattern], and is read by permutes. In a longer one each pattern has a
  // vector of players, [W players][pattern][player], and the rows' vectors are transposed.
  static constexpr int kMostPermuted = kVectorBytes == 64 ? kMostPicked<T> : kMostPicked<T> / 2;
  static int64_t table_line(const Leaf& leaf) { return greater(1 << leaf.players, W); }
  static int64_t table_size(const Leaf& leaf) {
    const int64_t line = table_line(leaf);
    return line * (line <= kMostPermuted ? leaf.players : round_up(leaf.players, W));
  }

  // For each level of the path, `words` lines.
  class Patterns {
   public:
    explicit Patterns(const BackgroundStage& stage)
        : lines_(stage.words * kVectors), stack_(int64_t(stage.levels) * lines_) {
      for (int i = 0; i < lines_; ++i) stack_.data()[i] = Words<T>{};
    }

    DEEPTLF_INLINE const Words<T>* at(const Leaf& leaf, const Edge*& edge,
                                      TileKeys<T>& keys) const {
      Words<T>* above = stack_.data() + int64_t(leaf.shared) * lines_;
      const int vectors = keys.vectors, lines = lines_;
      for (int32_t level = leaf.shared; level < leaf.level; ++level, ++edge, above += lines) {
        const auto test = keys.comparison(edge->test);
        const IntOf<T> bit = Word(1) << edge->bit % kBits;
        const Words<T> if_left = splat(edge->right ? bit : 0), if_right = if_left ^ bit;
        if (lines > kVectors) memcpy(above + lines, above, lines * sizeof *above);
        Words<T>* word = above + edge->bit / kBits * kVectors;
        for (int v = 0; v < vectors; ++v) {
          word[lines + v] = word[v] | select<T>(test.goes_right(v), if_right, if_left);
        }
      }
      return above;
    }

   private:
    const int lines_;
    const Scratch<Words<T>> stack_;
  };

  // Of vectors, for `answer`.
  int64_t shares_size() const { return 2 * round_up(most_players, W) * kVectors; }

  // As `alone`, except that twins are weighed by their values and added up.
  __attribute__((noinline)) void answer(const TreeShapParams& p, const Leaf& leaf, int64_t first,
                                        const Words<T>* rows, int vectors, Vec<T>* shares) const {
    alone(leaf, first, rows, vectors, shares);
    if (!leaf.first_twin) return;
    const Leaf& twin = (&leaf)[1];
    Vec<T>* others = shares + shares_size() / 2;
    alone(twin, first + leaf.patterns, rows, vectors, others);
    const T* values = static_cast<const T*>(p.leaves);
    const T own = values[leaf.number], other = values[twin.number];
    for (int32_t i = 0; i < leaf.players * kVectors; i += kVectors) {
      for (int v = i; v < i + vectors; ++v) shares[v] = shares[v] * own + others[v] * other;
    }
  }

  // shares[player][vector]: the sum over the background of what a leaf of value 1 gives these rows.
  __attribute__((noinline)) void alone(const Leaf& leaf, int64_t first, const Words<T>* rows,
                                       int vectors, Vec<T>* shares) const {
    using V = Vec<T>;
    const IntOf<T> flip = leaf.flipped_bit();
    auto is_set = [&](int32_t i, int v) DEEPTLF_INLINE_LAMBDA {
      return ((rows[i / kBits * kVectors + v] ^ flip) & IntOf<T>(Word(1) << i % kBits)) != 0;
    };
    V b[kVectors], c[kVectors], lost[kVectors], gain[kVectors];
    for (int v = 0; v < vectors; ++v) {
      b[v] = lost[v] = V{}, c[v] = splat(T(1));
      for (int32_t i = 0; i < leaf.players; ++i) {
        b[v] = is_set(i, v) ? b[v] + 1 : b[v], shares[i * kVectors + v] = V{};
      }
    }
    const int32_t n_words = words;
    const Word* pattern = patterns.data() + first * n_words;
    T each = 0;
    for (int64_t k = 0, a = 0; k < leaf.patterns; ++k, pattern += n_words) {
      for (const int32_t bits = bits_set(pattern); a < bits;) {
        each = 1 / T(++a);
        for (int v = 0; v < vectors; ++v) c[v] *= T(a) / (T(a) + b[v]);
      }
      const T count = counts[first + k];
      for (int v = 0; v < vectors; ++v) {
        Words<T> both = (rows[v] ^ flip) & IntOf<T>(pattern[0]);
        for (int32_t w = 1; w < n_words; ++w) both |= rows[w * kVectors + v] & IntOf<T>(pattern[w]);
        const V met = both == 0 ? c[v] * count : V{};
        lost[v] += met, gain[v] = met * each;
      }
      for (int32_t w = 0; w < n_words; ++w) {
        for (Word rest = pattern[w]; rest; rest &= rest - 1) {
          V* share = shares + int64_t(w * kBits + std::countr_zero(rest)) * kVectors;
          for (int v = 0; v < vectors; ++v) share[v] += gain[v];
        }
      }
    }
    for (int v = 0; v < vectors; ++v) {
      const V loss = -lost[v] / b[v];
      for (int32_t i = 0; i < leaf.players; ++i) {
        shares[i * kVectors + v] = is_set(i, v) ? loss : shares[i * kVectors + v];
      }
    }
  }

  // A stage that is `kept` will serve any number of rows.
  void finish(const TreeShapParams& p, bool kept) {
    if (!count(p)) return;
    const Scratch<Vec<T>> shares(shares_size());
    memset(shares.data(), 0, shares_size() * kVectorBytes);
    const Scratch<Words<T>> rows(words * kVectors);
    memset(rows.data(), 0, words * kVectors * kVectorBytes);
    int64_t first = 0, size = 0;
    for (Leaf& leaf : leaves) {
      if (leaf.second_twin) continue;
      if (leaf.counted && leaf.players <= kMostTabled && (kept || p.x.rows > table_line(leaf))) {
        leaf.table = size, size += table_size(leaf);
      }
      cycles += 4.0 * ((leaf.table < 0 ? leaf.patterns : 0) + leaf.players * (1 + p.width())) / W;
    }
    tables.resize(size);
    for (const Leaf& leaf : leaves) {
      const int64_t line = leaf.table < 0 ? 0 : table_line(leaf);
      for (int64_t start = 0; start < line; start += kTile<T>) {
        const int vectors = int(lesser<int64_t>(kVectors, line / W));
        for (int v = 0; v < vectors; ++v) rows.data()[v] = lane_numbers<T>() + int(start + v * W);
        answer(p, leaf, first, rows.data(), vectors, shares.data());
        for (int v = 0; v < vectors; ++v) put_in_table(leaf, start + v * W, shares.data() + v);
      }
      first += leaf.patterns;
    }
  }

 private:
  // The answers for W patterns, from `first` on.
  DEEPTLF_INLINE void put_in_table(const Leaf& leaf, int64_t first, const Vec<T>* shares) {
    const int64_t line = table_line(leaf);
    T* table = tables.data() + leaf.table;
    if (line <= kMostPermuted) {
      for (int32_t i = 0; i < leaf.players; ++i)
        store(table + i * line + first, shares[i * kVectors]);
      return;
    }
    for (int32_t i = 0; i < leaf.players; i += W) {
      Vec<T> block[W];
      for (int k = 0; k < W; ++k) block[k] = shares[(i + k) * kVectors];
      transpose<T>(block);
      for (int k = 0; k < W; ++k) store(table + i * line + (first + k) * W, block[k]);
    }
  }

  DEEPTLF_INLINE int32_t bits_set(const Word* pattern) const {
    int32_t bits = std::popcount(pattern[0]);
    for (int32_t w = 1; w < words; ++w) bits += std::popcount(pattern[w]);
    return bits;
  }

  // Passes the background through the leaves. False if it was stopped.
  bool count(const TreeShapParams& p) {
    const int64_t total = p.background.rows;
    auto room = [&](const Leaf& leaf) {
      return leaf.counted ? 1ll << leaf.players : total * words;
    };
    int64_t size = 0;
    for (const Leaf& leaf : leaves) size += leaf.second_twin ? 0 : room(leaf);
    std::vector<Word> seen(size);
    TileKeys<T> keys(p.forest, *this, p.background);
    const Patterns path(*this);
    for (int64_t row = 0; row < total; row += kTile<T>) {
      if (p.stopped(0)) return false;
      const int rows = int(lesser<int64_t>(kTile<T>, total - row));
      keys.fill(row, rows);
      const Edge* edge = edges.data();
      Word* own = seen.data();
      for (const Leaf& leaf : leaves) {
        if (leaf.second_twin) continue;
        const Word* found = reinterpret_cast<const Word*>(path.at(leaf, edge, keys));
        if (leaf.counted) {
#pragma GCC unroll 8
          for (int r = 0; r < rows; ++r) ++own[found[r]];
        } else {
          for (int32_t w = 0; w < words; ++w) {
            for (int r = 0; r < rows; ++r) own[(row + r) * words + w] = found[w * kTile<T> + r];
          }
        }
        own += room(leaf);
      }
    }
    const Word* own = seen.data();
    for (Leaf& leaf : leaves) {
      const double reached =
          double(take_patterns(leaf, own, leaf.counted ? room(leaf) : total)) / total;
      for (int64_t c = 0; c < p.width(); ++c) {
        means[leaf.output + c] +=
            reached * static_cast<const T*>(p.leaves)[leaf.number * p.width() + c];
      }
      own += leaf.first_twin ? 0 : room(leaf);
    }
    return true;
  }

  // Sorts a leaf's patterns by their bits, and returns how many background rows reach it.
  int64_t take_patterns(Leaf& leaf, const Word* seen, int64_t size) {
    const int64_t flip = leaf.flipped_bit();
    auto each = [&](auto use) DEEPTLF_INLINE_LAMBDA {
      for (int64_t i = 0; i < size; ++i) {
        if (!leaf.counted) {
          use(bits_set(seen + i * words), seen + i * words, words, 1);
        } else if (const Word pattern = Word(i), rows = seen[i ^ flip]; rows) {
          use(std::popcount(pattern), &pattern, 1, rows);
        }
      }
    };
    std::vector<int64_t> next(leaf.players + 2);
    int64_t reached = 0;
    each([&](int32_t bits, const Word*, int32_t, Word rows) {
      ++next[bits + 1], ++leaf.patterns, reached += bits ? 0 : rows;
    });
    next[0] = counts.size();
    for (int32_t bits = 0; bits < leaf.players; ++bits) next[bits + 1] += next[bits];
    counts.resize(counts.size() + leaf.patterns), patterns.resize(counts.size() * words);
    each([&](int32_t bits, const Word* pattern, int32_t length, Word rows) {
      for (int32_t w = 0; w < length; ++w) patterns[next[bits] * words + w] = pattern[w];
      counts[next[bits]++] = T(rows);
    });
    return reached;
  }
};

template <class T>
class BackgroundPlanner {
 public:
  using Planned = BackgroundStage<T>;

  BackgroundPlanner(const TreeShapParams& p, Range trees)
      : p_(p), reader_(p), tree_(int32_t(trees.begin)), end_(int32_t(trees.end)) {}
  bool more() const { return tree_ < end_; }

  // Where a stage ends decides the order of additions, so it must not depend on the rows.
  void fill(Planned& stage) {
    CellNumbers cells(stage);
    auto has_room = [&] {
      if (twin_follows(stage)) return true;
      return stage.bytes() < Stage::kBytes * (stage.leaves.size() < 64 ? 32 : 1);
    };
    for (int32_t shared = 0; more() && has_room();) {
      if (!at_) visits_ = &reader_.read(tree_), shared = 0;
      const Visit& visit = (*visits_)[at_];
      path_.resize(visit.level + 1);
      path_[visit.level] = at_;
      shared = lesser(shared, greater(visit.level - 1, 0));
      if (!visit.right) add_leaf(stage, cells, visit, shared), shared = visit.level;
      if (++at_ == int32_t(visits_->size())) at_ = 0, ++tree_;
    }
    stage.take_slots(p_.forest, stage.edges);
    stage.words = greater<int32_t>(ceil_div(stage.most_players, Planned::kBits), 1);
    stage.done = (tree_ + double(at_) / visits_->size()) / p_.trees.n_trees;
  }

 private:
  static bool twin_follows(const Planned& stage) {
    return !stage.leaves.empty() && stage.leaves.back().first_twin;
  }

  void add_leaf(Planned& stage, CellNumbers& cells, const Visit& visit, int32_t shared) {
    const std::vector<Visit>& visits = *visits_;
    const bool second_twin = twin_follows(stage);
    bits_.resize(visit.level);
    players_.clear();
    for (int32_t level = 0; level < visit.level && !second_twin; ++level) {
      const Visit& node = visits[path_[level]];
      const bool first = node.earlier == TreeReader::kNone;
      bits_[level] = first ? node.players : bits_[visits[node.earlier].level - 1];
      if (first) players_.push_back(node.player);
      if (level < shared) continue;
      stage.edges.push_back({node.test, bits_[level], path_[level + 1] == node.right});
    }
    const int64_t rows = p_.background.rows, output = p_.first_output(tree_);
    for (int64_t c = output; c < output + p_.width(); ++c) {
      for (const int32_t player : players_) {
        stage.leaf_cells.push_back(cells(c * p_.per_output() + player));
      }
    }
    const int64_t possible = 1ll << lesser(visit.players, 62);
    const bool counted =
        possible <= greater<int64_t>(4 * rows, 64) && visit.players < 31 && rows < UINT32_MAX;
    const bool first_twin = counted && p_.width() == 1 && at_ &&
                            visits[visit.parent].right == at_ + 1 && !visits[at_ + 1].right &&
                            visits[visit.parent].earlier == TreeReader::kNone;
    const Leaf leaf{visit.leaf, visit.level,     visit.players, shared,
                    counted,    int32_t(output), first_twin,    second_twin};
    const bool tabled = counted && !second_twin && leaf.players <= Planned::kMostTabled;
    const int64_t numbers = 2 * lesser(possible, rows) + (tabled ? Planned::table_size(leaf) : 0);
    stage.leaves.push_back(leaf);
    stage.planned_bytes += sizeof leaf + numbers * sizeof(T) + 4 * p_.width() * leaf.players;
    stage.levels = greater(stage.levels, leaf.level + 1);
    stage.most_players = greater(stage.most_players, leaf.players);
  }

  const TreeShapParams& p_;
  TreeReader reader_;
  int32_t tree_, end_, at_ = 0;
  const std::vector<Visit>* visits_ = nullptr;
  std::vector<int32_t> path_, bits_, players_;
};

template <class T>
class BackgroundWalker {
  using V = Vec<T>;
  using Planned = BackgroundStage<T>;
  static constexpr int W = kLanes<T>;

 public:
  BackgroundWalker(const TreeShapParams& p, const Planned& stage)
      : p_(p), stage_(stage), path_(stage), shares_(stage.shares_size()) {}

  void run(TileKeys<T>& keys, V* cells) {
    const Edge* edge = stage_.edges.data();
    const int32_t* cell = stage_.leaf_cells.data();
    const int64_t width = p_.width();
    const int vectors = keys.vectors;
    const T per_row = T(1) / p_.background.rows;
    V* const shares = shares_.data();
    int64_t first = 0;
    for (const Leaf& leaf : stage_.leaves) {
      first += leaf.patterns;
      if (leaf.second_twin) continue;
      const Words<T>* rows = path_.at(leaf, edge, keys);
      leaf.table < 0 ? stage_.answer(p_, leaf, first - leaf.patterns, rows, vectors, shares)
                     : look_up(leaf, rows, vectors, shares);
      for (int64_t c = 0; c < width; ++c) {
        const T own = static_cast<const T*>(p_.leaves)[leaf.number * width + c];
        const V value = splat(leaf.first_twin ? per_row : own * per_row);
        for (int32_t i = 0; i < leaf.players; ++i) {
          V* sums = cells + int64_t(*cell++) * kVectors;
          for (int v = 0; v < vectors; ++v) sums[v] += shares[i * kVectors + v] * value;
        }
      }
    }
  }

 private:
  // N is the number of vectors in a player's line of a short table.
  template <int N = 1>
  DEEPTLF_INLINE void look_up(const Leaf& leaf, const Words<T>* rows, int vectors,
                              V* shares) const {
    const int64_t line = Planned::table_line(leaf);
    const T* table = stage_.tables.data() + leaf.table;
    if constexpr (N * W <= Planned::kMostPermuted) {
      if (line > N * W) return look_up<2 * N>(leaf, rows, vectors, shares);
      for (int32_t i = 0; i < leaf.players; ++i, table += line, shares += kVectors) {
        V held[N];
        DEEPTLF_UNROLL
        for (int k = 0; k < N; ++k) held[k] = load(table + k * W);
        for (int v = 0; v < vectors; ++v) shares[v] = pick<T, N>(held, rows[v]);
      }
    } else {
      for (int32_t i = 0; i < leaf.players; i += W, table += line * W, shares += W * kVectors) {
        const auto* pattern = reinterpret_cast<const typename Planned::Word*>(rows);
        for (int v = 0; v < vectors; ++v, pattern += W) {
          V block[W];
          DEEPTLF_UNROLL
          for (int k = 0; k < W; ++k) block[k] = load(table + uint64_t(pattern[k]) * W);
          transpose<T>(block);
          DEEPTLF_UNROLL
          for (int k = 0; k < W; ++k) shares[k * kVectors + v] = block[k];
        }
      }
    }
  }

  const TreeShapParams& p_;
  const Planned& stage_;
  const typename Planned::Patterns path_;
  const Scratch<V> shares_;
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA::shap
