// The sampler's passes over the vocabulary.
//
// It needs no ggml, and builds for any CPU.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace sampling {

namespace {

constexpr int kBlock = 256;  // The ids that race as one. Seeded draws depend on it.

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Words = uint32_t __attribute__((vector_size(4 * kWidth)));

Floats load(const float* from) {
  Floats vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Combine>
float fold(const float* values, int count, float start, Combine combine) {
  Floats even = start - Floats{}, odd = even;  // Two chains that do not wait for each other.
  int at = 0;
  for (; at + 2 * kWidth <= count; at += 2 * kWidth) {
    even = combine(even, load(values + at));
    odd = combine(odd, load(values + at + kWidth));
  }
  even = combine(even, odd);
  for (int lane = 0; lane < kWidth; lane++) start = combine(start, even[lane]);
  for (; at < count; at++) start = combine(start, values[at]);
  return start;
}

float sum(const float* values, int count) { return fold(values, count, 0, std::plus<>()); }

// NaN if any value is.
float highest(const float* values, int count) {
  // Only infinities of both signs, or a NaN, add up to a NaN.
  const bool is_odd = std::isnan(sum(values, count));
  if (is_odd && std::any_of(values, values + count, [](float x) { return x != x; })) return NAN;
  return fold(values, count, -INFINITY, [](auto a, auto b) { return a > b ? a : b; });
}

// e^x for x up to 0, to float32's precision, and 0 where that would be a denormal.
Floats exp(Floats x) {
  const Floats shifted = x * 1.44269504f + (0x1.8p23f + 127), whole = shifted - (0x1.8p23f + 127);
  const Floats f = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts.
  Floats series = 1.f / 5040 - Floats{};
#pragma GCC unroll 7
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = series * f + term;
  }
  return x < -87.f ? Floats{} : series * Floats(Words(shifted) << 23);
}

// A weight is a probability, scaled so that the likeliest token's is 1.
struct Distribution {
  const float* scores;
  int size;
  float best, temperature;
  std::vector<float> block_highest;

  template <class T>
  T log_weight(T score) const {
    return (score - best) / temperature;
  }

  // Calls `visit(id, log_weight)` for each token at `floor` or above.
  template <class Visit>
  void each_from(float floor, Visit visit) const {
    for (int first = 0; first < size; first += kBlock) {
      if (log_weight(block_highest[first / kBlock]) < floor) continue;
      for (int id = first; id < std::min(size, first + kBlock); id++) {
        if (const float log = log_weight(scores[id]); log >= floor) visit(id, log);
      }
    }
  }

  float kth_log_weight(size_t k, float floor) const {
    auto kth = [&](std::vector<float>& values) {
      if (values.size() < k) return -INFINITY;
      std::nth_element(values.begin(), values.begin() + k - 1, values.end(), std::greater<>());
      return values[k - 1];
    };
    // At least k tokens are as good as the best of the kth best block.
    std::vector<float> rivals = block_highest;
    floor = std::max({floor, log_weight(kth(rivals)), -87.f});
    rivals.clear();
    each_from(floor, [&](int, float log) { rivals.push_back(log); });
    return std::max(floor, kth(rivals));
  }

  void weigh_all(float* weights) const {
    int id = 0;
    for (; id + kWidth <= size; id += kWidth) {
      const Floats vector = exp(log_weight(load(scores + id)));
      std::memcpy(weights + id, &vector, sizeof vector);
    }
    for (; id < size; id++) weights[id] = exp(Floats{log_weight(scores[id])})[0];
  }
};

// The lowest weight among the heaviest that together reach `mass`, or else the lowest of all.
float weight_reaching(std::vector<float>& weights, double mass) {
  auto begin = weights.begin(), end = weights.end();
  while (end - begin > 1) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, std::greater<>());
    const double heavier = std::accumulate(begin, middle, 0.0);
    if (heavier >= mass) {
      end = middle;
    } else {
      begin = middle;
      mass -= heavier;
    }
  }
  return *begin;
}

void cut_to_top_p(float* weights, int size, double share) {
  double total = 0;
  for (int first = 0; first < size; first += kBlock) {
    total += sum(weights + first, std::min(kBlock, size - first));
  }
  // Most often a few tokens hold the share. Those below the second bound never have a part in it:
  // all of them together weigh less than what is dropped.
  std::vector<float> heavy;
  for (int rivals : {kBlock, size}) {
    const float bound = std::min((1 - share) * total / rivals, 1.0);
    heavy.clear();
    std::copy_if(weights, weights + size, back_inserter(heavy),
                 [=](float w) { return w >= bound; });
    if (std::accumulate(heavy.begin(), heavy.end(), 0.0) >= share * total) break;
  }
  const float floor = weight_reaching(heavy, share * total);
  int id = 0;
  for (; id + kWidth <= size; id += kWidth) {
    const Floats vector = load(weights + id), kept = vector >= floor ? vector : Floats{};
    std::memcpy(weights + id, &kept, sizeof kept);
  }
  for (; id < size; id++) weights[id] = weights[id] >= floor ? weights[id] : 0;
}

// Of racers whose weights are their speeds, over these distances.
int winner(const float* weights, const double* distances, int count) {
  int first = 0;
  double fastest = 0;
  for (int i = 0; i < count; i++) {
    if (const double speed = weights[i] / distances[i]; speed > fastest) {
      first = i;
      fastest = speed;
    }
  }
  return first;
}

}  // namespace

// Writes each token's weight, or 0 if min-p, top-k or top-p cuts it. Each keeps all that tie at
// its boundary. Returns the best score, and writes nothing unless that is finite.
EXPORT float tokenyard_weigh(const float* scores, int size, float temperature, double min_p,
                             int top_k, double top_p, float* weights) {
  Distribution distribution = {scores, size, 0, temperature, {}};
  std::vector<float>& blocks = distribution.block_highest;
  for (int first = 0; first < size; first += kBlock) {
    blocks.push_back(highest(scores + first, std::min(kBlock, size - first)));
  }
  distribution.best = highest(blocks.data(), blocks.size());
  if (!std::isfinite(distribution.best)) return distribution.best;
  float floor = std::log(min_p);
  if (top_k > 0 && top_k < size) floor = distribution.kth_log_weight(top_k, floor);
  if (floor == -INFINITY) {
    distribution.weigh_all(weights);
    if (top_p < 1) cut_to_top_p(weights, size, top_p);
    return distribution.best;
  }
  std::vector<int> ids;
  std::vector<float> kept;
  distribution.each_from(floor, [&](int id, float log) {
    ids.push_back(id);
    kept.push_back(exp(Floats{log})[0]);
  });
  if (top_p < 1) cut_to_top_p(kept.data(), kept.size(), top_p);
  std::fill_n(weights, size, 0.f);
  for (size_t i = 0; i < ids.size(); i++) weights[ids[i]] = kept[i];
  return distribution.best;
}

// Draws a block of ids, then an id in it. `distances` are standard exponential numbers: one for
// each block, and then `kBlock` more. `time` gets the winner's, which is such a number too.
//
// Logits vary a little with the batch they were computed in. That seldom changes who wins a race,
// but it would shift every boundary of a cumulative sum. Two short races need far fewer random
// numbers than one across the vocabulary.
EXPORT int tokenyard_draw(const float* weights, int size, const double* distances, double* time) {
  std::vector<float> blocks;
  for (int first = 0; first < size; first += kBlock) {
    blocks.push_back(sum(weights + first, std::min(kBlock, size - first)));
  }
  const int block = winner(blocks.data(), distances, blocks.size()), first = block * kBlock;
  distances += blocks.size();
  const int place = winner(weights + first, distances, std::min(kBlock, size - first));
  *time = blocks[block] * distances[place] / weights[first + place];
  return first + place;
}

}  // namespace sampling
