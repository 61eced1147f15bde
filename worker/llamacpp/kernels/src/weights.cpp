#include "weights.h"

#include "formats.h"

namespace weights {

using namespace formats;

namespace {

template <class Format>
PanelBlock<Format>* panel_of(const ggml::Tensor& tensor, int64_t row) {
  return tensor.row<PanelBlock<Format>>(row - row % kPanelRows);
}

// Calls `copy(packed, at)` for each scale and word, with its place in ggml's layout.
template <class Copy>
void each_field(const ggml::Tensor& tensor, size_t offset, size_t size, Copy copy) {
  with_format(tensor.type, [&](auto format) {
    using Format = decltype(format);
    constexpr int kHalfBytes = 2 * Format::kHalves, kWordBytes = 4 * Format::kWords;
    int64_t row = offset / tensor.stride[1];
    for (size_t at = 0; at < size; row++) {
      const int lane = row % kPanelRows;
      auto* block = panel_of<Format>(tensor, row);
      for (int64_t value = 0; value < tensor.size[0]; value += Format::kValues, block++) {
        const size_t halves = at + (Format::kHalvesFirst ? 0 : kWordBytes);
        const size_t words = at + (Format::kHalvesFirst ? kHalfBytes : 0);
        for (int i = 0; i < Format::kHalves; i++) copy(block->halves[i][lane], halves + 2 * i);
        for (int i = 0; i < Format::kWords; i++) copy(block->words[i][lane], words + 4 * i);
        at += kHalfBytes + kWordBytes;
      }
    }
  });
}

template <class Format>
void dequantize(Lanes<Format> lanes, int lane, float* out) {
  for (int group = 0; group < kGroups<Format>; group++) {
    float scale = lanes.half(0)[lane], minimum = 0;
    if constexpr (kGroups<Format> != 1) scale *= Format::scale(lanes, group)[lane];
    if constexpr (Format::kHasMinimums) {
      const uint32_t pair = Format::minimums(lanes, group & ~1)[lane];
      minimum = lanes.half(1)[lane] * (pair >> 16 * (group & 1) & 255);
    }
    constexpr int kWords = Format::kGroupValues / 4;
    for (int i = group * kWords; i < (group + 1) * kWords; i++) {
      const uint32_t quants = Format::quants(lanes, i)[lane];
      for (int byte = 0; byte < 4; byte++) {
        *out++ = scale * int8_t((quants >> 8 * byte) - Format::kZero) - minimum;
      }
    }
  }
}

}  // namespace

bool can_pack(const ggml::Tensor& tensor) {
  return tensor.size[1] % kPanelRows == 0 && with_format(tensor.type, [](auto) {});
}

void pack(ggml::Tensor& tensor, const char* data, size_t offset, size_t size) {
  each_field(tensor, offset, size,
             [&](auto& packed, size_t at) { std::memcpy(&packed, data + at, sizeof packed); });
}

void unpack(const ggml::Tensor& tensor, char* data, size_t offset, size_t size) {
  each_field(tensor, offset, size,
             [&](auto& packed, size_t at) { std::memcpy(data + at, &packed, sizeof packed); });
}

bool can_get_rows(const ggml::Tensor& op) {
  // Graphs take views of other tables, which would cut through a panel.
  return std::strcmp(op.src[0]->name, "token_embd.weight") == 0 && op.src[1]->rows() == 1;
}

void get_rows(const ggml::Thread& thread, ggml::Tensor& op) {
  const ggml::Tensor &table = *op.src[0], &ids = *op.src[1];
  const ggml::Share share(thread, ids.size[0]);
  with_format(table.type, [&](auto format) {
    using Format = decltype(format);
    for (int64_t i = share.begin; i < share.end; i++) {
      const int row = simd::load<int32_t>(ids.data + i * ids.stride[0]);
      const int lane = row % simd::kLanes;
      const auto* block = panel_of<Format>(table, row);
      for (int64_t value = 0; value < table.size[0]; value += Format::kValues, block++) {
        dequantize<Format>({*block, row % kPanelRows - lane}, lane, op.row<float>(i) + value);
      }
    }
  });
}

}  // namespace weights
