// `FLASH_ATTN_EXT` for a whole batch, on a float16 or q8_0 cache.
#pragma once

#include "ggml_abi.h"

namespace attention {

bool can_compute(const ggml::Tensor& op);

// False, on every thread and before any has written, if the mask is one for ggml.
bool compute(const ggml::Thread& thread, ggml::Tensor& op);

}  // namespace attention
