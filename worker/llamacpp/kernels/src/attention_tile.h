// The inner loops of attention: a few query rows against one block of cells, with online softmax.
#pragma once

#include <cmath>

#include "attention_plan.h"
#include "simd.h"

namespace attention {

using simd::Floats;
using simd::kLanes;

// A tile keeps `kTileRows` times `kTileVectors` sums in registers.
constexpr int kTileRows = 3 * simd::kRegisters / 16;
constexpr int kTileVectors = 4;

struct Shape {
  int key_size, value_size;
  float cap;  // The soft cap on scores, or 0. All scores are logarithms to base 2.
};

// One head of one token. Its scaled query and its weighted sum of values follow it in memory.
struct Row {
  Floats weights;   // Their sum so far, spread over the lanes.
  float reference;  // A weight is 2^(score - reference). This is near the highest score.

  float* values() { return reinterpret_cast<float*>(this + 1); }
  float* query(const Shape& shape) { return values() + shape.value_size; }
};

// The storage types of a cache. Each loads the vector that begins at an element of a cell.
struct F16 {
  static constexpr int bytes(int elements) { return 2 * elements; }
  static INLINE Floats load(const char* cell, int at) { return simd::load_halves(cell + 2 * at); }
};

struct Q8_0 {
  static constexpr int bytes(int elements) { return elements / 32 * 34; }
  static INLINE Floats load(const char* cell, int at) {
    const char* block = cell + (at >> 5) * 34;
    return simd::to_floats(simd::load_bytes(block + 2 + (at & 31))) *
           _cvtsh_ss(simd::load<uint16_t>(block));
  }
};

// One head's keys or values, for the cells of a block.
struct Cells {
  const char* head;
  size_t stride;
  const int32_t* numbers;

  INLINE const char* operator[](int i) const { return head + numbers[i] * stride; }
};

// Reads the cache, and prefetches as much of what comes next.
template <class Type>
struct CacheReader {
  Cells cells, next;

  INLINE Floats operator()(int cell, int at) const { return Type::load(cells[cell], at); }
  INLINE void prefetch(int cell, int at, int elements) const {
    for (int byte = 0; byte < Type::bytes(elements); byte += 64) {
      simd::prefetch(next[cell] + Type::bytes(at) + byte);
    }
  }
};

struct FloatReader {
  const float* data;
  int width;

  INLINE Floats operator()(int row, int at) const { return simd::load(data + row * width + at); }
  INLINE void prefetch(int, int, int) const {}
};

template <int kRows, int kVectors, bool kAdds, class Reader>
INLINE void multiply_columns(float* const* out, const float* const* left, const Reader& right,
                             int depth, int column) {
  Floats sums[kRows][kVectors] = {};
  for (int i = 0; i < depth; i++) {
    right.prefetch(i, column, kVectors * kLanes);
    UNROLL for (int v = 0; v < kVectors; v++) {
      const Floats vector = right(i, column + v * kLanes);
      UNROLL for (int row = 0; row < kRows; row++) sums[row][v] += vector * left[row][i];
    }
  }
  UNROLL for (int row = 0; row < kRows; row++) {
    UNROLL for (int v = 0; v < kVectors; v++) {
      float* to = out[row] + column + v * kLanes;
      simd::store(to, kAdds ? simd::load(to) + sums[row][v] : sums[row][v]);
    }
  }
}

// out = left x right, or out += that, where left is kRows by depth and right is depth by width.
template <int kRows, bool kAdds, class Reader>
INLINE void multiply(float* const* out, const float* const* left, const Reader& right, int depth,
                     int width) {
  int column = 0;
  for (; column + (kTileVectors - 1) * kLanes < width; column += kTileVectors * kLanes) {
    multiply_columns<kRows, kTileVectors, kAdds>(out, left, right, depth, column);
  }
  for (; column < width; column += kLanes) {
    multiply_columns<kRows, 1, kAdds>(out, left, right, depth, column);
  }
}

// Scores from keys as the cache has them. For a few rows, this costs less than transposing them.
template <int kRows, class Type>
INLINE void score(float* const* scores, const float* const* queries, const CacheReader<Type>& keys,
                  int key_size, int cells) {
  for (int first = 0; first < cells; first += kLanes) {
    Floats products[kRows][kLanes];
    for (int cell = 0; cell < kLanes; cell += kTileVectors) {
      Floats sums[kRows][kTileVectors] = {};
      UNROLL for (int c = 0; c < kTileVectors; c++) keys.prefetch(first + cell + c, 0, key_size);
      for (int at = 0; at < key_size; at += kLanes) {
        UNROLL for (int c = 0; c < kTileVectors; c++) {
          const Floats key = keys(first + cell + c, at);
          UNROLL for (int row = 0; row < kRows; row++) {
            sums[row][c] += key * simd::load(queries[row] + at);
          }
        }
      }
      UNROLL for (int row = 0; row < kRows; row++) {
        UNROLL for (int c = 0; c < kTileVectors; c++) products[row][cell + c] = sums[row][c];
      }
    }
    for (int row = 0; row < kRows; row++) {
      simd::store(scores[row] + first, simd::reduce_each(products[row], simd::add));
    }
  }
}

// Scores from transposed keys.
template <int kRows>
INLINE void score(float* const* scores, const float* const* queries, const FloatReader& keys,
                  int key_size, int cells) {
  multiply<kRows, false>(scores, queries, keys, key_size, cells);
}

// Turns a row's scores into weights.
INLINE void weigh(const Shape& shape, Row& row, float* scores, uint64_t visible, int cells) {
  using namespace simd;
  // Weights up to 2^kSlack lose nothing in float32, so the sums are seldom scaled again.
  constexpr float kSlack = 8;
  Floats highest = splat(-INFINITY);
  for (int at = 0; at < cells; at += kLanes) {
    Floats vector = load(scores + at);
    if (shape.cap) {  // The query's scale is such that this is cap * tanh(score / cap).
      store(scores + at, vector = shape.cap - 2 * shape.cap / (1 + exp2(min(splat(64), vector))));
    }
    highest = max(highest, where(visible >> at, vector, highest));
  }
  if (any_above(highest, splat(row.reference + kSlack))) {
    const float reference = reduce(highest, max);
    const Floats factor = exp2(splat(row.reference - reference));
    for (float* at = row.values(); at < row.query(shape); at += kLanes)
      store(at, load(at) * factor);
    row.weights *= factor;
    row.reference = reference;
  }
  for (int at = 0; at < cells; at += kLanes) {
    const Floats weights = where(visible >> at, exp2(load(scores + at) - row.reference), Floats{});
    store(scores + at, weights);
    row.weights += weights;
  }
}

// Takes up to `kRows` of the `count` rows.
template <class Reader, int kRows = kTileRows>
void attend(const Shape& shape, Row* const* rows, const uint64_t* visible, int count,
            const Reader& keys, const Reader& values) {
  if constexpr (kRows > 1) {
    if (count < kRows) return attend<Reader, kRows - 1>(shape, rows, visible, count, keys, values);
  }
  alignas(64) float storage[kRows][kBlockCells];
  float *scores[kRows], *queries[kRows], *sums[kRows];
  uint64_t any = 0;
  UNROLL for (int i = 0; i < kRows; i++) {
    scores[i] = storage[i];
    queries[i] = rows[i]->query(shape);
    sums[i] = rows[i]->values();
    any |= visible[i];
  }
  const int cells = 64 - __builtin_clzll(any);
  score<kRows>(scores, queries, keys, shape.key_size, cells);
  for (int i = 0; i < kRows; i++) weigh(shape, *rows[i], scores[i], visible[i], cells);
  multiply<kRows, true>(sums, scores, values, cells, shape.value_size);
}

// For many rows, a block is first converted to float32, and its keys transposed.
template <class Type>
void convert_keys(const CacheReader<Type>& keys, int key_size, int cells, float* out) {
  for (int first = 0; first < cells; first += kLanes) {
    for (int i = 0; i < kLanes; i++) keys.prefetch(first + i, 0, key_size);
    for (int at = 0; at < key_size; at += kLanes) {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++) square[i] = keys(first + i, at);
      simd::transpose(square);
      UNROLL for (int i = 0; i < kLanes; i++) {
        simd::store(out + (at + i) * kBlockCells + first, square[i]);
      }
    }
  }
}

template <class Type>
void convert_values(const CacheReader<Type>& values, int value_size, int cells, float* out) {
  for (int cell = 0; cell < cells; cell++, out += value_size) {
    values.prefetch(cell, 0, value_size);
    for (int at = 0; at < value_size; at += kLanes) simd::store(out + at, values(cell, at));
  }
}

}  // namespace attention
