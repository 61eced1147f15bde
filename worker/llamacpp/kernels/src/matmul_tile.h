// The inner loop of the matrix product: one panel of weights by a few rows of activations.
#pragma once

#include <type_traits>

#include "formats.h"

namespace matmul {

using namespace formats;

constexpr int kTileRows = 8;

// A block of activations as int8. As in ggml, it is as long as a block of the weights.
template <class Format>
struct Activations {
  int8_t quants[Format::kValues];
  // For each group: the sum of its quants as int16 if there are minimums, or else -kZero times it.
  std::conditional_t<Format::kHasMinimums, int16_t, int32_t> sums[kGroups<Format>];
  float scale;
};

// Block i goes to out[i * step].
template <class Format>
void quantize(const float* in, int blocks, Activations<Format>* out, int step) {
  using namespace simd;
  constexpr int kVectors = Format::kValues / kLanes, kInGroup = Format::kGroupValues / kLanes;
  // Compared as integers, a NaN is the largest. It makes the scale a NaN, and so is not lost.
  auto larger = [](Floats a, Floats b) { return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); };
  for (int block = 0; block < blocks; block++, in += Format::kValues, out += step) {
    Floats largest = {};
    UNROLL for (int i = 0; i < kVectors; i++) {
      largest = larger(largest, Floats(load<Words>(in + i * kLanes) & 0x7FFFFFFF));
    }
    const float most = reduce(largest, larger), inverse = most > 1e-30f ? 127 / most : 0;
    out->scale = most * (1.f / 127);
    constexpr int kAtOnce = kGroups<Format> < kLanes ? kGroups<Format> : kLanes;
    for (int first = 0; first < kGroups<Format>; first += kAtOnce) {
      Floats sums[kAtOnce] = {};
      UNROLL for (int i = 0; i < kAtOnce * kInGroup; i++) {
        const int at = first * Format::kGroupValues + i * kLanes;
        const Ints quants = round(load(in + at) * inverse);
        store_bytes(out->quants + at, quants);
        sums[i / kInGroup] = Floats(Ints(sums[i / kInGroup]) + quants);
      }
      const Ints totals =
          Ints(reduce_each(sums, [](Floats a, Floats b) { return Floats(Ints(a) + Ints(b)); }));
      UNROLL for (int i = 0; i < kAtOnce; i++) {
        out->sums[first + i] = totals[i] * (Format::kHasMinimums ? 1 : -Format::kZero);
      }
    }
  }
}

// Weights that will be needed soon. A tile moves `step` bytes on for each cache line that it reads.
struct Prefetcher {
  const char* next;
  int step;

  template <int kBytes>
  INLINE void advance() {
    UNROLL for (int line = 0; line < (kBytes + 63) / 64; line++) simd::prefetch(next + line * step);
    next += kBytes * step / 64;
  }
};

template <class Format, int kRows>
INLINE void multiply_group(const PanelBlock<Format>& weights, const Activations<Format>* rows,
                           int group, Ints (&sums)[kRows][kPanelVectors]) {
  using namespace simd;
  UNROLL for (int row = 0; row < kRows; row++) {
    UNROLL for (auto& sum : sums[row]) sum = Ints{} + (Format::kZero ? rows[row].sums[group] : 0);
  }
  UNROLL for (int part = 0; part < Format::kGroupValues / 16; part++) {
    const int first = group * (Format::kGroupValues / 4) + 4 * part;
    Words quants[kPanelVectors][4];
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      UNROLL for (int i = 0; i < 4; i++) {
        quants[v][i] = Format::quants({weights, v * kLanes}, first + i);
      }
    }
    UNROLL for (int row = 0; row < kRows; row++) {
      Words bytes[4];
      UNROLL for (int i = 0; i < 4; i++) {
        bytes[i] = Words{} + load<uint32_t>(rows[row].quants + 4 * (first + i));
      }
      UNROLL for (int v = 0; v < kPanelVectors; v++) {
        sums[row][v] = dot<Format::kLargest>(sums[row][v], quants[v], bytes);
      }
    }
  }
}

// The product of one block, but for the block's two scales.
template <class Format, int kRows>
INLINE void multiply_block(const PanelBlock<Format>& weights, const Activations<Format>* rows,
                           Prefetcher& prefetcher, Floats (&products)[kRows][kPanelVectors]) {
  UNROLL for (int group = 0; group < kGroups<Format>; group++) {
    prefetcher.advance<sizeof weights / kGroups<Format>>();
    Ints sums[kRows][kPanelVectors];
    multiply_group(weights, rows, group, sums);
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      UNROLL for (int row = 0; row < kRows; row++) {
        const Floats sum = simd::to_floats(sums[row][v]);
        if constexpr (kGroups<Format> == 1) {
          products[row][v] = sum;
        } else {
          const Lanes<Format> lanes = {weights, v * simd::kLanes};
          products[row][v] += sum * simd::to_floats(Format::scale(lanes, group));
        }
      }
    }
  }
}

template <class Format>
INLINE Floats minimums_product(Lanes<Format> lanes, const Activations<Format>& row) {
  Ints sum = {};
  UNROLL for (int group = 0; group < kGroups<Format>; group += 2) {
    const Words pair = Words{} + simd::load<uint32_t>(row.sums + group);
    sum = simd::dot_pairs(sum, Format::minimums(lanes, group), pair);
  }
  return simd::to_floats(sum);
}

// `rows` has the first block of each row, then the second of each, and so on.
template <class Format, int kRows>
void multiply_tile(const PanelBlock<Format>* weights, const Activations<Format>* rows, int blocks,
                   Prefetcher prefetcher, float* const* out, int64_t column) {
  Floats totals[kRows][kPanelVectors] = {};
  for (int block = 0; block < blocks; block++, weights++, rows += kRows) {
    Floats products[kRows][kPanelVectors] = {};
    multiply_block(*weights, rows, prefetcher, products);
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      const Lanes<Format> lanes = {*weights, v * simd::kLanes};
      UNROLL for (int row = 0; row < kRows; row++) {
        Floats product = products[row][v] * lanes.half(0);
        if constexpr (Format::kHasMinimums) {
          // Left to choose, the compiler fuses one product in some tiles and the other in others.
          product = simd::fma(minimums_product(lanes, rows[row]), -lanes.half(1), product);
        }
        totals[row][v] += product * rows[row].scale;
      }
    }
  }
  UNROLL for (int row = 0; row < kRows; row++) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      simd::store(out[row] + column + v * simd::kLanes, totals[row][v]);
    }
  }
}

}  // namespace matmul
