// ggml's quantized formats, and how they are packed for the matrix product.
//
// A ggml block is one or two float16 scales and some 32-bit words. Packing takes the blocks of a
// panel of rows, and puts the same word of each side by side. One load then gives a word for each
// lane's row, so a product needs no sum across lanes. A panel takes the bytes that its rows took.
#pragma once

#include "ggml_abi.h"
#include "simd.h"

namespace formats {

using simd::Floats;
using simd::Ints;
using simd::Words;

constexpr int kPanelVectors = simd::kRegisters / 16;
constexpr int kPanelRows = kPanelVectors * simd::kLanes;

template <class Format>
struct PanelBlock {
  uint16_t halves[Format::kHalves][kPanelRows];
  uint32_t words[Format::kWords][kPanelRows];
};

// One vector's rows of a packed block.
template <class Format>
struct Lanes {
  const PanelBlock<Format>& block;
  int first_row;

  INLINE Floats half(int i) const { return simd::load_halves(block.halves[i] + first_row); }
  INLINE Words word(int i) const { return simd::load<Words>(block.words[i] + first_row); }
};

constexpr uint32_t each_byte(uint32_t byte) { return byte * 0x01010101; }

// A weight is half(0) * scale(group) * (quant - kZero), less half(1) * minimum(group).
// `quants(lanes, i)` has the quants of values 4i to 4i + 3, a byte each.
struct Defaults {
  static constexpr int kValues = 32;  // In a block.
  static constexpr int kGroupValues = 32;
  static constexpr int kHalves = 1;
  static constexpr bool kHalvesFirst = true;
  static constexpr bool kHasMinimums = false;
};

struct Q8_0 : Defaults {
  static constexpr int kWords = 8, kLargest = 255, kZero = simd::kSignedWeights ? 0 : 128;
  static INLINE Words quants(Lanes<Q8_0> lanes, int i) { return lanes.word(i) ^ each_byte(kZero); }
};

struct Q4_0 : Defaults {
  static constexpr int kWords = 4, kLargest = 15, kZero = 8;
  static INLINE Words quants(Lanes<Q4_0> lanes, int i) {
    return lanes.word(i & 3) >> (i & 4) & each_byte(15);
  }
};

// What the K-quants fall back to where a row is no multiple of 256.
struct Q5_0 : Defaults {
  static constexpr int kWords = 5, kLargest = 31, kZero = 16;
  static INLINE Words quants(Lanes<Q5_0> lanes, int i) {
    // The product moves four neighbouring bits to bit 4 of four bytes.
    const Words high = (lanes.word(0) >> 4 * i & 15) * 0x02040810 & each_byte(16);
    return high | (lanes.word(1 + (i & 3)) >> (i & 4) & each_byte(15));
  }
};

// Three words hold a 6-bit scale and minimum for each of eight groups.
struct WithMinimums : Defaults {
  static constexpr int kValues = 256, kHalves = 2, kZero = 0;
  static constexpr bool kHasMinimums = true;

  template <class Format>
  static INLINE Words six_bits(Lanes<Format> lanes, int word, int group) {
    const Words own = lanes.word(word);
    if (group < 4) return own & each_byte(63);
    return (own >> 2 & each_byte(48)) | (lanes.word(2) >> 4 * word & each_byte(15));
  }

  template <class Format>
  static INLINE Ints scale(Lanes<Format> lanes, int group) {
    return Ints(six_bits(lanes, 0, group) >> 8 * (group & 3) & 255);
  }

  // Of this even group and the next, as two int16.
  template <class Format>
  static INLINE Words minimums(Lanes<Format> lanes, int group) {
    const Words bytes = six_bits(lanes, 1, group) >> 8 * (group & 3);
    return (bytes & 255) | (bytes << 8 & 0xFF0000);
  }

  template <class Format>
  static INLINE Words nibbles(Lanes<Format> lanes, int first_word, int i) {
    return lanes.word(first_word + (i >> 4) * 8 + (i & 7)) >> (i >> 1 & 4) & each_byte(15);
  }
};

struct Q4_K : WithMinimums {
  static constexpr int kWords = 35, kLargest = 15;
  static INLINE Words quants(Lanes<Q4_K> lanes, int i) { return nibbles(lanes, 3, i); }
};

struct Q5_K : WithMinimums {
  static constexpr int kWords = 43, kLargest = 31;
  static INLINE Words quants(Lanes<Q5_K> lanes, int i) {
    return nibbles(lanes, 11, i) | (lanes.word(3 + (i & 7)) >> (i >> 3) << 4 & each_byte(16));
  }
};

struct Q6_K : Defaults {
  static constexpr int kValues = 256, kGroupValues = 16, kWords = 52, kLargest = 63, kZero = 32;
  static constexpr bool kHalvesFirst = false;

  static INLINE Words quants(Lanes<Q6_K> lanes, int i) {
    const int part = i >> 5, quarter = i >> 3 & 3;
    const Words low = lanes.word(16 * part + (i & 15)) >> 2 * (quarter & 2);
    const Words high = lanes.word(32 + 8 * part + (i & 7)) >> 2 * quarter << 4;
    return (low & each_byte(15)) | (high & each_byte(48));
  }

  static INLINE Ints scale(Lanes<Q6_K> lanes, int group) {
    return Ints(lanes.word(48 + (group >> 2)) << (24 - 8 * (group & 3))) >> 24;
  }
};

template <class Format>
constexpr int kGroups = Format::kValues / Format::kGroupValues;

// Calls `visit` with the format of a ggml type. False if it has none.
template <class Visit>
bool with_format(int type, Visit visit) {
  const auto& types = ggml::library.type;
  auto tries = [&](int own, auto format) { return type == own && (visit(format), true); };
  return tries(types.q8_0, Q8_0{}) || tries(types.q4_0, Q4_0{}) || tries(types.q5_0, Q5_0{}) ||
         tries(types.q4_k, Q4_K{}) || tries(types.q5_k, Q5_K{}) || tries(types.q6_k, Q6_K{});
}

}  // namespace formats
