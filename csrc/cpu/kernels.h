// The CPU kernels. Their sources are compiled once per instruction set, into the namespace that
// DEEPTLF_ISA names, and dispatch.h chooses one set at run time.
#pragma once

#include <memory>

#include "core/params.h"
#include "core/program.h"
#include "core/training.h"

namespace deeptlf {
struct TreeShapParams;  // in core/tree_shap.h
}

namespace deeptlf::cpu {

// The caller's thread pool. `run` calls task(i, context) for each i in [0, n), and waits.
struct Threads {
  int64_t count;
  void (*run)(int64_t n, void (*task)(int64_t, const void*), const void* context);
  double least_cycles = 30'000;  // of work that repays one more thread
};

template <class Params>
using Kernel = void(const Params&, const Threads&);

// The part of a hard_forest call that does not depend on the rows, for a caller that can keep it.
using MakeFolds = std::shared_ptr<const void>(const HardForestParams&);

struct Kernels {
  const char* name;
  MakeFolds* make_folds;
  Kernel<HardForestParams>*leaf_index, *hard_forest, *hard_forest_backward;
  Kernel<TreeShapParams>* tree_shap;
  // The rest are null in deeptlf_runtime.
  Kernel<EncodeParams>* encode;
  Kernel<UnpackParams>* unpack;
  Kernel<TreeLinearParams>*tree_table, *tree_linear, *tree_linear_backward;
  Kernel<LeafWeightsParams>*leaf_weights, *leaf_weights_backward;
  Kernel<NeuroTreeParams>*neurotree, *neurotree_backward;
  Kernel<SoftForestParams>*soft_forest, *soft_forest_backward;
  Kernel<ProgramParams>* program;
  Kernel<DenseParams>*dense_layer, *dense_layer_backward;
  Kernel<GatesParams>*gates, *gates_backward;
  Kernel<FeaturesParams>*features, *features_backward;
};

#ifdef DEEPTLF_ISA
namespace DEEPTLF_ISA {
MakeFolds make_folds;
Kernel<EncodeParams> encode;
Kernel<UnpackParams> unpack;
Kernel<TreeLinearParams> tree_table, tree_linear, tree_linear_backward;
Kernel<LeafWeightsParams> leaf_weights, leaf_weights_backward;
Kernel<NeuroTreeParams> neurotree, neurotree_backward;
Kernel<SoftForestParams> soft_forest, soft_forest_backward;
Kernel<HardForestParams> leaf_index, hard_forest, hard_forest_backward;
Kernel<TreeShapParams> tree_shap;
Kernel<ProgramParams> program;
Kernel<DenseParams> dense_layer, dense_layer_backward;
Kernel<GatesParams> gates, gates_backward;
Kernel<FeaturesParams> features, features_backward;
}  // namespace DEEPTLF_ISA
#endif

}  // namespace deeptlf::cpu
