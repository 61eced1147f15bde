// Products of packed weights and float32 rows: `MUL_MAT`, and `MUL_MAT_ID` for experts.
#pragma once

#include "ggml_abi.h"

namespace matmul {

bool can_compute(const ggml::Tensor& op);
size_t shared_size(const ggml::Tensor& op);
void compute(const ggml::Thread& thread, ggml::Tensor& op);

}  // namespace matmul
