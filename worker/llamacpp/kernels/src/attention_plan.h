// Which tokens of a batch read which cells of the KV cache.
//
// ggml gives a mask for each token. In the cache, the cells of different sequences lie mixed. The
// plan sorts cells into blocks that the same sequences read, so that a block of a shared prefix is
// loaded once for all of them, and no sequence computes on another's cells.
#pragma once

#include "ggml_abi.h"

namespace attention {

constexpr int kBlockCells = 64;

struct Block {
  int32_t cells[kBlockCells];  // The last is repeated to the end.
  int count;
  int first_reader, readers;  // In `Plan::tokens`.
  size_t first_visible;       // In `Plan::visible`.
};

struct Plan {
  std::vector<Block> blocks;
  std::vector<int> tokens;        // A block's are in ascending order, counted through all slices.
  std::vector<uint64_t> visible;  // For each reader of a block, a bit for each cell.
};

// Null if the mask holds biases or is scattered, which ggml handles. Layers share their masks, so
// a thread keeps its last plans. The result is valid until its next call.
const Plan* plan_for(const ggml::Tensor& op);

}  // namespace attention
