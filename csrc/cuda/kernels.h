// The CUDA launchers. Each queues work on the stream, on the current device, and returns at once.
#pragma once

#include "core/params.h"

namespace deeptlf::cuda {

using Stream = void*;

void encode(const EncodeParams&, Stream);
void unpack(const UnpackParams&, Stream);
void tree_linear(const TreeLinearParams&, Stream);
void tree_linear_backward(const TreeLinearParams&, Stream);

}  // namespace deeptlf::cuda
