#include "attention.h"

#include <algorithm>

#include "attention_tile.h"

namespace attention {

namespace {

constexpr float kLog2e = 1.44269504f;
constexpr int kFewRows = 8;     // Up to so many read the cache directly.
constexpr int kTaskRows = 256;  // They stay in the L2 cache, and share each block's conversion.
constexpr int kLoadCost = 6;    // Loading a cell takes as long as computing so many rows on it.

struct Range {
  int begin, end;
  int size() const { return end - begin; }
};

// A thread's rows, for some tokens and query heads. A row is set up when it is first needed.
class RowStore {
 public:
  void reset(const Shape& shape, Range tokens, Range heads) {
    tokens_ = tokens;
    heads_ = heads;
    vectors_ = sizeof(Row) / sizeof(Floats) + (shape.key_size + shape.value_size) / kLanes;
    started_.assign(size_t(tokens.size()) * heads.size(), false);
    storage_.resize(std::max(storage_.size(), started_.size() * vectors_));
  }

  Row* find(int token, int head) {
    const size_t number = number_of(token, head);
    return started_[number] ? reinterpret_cast<Row*>(&storage_[number * vectors_]) : nullptr;
  }

  Row* add(int token, int head) {
    started_[number_of(token, head)] = true;
    return find(token, head);
  }

 private:
  size_t number_of(int token, int head) const {
    return size_t(head - heads_.begin) * tokens_.size() + token - tokens_.begin;
  }

  Range tokens_ = {}, heads_ = {};
  size_t vectors_ = 0;
  std::vector<char> started_;
  std::vector<Floats> storage_;
};

struct Scratch {
  RowStore store;
  std::vector<Row*> rows;  // Those that read the current block, and the cells that each sees.
  std::vector<uint64_t> visible;
  std::vector<Floats> keys, values;
};

// A block of cells, in one head of the cache.
struct Unit {
  const Block* block;
  int head;
};

template <class Type>
class Attention {
 public:
  Attention(const ggml::Tensor& op, const Plan& plan, Scratch& scratch)
      : op_(op),
        query_(*op.src[0]),
        plan_(plan),
        scratch_(scratch),
        shape_{int(query_.size[0]), int(op.size[0]), op.float_param(2) * kLog2e},
        scale_(op.float_param(0) * kLog2e * (shape_.cap ? 2 / op.float_param(2) : 1)),
        tokens_(query_.size[1] * query_.size[3]),
        cache_heads_(op.src[1]->size[2]),
        group_(query_.size[2] / cache_heads_) {
    scratch.keys.resize(shape_.key_size * kBlockCells / kLanes);
    scratch.values.resize(shape_.value_size * kBlockCells / kLanes);
  }

  void run(const ggml::Thread& thread) {
    const bool is_prompt = tokens_ >= 64 && plan_.visible.size() >= 8 * plan_.blocks.size();
    is_prompt ? divide_queries(thread) : divide_cache(thread);
  }

 private:
  // Computing outweighs reading, so a task is some tokens in one head, against all that they see.
  void divide_queries(const ggml::Thread& thread) {
    const int for_threads = (4 * thread.count + cache_heads_ - 1) / cache_heads_;
    const int for_cache = (tokens_ * group_ + kTaskRows - 1) / kTaskRows;
    const int parts = std::min(std::max(for_threads, for_cache), tokens_ / 8);
    ggml::share_tasks(thread, parts * cache_heads_, [&](int task) {
      // Later tokens see more, and go first.
      const int part = parts - 1 - task / cache_heads_, head = task % cache_heads_;
      const Range tokens = {int(int64_t(tokens_) * part / parts),
                            int(int64_t(tokens_) * (part + 1) / parts)};
      const Range heads = {head * group_, (head + 1) * group_};
      RowStore* store = &scratch_.store;
      store->reset(shape_, tokens, heads);
      for (const Block& block : plan_.blocks) {
        const bool is_last = &block == &plan_.blocks.back();
        attend_unit({&block, head}, {&block + !is_last, head}, tokens);
      }
      for (int token = tokens.begin; token < tokens.end; token++) {
        for (int own = heads.begin; own < heads.end; own++) write(token, own, &store, 1);
      }
    });
  }

  // Reading outweighs computing, so each thread reads its part of the cache in the order of memory.
  void divide_cache(const ggml::Thread& thread) {
    auto cost_of = [&](const Block& block) {
      return int64_t(block.count + kLanes) * (kLoadCost + block.readers * group_);
    };
    int64_t total = 0, cost = 0;
    for (const Block& block : plan_.blocks) total += cost_of(block) * cache_heads_;
    const ggml::Share share(thread, total);
    const int heads = cache_heads_ * group_;
    scratch_.store.reset(shape_, {0, tokens_}, {0, heads});
    for (const Block& block : plan_.blocks) {
      const bool is_last = &block == &plan_.blocks.back();
      for (int head = 0; head < cache_heads_; head++, cost += cost_of(block)) {
        if (cost < share.begin || cost >= share.end) continue;
        const Unit next =
            head + 1 < cache_heads_ ? Unit{&block, head + 1} : Unit{&block + !is_last, 0};
        attend_unit({&block, head}, next, {0, tokens_});
      }
    }
    // ggml reserves several rows of shared memory a thread, for its own kernel.
    auto** stores = reinterpret_cast<RowStore**>(thread.shared);
    stores[thread.index] = &scratch_.store;
    ggml::library.barrier(thread.pool);
    const ggml::Share rows(thread, int64_t(tokens_) * heads);
    for (int64_t row = rows.begin; row < rows.end; row++) {
      write(row / heads, row % heads, stores, thread.count);
    }
  }

  void attend_unit(Unit unit, Unit next, Range tokens) {
    const int rows = gather_rows(unit, tokens), cells = unit.block->count;
    if (!rows) return;
    const CacheReader<Type> keys = {cells_of(1, unit), cells_of(1, next)};
    const CacheReader<Type> values = {cells_of(2, unit), cells_of(2, next)};
    if (rows <= kFewRows) return attend_rows(keys, values);
    auto* float_keys = reinterpret_cast<float*>(scratch_.keys.data());
    auto* float_values = reinterpret_cast<float*>(scratch_.values.data());
    convert_keys(keys, shape_.key_size, cells, float_keys);
    convert_values(values, shape_.value_size, cells, float_values);
    attend_rows(FloatReader{float_keys, kBlockCells}, FloatReader{float_values, shape_.value_size});
  }

  template <class Reader>
  void attend_rows(const Reader& keys, const Reader& values) {
    const int rows = scratch_.rows.size();
    for (int at = 0; at < rows; at += kTileRows) {
      attend(shape_, &scratch_.rows[at], &scratch_.visible[at], rows - at, keys, values);
    }
  }

  Cells cells_of(int source, Unit unit) const {
    const ggml::Tensor& cache = *op_.src[source];
    return {cache.row<char>(0, unit.head), cache.stride[1], unit.block->cells};
  }

  int gather_rows(Unit unit, Range tokens) {
    scratch_.rows.clear();
    scratch_.visible.clear();
    const int* readers = &plan_.tokens[unit.block->first_reader];
    const int* end = readers + unit.block->readers;
    const int* reader = std::lower_bound(readers, end, tokens.begin);
    for (; reader < end && *reader < tokens.end; reader++) {
      const uint64_t visible = plan_.visible[unit.block->first_visible + (reader - readers)];
      for (int head = unit.head * group_; visible && head < (unit.head + 1) * group_; head++) {
        Row* row = scratch_.store.find(*reader, head);
        scratch_.rows.push_back(row ? row : start_row(*reader, head));
        scratch_.visible.push_back(visible);
      }
    }
    return scratch_.rows.size();
  }

  Row* start_row(int token, int head) {
    Row* row = scratch_.store.add(token, head);
    *row = {Floats{}, -INFINITY};
    for (int at = 0; at < shape_.value_size; at += kLanes)
      simd::store(row->values() + at, Floats{});
    const float* query = query_.row<float>(token % query_.size[1], head, token / query_.size[1]);
    for (int at = 0; at < shape_.key_size; at += kLanes) {
      simd::store(row->query(shape_) + at, simd::load(query + at) * scale_);
    }
    return row;
  }

  // Joins what the threads have of one row. A token that sees nothing gets zeros.
  void write(int token, int head, RowStore* const* stores, int count) const {
    using namespace simd;
    const ggml::Tensor* sinks = op_.src[4];
    const float sink = sinks ? sinks->row<float>(0)[head] * kLog2e : -INFINITY;
    float reference = sink;
    for (int i = 0; i < count; i++) {
      if (Row* row = stores[i]->find(token, head)) reference = std::max(reference, row->reference);
    }
    float* out = op_.row<float>(head, token);
    for (int at = 0; at < shape_.value_size; at += kLanes) store(out + at, Floats{});
    float total = sinks ? exp2(splat(sink - reference))[0] : 0;
    for (int i = 0; i < count; i++) {
      Row* row = stores[i]->find(token, head);
      if (!row) continue;
      const Floats factor = exp2(splat(row->reference - reference));
      total += reduce(row->weights * factor, add);
      for (int at = 0; at < shape_.value_size; at += kLanes) {
        store(out + at, load(out + at) + load(row->values() + at) * factor);
      }
    }
    const float inverse = total == 0 ? 0 : 1 / total;
    for (int at = 0; at < shape_.value_size; at += kLanes)
      store(out + at, load(out + at) * inverse);
  }

  const ggml::Tensor &op_, &query_;
  const Plan& plan_;
  Scratch& scratch_;
  const Shape shape_;
  const float scale_;
  const int tokens_, cache_heads_;
  const int group_;  // The query heads that share a head of the cache.
};

}  // namespace

bool can_compute(const ggml::Tensor& op) {
  // Past this, as for a very large image, each thread's plan would take too much memory.
  constexpr int64_t kMostPairs = int64_t{1} << 28;
  const auto& types = ggml::library.type;
  const ggml::Tensor &query = *op.src[0], &keys = *op.src[1], &values = *op.src[2];
  const ggml::Tensor* mask = op.src[3];
  const bool has_alibi = op.float_param(1) != 0;
  const int64_t columns = (op.src[5] ? op.src[5]->size[0] : keys.size[1]);
  return query.type == types.f32 && (keys.type == types.f16 || keys.type == types.q8_0) &&
         values.type == keys.type && keys.size[0] % kLanes == 0 && values.size[0] % kLanes == 0 &&
         keys.size[2] == values.size[2] && keys.size[3] == 1 && !has_alibi && columns > 0 &&
         (!mask || (mask->type == types.f16 && mask->size[2] == 1)) &&
         query.size[1] * query.size[3] * columns <= kMostPairs;
}

bool compute(const ggml::Thread& thread, ggml::Tensor& op) {
  static thread_local Scratch scratch;
  const Plan* plan = plan_for(op);
  if (!plan) return false;
  if (op.src[1]->type == ggml::library.type.f16) {
    Attention<F16>(op, *plan, scratch).run(thread);
  } else {
    Attention<Q8_0>(op, *plan, scratch).run(thread);
  }
  return true;
}

}  // namespace attention
