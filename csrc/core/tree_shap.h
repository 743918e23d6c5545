// What the kernels of tree_shap take, and the quadrature that they share.
//
// For one leaf, let z be the share of cover that a player's edges on the path keep, and o be 1 if
// the row follows them all, else 0. With f(t) = z (1 - t) + o t, the leaf gives a player its value
// times (o - z) times the integral over [0, 1] of the product of the other players' f. That is a
// polynomial, which Gauss-Legendre quadrature integrates exactly.
#pragma once

#include <memory>

#include "core/soft_forest.h"

namespace deeptlf {

// Asked now and then, on any thread, with the share of the work that is done. Once it has said
// yes it must go on doing so, and the result is then unfinished.
struct StopCheck {
  bool (*ask)(void* context, double done) = nullptr;
  void* context = nullptr;

  DEEPTLF_INLINE bool operator()(double done) const { return ask && ask(context, done); }
};

// The forest may have no nodes, if every tree is one leaf.
struct TreeShapParams {
  Matrix x;
  Matrix background;  // used where `cover` is null; CPU only
  ForestView forest;
  TreesView trees;
  Dtype dtype;
  int64_t outputs, players;
  const void* leaves;          // [n_leaves, width()]
  const void* cover;           // [n_leaves], or null
  const void* bias;            // [outputs], or null
  const int32_t* tree_output;  // [trees], or null if a leaf has a value for every output
  const int32_t* player;       // [forest.n_features], or null if each column is its own
  bool pairs;                  // needs `cover`; CPU only
  void* out;                   // [rows, outputs, players + 1], with pairs that last size twice
  void* workspace;             // a GPU's
  // Where a CPU kernel may keep its preparation, for calls that differ only in `x` and `out`.
  std::shared_ptr<const void>* prepared;
  StopCheck stopped;

  DEEPTLF_INLINE int64_t width() const { return tree_output ? 1 : outputs; }
  DEEPTLF_INLINE int64_t per_output() const { return (players + 1) * (pairs ? players + 1 : 1); }

  DEEPTLF_INLINE int64_t first_output(int32_t tree) const {
    return tree_output ? lesser<int64_t>(uint32_t(tree_output[tree]), outputs - 1) : 0;
  }

  DEEPTLF_INLINE int32_t player_of(int32_t slot) const {
    const int32_t column = forest.group(forest.slots[slot] >> 1).feature;
    return bounded(player ? player[column] : column, int32_t(players - 1));
  }
};

// The share of a node's cover that goes to a child. The children of an empty node get a half each.
template <class T>
DEEPTLF_INLINE T cover_share(T child, T node) {
  return node > 0 ? child / node : T(0.5);
}

struct QuadraturePoint {
  double t, weight;
};

// Point i of the n-point Gauss-Legendre rule on [0, 1], by Newton's method on the polynomial.
DEEPTLF_INLINE QuadraturePoint quadrature_point(int32_t i, int32_t n) {
  const double angle = 3.141592653589793 * (i + 0.75) / (n + 0.5);
  double root = 1, slope = 1;
  for (int k = 24; k > 0; k -= 2) root = 1 - root * angle * angle / (k * (k - 1));  // the cosine
  for (int step = 0; step < 6; ++step) {
    double value = root, before = 1;
    for (int32_t k = 2; k <= n; ++k) {
      const double next = ((2.0 * k - 1) * root * value - (k - 1) * before) / k;
      before = value, value = next;
    }
    slope = n * (before - root * value) / (1 - root * root);
    root -= value / slope;
  }
  return {(1 - root) / 2, 1 / ((1 - root * root) * slope * slope)};
}

}  // namespace deeptlf
