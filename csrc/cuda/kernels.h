// The CUDA launchers. Each queues work on the stream, on the current device, and returns at once.
#pragma once

#include "core/params.h"

namespace deeptlf {
struct TreeShapParams;  // in core/tree_shap.h
}

namespace deeptlf::cuda {

using Stream = void*;

void encode(const EncodeParams&, Stream);
void unpack(const UnpackParams&, Stream);
void tree_linear(const TreeLinearParams&, Stream);
void tree_linear_backward(const TreeLinearParams&, Stream);
void soft_forest(const SoftForestParams&, Stream);
void soft_forest_backward(const SoftForestParams&, Stream);
void leaf_index(const HardForestParams&, Stream);
void hard_forest(const HardForestParams&, Stream);
void hard_forest_backward(const HardForestParams&, Stream);
void tree_shap(const TreeShapParams&, Stream);

// In bytes, for the current device. It depends on whether `out` is set, so set that first.
int64_t soft_forest_workspace(const SoftForestParams&, bool backward);
int64_t hard_forest_workspace(const HardForestParams&);  // also leaf_index's
int64_t tree_shap_workspace(const TreeShapParams&);

}  // namespace deeptlf::cuda
