#include "cpu/kernels.h"

#define QUOTE(name) #name
#define NAME_OF(macro) QUOTE(macro)

namespace deeptlf::cpu::DEEPTLF_ISA {

extern const Kernels kernels{
    .name = NAME_OF(DEEPTLF_ISA),
    .make_folds = make_folds,
    .leaf_index = leaf_index,
    .hard_forest = hard_forest,
    .hard_forest_backward = hard_forest_backward,
    .tree_shap = tree_shap,
#ifndef DEEPTLF_RUNTIME
    .encode = encode,
    .unpack = unpack,
    .tree_table = tree_table,
    .tree_linear = tree_linear,
    .tree_linear_backward = tree_linear_backward,
    .leaf_weights = leaf_weights,
    .leaf_weights_backward = leaf_weights_backward,
    .neurotree = neurotree,
    .neurotree_backward = neurotree_backward,
    .soft_forest = soft_forest,
    .soft_forest_backward = soft_forest_backward,
    .program = program,
    .dense_layer = dense_layer,
    .dense_layer_backward = dense_layer_backward,
    .gates = gates,
    .gates_backward = gates_backward,
    .features = features,
    .features_backward = features_backward,
#endif
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA
