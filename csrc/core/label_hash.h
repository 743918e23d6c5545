#pragma once

#include <cstdint>
#include <string_view>

namespace deeptlf {

// The 32 bits that CatBoost keeps of a label, signed as a model stores and combines them.
int32_t label_hash(std::string_view text);

}  // namespace deeptlf
