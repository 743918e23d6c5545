// Shapley values by cover: a walk down and up each tree, with a row in each lane.
//
// Each player's f is divided by what it would be if the row followed its edges, and the leaves'
// constants take that product, with the weight of the point over t (1 - t). So going down, a row
// that follows an edge needs no arithmetic, and one that leaves the path is multiplied by 1 - u,
// where u = t / (z (1 - t) + t). Nothing is divided by z, which may be 0. Coming up, the leaves are
// summed, and an edge credits its player with that sum times the change in o u.
//
// The points of the quadrature are independent, so a walk takes two or three of them, and a deep
// tree or one of several outputs takes several walks. Any number of rows runs the same code.
#pragma once

#include <algorithm>
#include <map>

#include "cpu/tree_shap_stage.h"

namespace deeptlf::cpu::DEEPTLF_ISA::shap {

// A node. The stack has two places for each level, one for each child of the node above.
struct Step {
  enum : uint32_t { kLeftLeaf = 1, kRightLeaf = 2, kTwig = 3, kRepeat = 4 };

  uint32_t kind : 3;
  uint32_t closes : 29;  // how many nodes above are finished after it
  int32_t place;
  int32_t earlier;  // with kRepeat, the place of the last edge of the same player
  int32_t cell;
  Test test;
};

// For pairs: another player on a node's path, and the place of its last edge.
struct Partner {
  int32_t place, cell;
};

template <class T>
struct CoverStage : Stage {
  struct Walk {
    int32_t points, steps;
  };

  std::vector<Walk> walks;
  std::vector<Step> steps;
  std::vector<T> numbers;         // each step's constants in turn, a value for each point
  std::vector<Partner> partners;  // for each step a count, in `place`, and then that many

  int64_t bytes() const {
    return steps.size() * sizeof(Step) + numbers.size() * sizeof(T) +
           partners.size() * sizeof(Partner);
  }

  void finish(const TreeShapParams&, bool) {}
};

template <class T>
class CoverPlanner {
  static constexpr int kMostPoints = 3;
  static constexpr int32_t kNone = TreeReader::kNone;

 public:
  using Planned = CoverStage<T>;

  CoverPlanner(const TreeShapParams& p, Range trees)
      : p_(p), reader_(p), tree_(int32_t(trees.begin)), end_(int32_t(trees.end)) {}
  bool more() const { return tree_ < end_; }

  void fill(Planned& stage) {
    CellNumbers cells(stage);
    while (more() && stage.bytes() < Stage::kBytes && stage.cells.size() < 1024) {
      if (!column_ && !point_) read_tree();
      if (!point_) stage.means[p_.first_output(tree_) + column_] += take_mean();
      const int32_t left = int32_t(rule_->size()) - point_;
      const int32_t points = left == 2 || left == 4 ? 2 : kMostPoints;
      if (visits_->size() > 1) {
        points == 2 ? add_walk<2>(stage, cells) : add_walk<kMostPoints>(stage, cells);
      }
      if ((point_ += points) < int32_t(rule_->size())) continue;
      point_ = 0;
      if (++column_ == p_.width()) column_ = 0, ++tree_;
    }
    stage.take_slots(p_.forest, stage.steps);
    stage.cycles = (20.0 * stage.steps.size() + 4.0 * stage.partners.size()) / kLanes<T>;
    stage.done =
        (tree_ + (column_ + double(point_) / rule_->size()) / p_.width()) / p_.trees.n_trees;
  }

 private:
  // Of the edge into a visit.
  struct Shares {
    double cover, edge = 1, player = 1, path = 1;
  };

  // Of the edge into a place, at each point: its player's f and u, and the product of all f.
  struct Factors {
    double f[kMostPoints], u[kMostPoints], all[kMostPoints];
  };

  void read_tree() {
    const std::vector<Visit>& visits = *(visits_ = &reader_.read(tree_));
    shares_.assign(visits.size(), {});
    int32_t players = 0;
    levels_ = 1;
    for (size_t i = visits.size(); i--;) {
      const Visit& visit = visits[i];
      const double own = visit.right ? 0 : static_cast<const T*>(p_.cover)[visit.leaf];
      shares_[i].cover =
          visit.right ? shares_[i + 1].cover + shares_[visit.right].cover : greater(0.0, own);
      players = greater(players, visit.players), levels_ = greater(levels_, visit.level + 1);
    }
    for (size_t i = 1; i < visits.size(); ++i) {
      const int32_t parent = visits[i].parent, earlier = visits[parent].earlier;
      Shares& own = shares_[i];
      own.edge = cover_share(own.cover, shares_[parent].cover);
      own.player = own.edge * (earlier == kNone ? 1 : shares_[earlier].player);
      own.path = own.edge * shares_[parent].path;
    }
    const int32_t points = greater((players + 1) / 2, 2);
    std::vector<QuadraturePoint>& rule = rules_[points];
    while (int32_t(rule.size()) < points) rule.push_back(quadrature_point(rule.size(), points));
    rule_ = &rule;
    factors_.resize(2 * levels_);
  }

  double value(int32_t visit) const {
    return static_cast<const T*>(p_.leaves)[(*visits_)[visit].leaf * p_.width() + column_];
  }

  // The walk takes it from every leaf, which changes no player's value and saves digits.
  double take_mean() {
    mean_ = 0;
    for (size_t i = 0; i < shares_.size(); ++i) {
      if (!(*visits_)[i].right) mean_ += shares_[i].path * value(i);
    }
    return mean_;
  }

  int32_t place_of(int32_t at) const {
    const Visit& visit = (*visits_)[at];
    return 2 * visit.level + (at && at != visit.parent + 1);
  }

  // Place 1 has no node, and stands for a player's state before its first edge.
  template <int Q>
  void add_walk(Planned& stage, CellNumbers& cells) {
    const std::vector<Visit>& visits = *visits_;
    const int64_t first_cell = (p_.first_output(tree_) + column_) * p_.per_output();
    const int64_t diagonal = p_.pairs ? p_.players + 2 : 1;
    const size_t first_step = stage.steps.size();
    double t[Q], over_t[Q];
    for (int q = 0; q < Q; ++q) {
      const QuadraturePoint point = (*rule_)[point_ + q];
      t[q] = factors_[1].u[q] = point.t, over_t[q] = 1 / point.t, factors_[1].f[q] = 1;
      factors_[0].all[q] = point.weight / (point.t * (1 - point.t));
    }
    auto put = [&](auto number) DEEPTLF_INLINE_LAMBDA {
      for (int q = 0; q < Q; ++q) stage.numbers.push_back(T(number(q)));
    };

    for (int32_t at = 0; at < int32_t(visits.size()); ++at) {
      const Visit& visit = visits[at];
      if (!visit.right) continue;
      const bool repeat = visit.earlier != kNone;
      const int32_t child[2] = {at + 1, visit.right};
      const bool leaf[2] = {!visits[child[0]].right, !visits[child[1]].right};
      Step step{.kind = (leaf[0] + 2u * leaf[1] + 4u * repeat) & 7,
                .closes = 0,
                .place = place_of(at),
                .earlier = repeat ? place_of(visit.earlier) : 1,
                .cell = cells(first_cell + visit.player * diagonal),
                .test = visit.test};

      const Factors &own = factors_[step.place], &old = factors_[step.earlier];
      Factors* below = &factors_[2 * visit.level + 2];
      double stays_off[2][Q], end[2][Q];
      for (int side = 0; side < 2; ++side) {
        const Shares& shares = shares_[child[side]];
        const double centred = leaf[side] ? value(child[side]) - mean_ : 0;
        for (int q = 0; q < Q; ++q) {
          const double f = below[side].f[q] = shares.player * (1 - t[q]) + t[q];
          const double u = below[side].u[q] = t[q] / f;
          below[side].all[q] = own.all[q] * f * old.u[q] * over_t[q];
          stays_off[side][q] = shares.edge * u * old.f[q] * over_t[q];
          end[side][q] = centred * below[side].all[q];
        }
      }

      if (leaf[0] && leaf[1]) {
        for (int side = 0; side < 2; ++side) {
          auto sum = [&](int q) { return end[side][q] + (1 - below[!side].u[q]) * end[!side][q]; };
          put(sum);
          put([&](int q) { return end[side][q] * below[side].u[q] - sum(q) * old.u[q]; });
        }
        if (repeat) {
          put([&](int q) { return stays_off[0][q] * end[0][q] + stays_off[1][q] * end[1][q]; });
        }
        int32_t next = at + 3;  // nothing is left open at or below the level of the next node
        while (next < int32_t(visits.size()) && !visits[next].right) ++next;
        step.closes = visit.level - (next < int32_t(visits.size()) ? visits[next].level : 0);
      } else {
        for (int side = 0; side < 2; ++side) put([&](int q) { return -below[side].u[q]; });
        put([&](int q) { return -old.u[q]; });
        if (leaf[0] || leaf[1]) put([&](int q) { return end[leaf[1]][q]; });
        for (int side = 0; repeat && side < 2; ++side)
          put([&](int q) { return stays_off[side][q]; });
      }
      stage.steps.push_back(step);

      if (!p_.pairs) continue;
      put([&](int q) { return -0.5 / (1 - t[q]); });
      stage.partners.push_back({visit.players - repeat, 0});
      met_.assign(1, visit.player);
      for (int32_t edge = at; edge; edge = visits[edge].parent) {
        const int32_t other = visits[visits[edge].parent].player, place = place_of(edge);
        if (std::find(met_.begin(), met_.end(), other) != met_.end()) continue;
        met_.push_back(other);
        const int64_t low = lesser(other, visit.player), high = greater(other, visit.player);
        stage.partners.push_back({place, cells(first_cell + low * (p_.players + 1) + high)});
        put([&](int q) { return 0.5 * factors_[place].u[q] * over_t[q] / (1 - t[q]); });
      }
    }
    stage.walks.push_back({Q, int32_t(stage.steps.size() - first_step)});
    stage.levels = greater(stage.levels, levels_);
  }

  const TreeShapParams& p_;
  TreeReader reader_;
  int32_t tree_, end_, point_ = 0, levels_ = 1;
  int64_t column_ = 0;
  double mean_ = 0;
  const std::vector<Visit>* visits_ = nullptr;
  const std::vector<QuadraturePoint>* rule_ = nullptr;
  std::map<int32_t, std::vector<QuadraturePoint>> rules_;
  std::vector<Shares> shares_;
  std::vector<Factors> factors_;
  std::vector<int32_t> met_;
};

template <class T, bool Pairs>
class CoverWalker {
  using V = Vec<T>;
  static constexpr int kPlace = 3 * kVectors;  // vectors, with a tile's points side by side

  // Where a step's records start.
  struct Cursor {
    const Step* step;
    const T* numbers;
    const Partner* partners;
  };

 public:
  explicit CoverWalker(const TreeShapParams&, const CoverStage<T>& stage)
      : stage_(stage),
        stack_(2ll * stage.levels * kPlace),
        follows_(2ll * stage.levels * kVectors),
        open_(stage.levels) {
    for (int i = 0; i < kPlace; ++i) stack_.data()[kPlace + i] = splat(T(1));
  }

  void run(TileKeys<T>& keys, V* cells) {
    Cursor at{stage_.steps.data(), stage_.numbers.data(), stage_.partners.data()};
    for (const auto [points, steps] : stage_.walks) {
      at = points == 2 ? walk<2>(at, steps, keys, cells) : walk<3>(at, steps, keys, cells);
    }
  }

 private:
  // What a walk's steps work on. A place holds a product going down, and then a sum coming up.
  struct Tile {
    V *stack, *cells;
    Mask<T>* follows;  // for each place, the rows that follow all its player's edges so far
    int vectors;

    DEEPTLF_INLINE V* values(int64_t place) const { return stack + place * kPlace; }
    DEEPTLF_INLINE Mask<T>* masks(int64_t place) const { return follows + place * kVectors; }
    DEEPTLF_INLINE V* cell(int64_t number) const { return cells + number * kVectors; }
    // Place 1 holds ones, for the root.
    DEEPTLF_INLINE const V* product(const Step& step) const {
      return values(greater(step.place, 1));
    }
  };

  template <int Q>
  struct Constants {
    V at[Q];

    DEEPTLF_INLINE explicit Constants(const T* numbers) {
      DEEPTLF_UNROLL
      for (int q = 0; q < Q; ++q) at[q] = splat(numbers[q]);
    }

    DEEPTLF_INLINE V dot(const V* values) const {
      V sum = values[0] * at[0];
      DEEPTLF_UNROLL
      for (int q = 1; q < Q; ++q) sum += values[q] * at[q];
      return sum;
    }
  };

  static constexpr int constants_of(uint32_t kind) {
    const bool repeat = kind & Step::kRepeat;
    return (kind & Step::kTwig) == Step::kTwig ? 4 + repeat
                                               : 3 + bool(kind & Step::kTwig) + 2 * repeat;
  }

  template <int Q>
  __attribute__((noinline)) Cursor walk(Cursor at, int32_t steps, TileKeys<T>& keys, V* cells) {
    const Tile tile{stack_.data(), cells, follows_.data(), keys.vectors};
    Cursor* open = open_.data();
    for (const Step* end = at.step + steps; at.step < end; ++at.step) {
      const Step& step = *at.step;
      const auto test = keys.comparison(step.test);
      auto take = [&]<uint32_t Kind>() DEEPTLF_INLINE_LAMBDA {
        if constexpr ((Kind & Step::kTwig) == Step::kTwig) {
          twig<Q, Kind>(tile, at, test);
        } else {
          down<Q, Kind>(tile, *open++ = at, test);
        }
        at.numbers += Q * constants_of(Kind);
      };
      switch (step.kind) {
        case 0:
          take.template operator()<0>();
          break;
        case 1:
          take.template operator()<1>();
          break;
        case 2:
          take.template operator()<2>();
          break;
        case 3:
          take.template operator()<3>();
          break;
        case 4:
          take.template operator()<4>();
          break;
        case 5:
          take.template operator()<5>();
          break;
        case 6:
          take.template operator()<6>();
          break;
        case 7:
          take.template operator()<7>();
          break;
      }
      if constexpr (Pairs) {
        const int64_t records = 1 + at.partners->place;
        at.numbers += Q * records, at.partners += records;
      }
      for (uint32_t left = step.closes; left; --left) up<Q>(tile, *--open);
    }
    return at;
  }

  template <int Q, uint32_t Kind, class Comparison>
  static DEEPTLF_INLINE void down(const Tile tile, const Cursor at, const Comparison test) {
    constexpr bool kRepeat = Kind & Step::kRepeat, kLeaf = Kind & Step::kTwig;
    const Step& step = *at.step;
    const T* rest = at.numbers + (3 + kLeaf) * Q * kRepeat;
    const Constants<Q> left_u(at.numbers), right_u(at.numbers + Q), end(at.numbers + 3 * Q * kLeaf);
    const Constants<Q> left_off(rest), right_off(rest + Q);
    const V* product = tile.product(step);
    V* below = tile.values((step.place | 1) + 1);
    Mask<T>*follows = tile.masks((step.place | 1) + 1), *before = tile.masks(step.earlier);
    for (int v = 0; v < tile.vectors; ++v, product += Q, below += Q) {
      Mask<T> right = test.goes_right(v), left = ~right, on{};
      if constexpr (kRepeat) on = before[v], left &= on, right &= on;
      follows[v] = left, follows[kVectors + v] = right;
      DEEPTLF_UNROLL
      for (int q = 0; q < Q; ++q) {
        const V d = product[q];
        V a = add_where<T>(right, d, d, left_u.at[q]), b = add_where<T>(left, d, d, right_u.at[q]);
        if constexpr (kRepeat) {
          a = select<T>(on, a, d * left_off.at[q]), b = select<T>(on, b, d * right_off.at[q]);
        }
        below[q] = Kind & Step::kLeftLeaf ? a * end.at[q] : a;
        below[kPlace + q] = Kind & Step::kRightLeaf ? b * end.at[q] : b;
      }
    }
  }

  template <int Q>
  static DEEPTLF_INLINE void up(const Tile tile, const Cursor at) {
    const Step& step = *at.step;
    const Constants<Q> left_u(at.numbers), right_u(at.numbers + Q), old_u(at.numbers + 2 * Q);
    const V* below = tile.values((step.place | 1) + 1);
    const Mask<T>* follows = tile.masks((step.place | 1) + 1);
    V *sums = tile.values(step.place), *cell = tile.cell(step.cell);
    V credits[Pairs ? Q * kVectors : 1];
    for (int v = 0; v < tile.vectors; ++v, sums += Q, below += Q) {
      const Mask<T> left = follows[v], on = left | follows[kVectors + v];
      V a[Q], b[Q], both[Q];
      DEEPTLF_UNROLL
      for (int q = 0; q < Q; ++q) {
        a[q] = below[q], b[q] = below[kPlace + q], sums[q] = both[q] = a[q] + b[q];
        if constexpr (Pairs) {
          const V credit =
              both[q] * old_u.at[q] - select<T>(left, a[q] * left_u.at[q], b[q] * right_u.at[q]);
          credits[v * Q + q] = select<T>(on, credit, V{});
        }
      }
      const V credit = old_u.dot(both) - select<T>(left, left_u.dot(a), right_u.dot(b));
      cell[v] = add_where<T>(on, cell[v], credit);
    }
    if constexpr (Pairs) share<Q>(tile, at, credits);
  }

  // A node with two leaves, whose constants are its sum and its credit for each way a row can go.
  template <int Q, uint32_t Kind, class Comparison>
  static DEEPTLF_INLINE void twig(const Tile tile, const Cursor at, const Comparison test) {
    constexpr bool kRepeat = Kind & Step::kRepeat;
    const Step& step = *at.step;
    const Constants<Q> left_sum(at.numbers), left_credit(at.numbers + Q);
    const Constants<Q> right_sum(at.numbers + 2 * Q), right_credit(at.numbers + 3 * Q);
    const Constants<Q> off_sum(at.numbers + 4 * Q * kRepeat);
    const V* product = tile.product(step);
    const Mask<T>* before = tile.masks(step.earlier);
    V *sums = tile.values(step.place), *cell = tile.cell(step.cell);
    V credits[Pairs ? Q * kVectors : 1];
    for (int v = 0; v < tile.vectors; ++v, product += Q, sums += Q) {
      const Mask<T> right = test.goes_right(v), on = kRepeat ? before[v] : Mask<T>{};
      V d[Q];
      DEEPTLF_UNROLL
      for (int q = 0; q < Q; ++q) {
        d[q] = product[q];
        const V sum = select<T>(right, right_sum.at[q], left_sum.at[q]);
        sums[q] = d[q] * (kRepeat ? select<T>(on, sum, off_sum.at[q]) : sum);
        if constexpr (Pairs) {
          const V credit = d[q] * select<T>(right, right_credit.at[q], left_credit.at[q]);
          credits[v * Q + q] = kRepeat ? select<T>(on, credit, V{}) : credit;
        }
      }
      const V credit = select<T>(right, right_credit.dot(d), left_credit.dot(d));
      cell[v] = kRepeat ? add_where<T>(on, cell[v], credit) : cell[v] + credit;
    }
    if constexpr (Pairs) share<Q>(tile, at, credits);
  }

  // A pair gets half of a node's credit at each point, times the other player's (o - z) / f.
  template <int Q>
  static DEEPTLF_INLINE void share(const Tile tile, const Cursor at, const V* credits) {
    const T* numbers = at.numbers + Q * constants_of(at.step->kind);
    const Constants<Q> off(numbers);
    V if_off[kVectors];
    for (int v = 0; v < tile.vectors; ++v) if_off[v] = off.dot(credits + v * Q);
    for (int32_t i = 1; i <= at.partners->place; ++i) {
      const Constants<Q> more(numbers + i * Q);
      const Mask<T>* follows = tile.masks(at.partners[i].place);
      V* cell = tile.cell(at.partners[i].cell);
      for (int v = 0; v < tile.vectors; ++v) {
        cell[v] += add_where<T>(follows[v], if_off[v], more.dot(credits + v * Q));
      }
    }
  }

  const CoverStage<T>& stage_;
  const Scratch<V> stack_;
  const Scratch<Mask<T>> follows_;
  const Scratch<Cursor> open_;  // the nodes that have been entered and not yet summed
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA::shap
