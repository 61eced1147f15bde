// Packed weights: to and from ggml's layout, and looking rows up in them.
#pragma once

#include "ggml_abi.h"

namespace weights {

bool can_pack(const ggml::Tensor& tensor);

// `data` is in ggml's layout. It is whole rows, from byte `offset` of the tensor.
void pack(ggml::Tensor& tensor, const char* data, size_t offset, size_t size);
void unpack(const ggml::Tensor& tensor, char* data, size_t offset, size_t size);

// With this, a table of embeddings that is also the output layer is held once.
bool can_get_rows(const ggml::Tensor& op);
void get_rows(const ggml::Thread& thread, ggml::Tensor& op);

}  // namespace weights
