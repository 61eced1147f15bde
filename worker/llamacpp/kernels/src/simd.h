// All that differs between AVX2 and AVX-512. The kernels are written once over these vectors.
#pragma once

// GCC 12 takes the deliberately undefined operands of its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace simd {

#ifdef __AVX512F__
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));  // Four bytes in each lane.

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

#ifdef __AVX512F__

constexpr bool kSignedWeights = false;

INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE Ints load_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE void store_bytes(void* to, Ints values) { store(to, _mm512_cvtepi32_epi8(__m512i(values))); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Ints round(Floats values) { return Ints(_mm512_cvtps_epi32(values)); }
// Where either is not a number, the result is `b`.
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE bool any_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
INLINE Floats where(uint32_t bits, Floats set, Floats unset) {
  return _mm512_mask_blend_ps(__mmask16(bits), unset, set);
}

// A bit for each of 32 halves, set if it equals `value`.
INLINE uint32_t equal_halves(const uint16_t* from, uint16_t value) {
  return _mm512_cmpeq_epi16_mask(load<__m512i>(from), _mm512_set1_epi16(short(value)));
}

// The even lanes of `a` and then of `b`, and likewise the odd ones.
INLINE Floats evens(Floats a, Floats b) {
  const Ints lanes = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(a, __m512i(lanes), b);
}
INLINE Floats odds(Floats a, Floats b) {
  const Ints lanes = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  return _mm512_permutex2var_ps(a, __m512i(lanes), b);
}

// Adds to each lane the products of its 16 weights with 16 signed bytes.
template <int kLargestWeight>
INLINE Ints dot(Ints sums, const Words (&weights)[4], const Words (&bytes)[4]) {
  // With the intrinsic, GCC 12 copies the sums to another register and back each time.
  UNROLL for (int i = 0; i < 4; i++) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights[i]), "v"(bytes[i]));
  }
  return sums;
}

// The same for each lane's two int16.
INLINE Ints dot_pairs(Ints sums, Words a, Words b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

#else

// Sums of products are int16 here, which unsigned weights of 8 bits would overflow.
constexpr bool kSignedWeights = true;

INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE Ints load_bytes(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
INLINE void store_bytes(void* to, Ints values) {
  const __m256i all = __m256i(values);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints round(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE bool any_above(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a > b)); }
INLINE Floats where(uint32_t bits, Floats set, Floats unset) {
  const Words to_sign = {31, 30, 29, 28, 27, 26, 25, 24};
  return _mm256_blendv_ps(unset, set, Floats((Words{} + bits) << to_sign));
}

INLINE uint32_t equal_halves(const uint16_t* from, uint16_t value) {
  const __m256i wanted = _mm256_set1_epi16(short(value));
  const __m256i flags = _mm256_packs_epi16(_mm256_cmpeq_epi16(load<__m256i>(from), wanted),
                                           _mm256_cmpeq_epi16(load<__m256i>(from + 16), wanted));
  return uint32_t(_mm256_movemask_epi8(_mm256_permute4x64_epi64(flags, 0xD8)));
}

INLINE Floats evens(Floats a, Floats b) {
  return Floats(_mm256_permute4x64_pd(__m256d(_mm256_shuffle_ps(a, b, 0x88)), 0xD8));
}
INLINE Floats odds(Floats a, Floats b) {
  return Floats(_mm256_permute4x64_pd(__m256d(_mm256_shuffle_ps(a, b, 0xDD)), 0xD8));
}

INLINE Ints dot_pairs(Ints sums, Words a, Words b) {
  sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  // Keeps GCC from regrouping a long sum, for which it lacks the registers.
  asm("" : "+x"(sums));
  return sums;
}

// Weights of 8 bits are signed, and narrower ones unsigned.
template <int kLargestWeight>
INLINE Ints dot(Ints sums, const Words (&weights)[4], const Words (&bytes)[4]) {
  // So many vectors of products fit in int16, and share one widening.
  constexpr int kTogether = kLargestWeight < 32 ? 4 : kLargestWeight < 64 ? 2 : 1;
  UNROLL for (int first = 0; first < 4; first += kTogether) {
    __m256i products = {};
    UNROLL for (int i = first; i < first + kTogether; i++) {
      __m256i weight = __m256i(weights[i]), byte = __m256i(bytes[i]);
      if (kLargestWeight > 127) {
        byte = _mm256_sign_epi8(byte, weight);
        weight = _mm256_abs_epi8(weight);
      }
      products = _mm256_add_epi16(products, _mm256_maddubs_epi16(weight, byte));
    }
    sums = dot_pairs(sums, Words(products), Words{} + 0x00010001);
  }
  return sums;
}

#endif

INLINE Floats add(Floats a, Floats b) { return a + b; }

// Lane i of the result combines all lanes of vector i. The vectors are overwritten.
template <int kCount, class Combine>
INLINE Floats reduce_each(Floats (&vectors)[kCount], Combine combine) {
  static_assert(kCount <= kLanes && (kCount & (kCount - 1)) == 0);
  int count = kCount;
  UNROLL for (int width = kLanes; width > 1; width /= 2) {
    const int other = count > 1;
    count = (count + 1) / 2;
    UNROLL for (int i = 0; i < count; i++) {
      const Floats a = vectors[2 * i], b = vectors[2 * i + other];
      vectors[i] = combine(evens(a, b), odds(a, b));
    }
  }
  return vectors[0];
}

template <class Combine>
INLINE float reduce(Floats values, Combine combine) {
  Floats one[1] = {values};
  return reduce_each(one, combine)[0];
}

INLINE void transpose(Floats (&rows)[kLanes]) {
  UNROLL for (int step = 1; step < kLanes; step *= 2) {
    Floats next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; i++) {
      next[i] = evens(rows[2 * i], rows[2 * i + 1]);
      next[kLanes / 2 + i] = odds(rows[2 * i], rows[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < kLanes; i++) rows[i] = next[i];
  }
}

// 2^x to 4 parts in a million, for x up to 127. Below -64 it stays there, clear of denormals.
INLINE Floats exp2(Floats x) {
  x = max(splat(-64), x);
  const Floats shifted = x + (0x1.8p23f + 127);  // Its low bits are the whole part's exponent.
  const Floats f = x - (shifted - (0x1.8p23f + 127));
  const Floats fraction =
      1 + f * (.69314718f + f * (.24022651f + f * (.05550411f + f * (.00967f + f * .00134f))));
  return fraction * Floats(Words(shifted) << 23);
}

}  // namespace simd
