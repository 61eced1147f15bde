#include "matmul.h"

#include <algorithm>
#include <numeric>

#include "matmul_tile.h"

namespace matmul {

namespace {

// The activations that meet every panel in turn stay within this much of the L2 cache.
constexpr size_t kBatchBytes = 256 << 10;
// Up to so many activations, each thread quantizes all for itself, which saves a barrier.
constexpr int64_t kFewValues = 16 << 10;
constexpr int kTasksPerThread = 4;
constexpr int kPrefetchBytes = 4096;

// Rows that meet the same weights.
struct Batch {
  const char* weights;
  int first_row, rows;
};

// The rows of an operation, sorted by expert. A dense product has one expert.
struct Rows {
  std::vector<const float*> in;
  std::vector<float*> out;
  std::vector<Batch> batches;

  void list(const ggml::Tensor& op, int most_in_batch) {
    const ggml::Tensor &weights = *op.src[0], &input = *op.src[1];
    const ggml::Tensor* ids = op.op == ggml::library.op.mul_mat_id ? op.src[2] : nullptr;
    const int count = op.rows();
    auto expert_of = [&](int row) {
      return ids ? ids->row<int32_t>(row / op.size[1])[row % op.size[1]] : 0;
    };
    ends_.assign(weights.size[2], 0);
    for (int row = 0; row < count; row++) ends_[expert_of(row)]++;
    std::exclusive_scan(ends_.begin(), ends_.end(), ends_.begin(), 0);
    in.resize(count);
    out.resize(count);
    for (int row = 0; row < count; row++) {
      const int place = ends_[expert_of(row)]++;
      // A token's experts may all take the same input.
      in[place] =
          ids ? input.row<float>(row % input.size[1], row / op.size[1]) : input.nth_row<float>(row);
      out[place] = op.row<float>(row);
    }
    batches.clear();
    for (int expert = 0, row = 0; row < count; expert++) {
      for (int rows; (rows = std::min(most_in_batch, ends_[expert] - row)); row += rows) {
        batches.push_back({weights.row<char>(0, expert), row, rows});
      }
    }
  }

 private:
  std::vector<int> ends_;  // Of each expert's rows.
};

template <class Format>
class Product {
 public:
  Product(const ggml::Tensor& op, Rows& rows)
      : rows_(rows),
        blocks_(op.src[0]->size[0] / Format::kValues),
        panels_(op.size[0] / kPanelRows) {
    const int tiles = kBatchBytes / (kTileRows * blocks_ * sizeof *quantized_);
    rows.list(op, std::max(1, tiles) * kTileRows);
  }

  void run(const ggml::Thread& thread) {
    const int64_t rows = rows_.in.size(), panels = rows_.batches.size() * panels_;
    if (rows * blocks_ * Format::kValues <= kFewValues) {
      Activations<Format> own[kFewValues / Format::kValues];
      quantized_ = own;
      quantize_rows(0, rows);
      const ggml::Share share(thread, panels);
      multiply_panels(share.begin, share.end);
      return;
    }
    quantized_ = reinterpret_cast<Activations<Format>*>(thread.shared);
    const ggml::Share share(thread, rows);
    quantize_rows(share.begin, share.end);
    const int tasks = std::min<int64_t>(panels, kTasksPerThread * thread.count);
    ggml::share_tasks(thread, tasks, [&](int task) {
      multiply_panels(panels * task / tasks, panels * (task + 1) / tasks);
    });
  }

 private:
  void quantize_rows(int begin, int end) {
    for (const Batch& batch : rows_.batches) {
      const int batch_end = batch.first_row + batch.rows;
      for (int row = std::max(begin, batch.first_row); row < std::min(end, batch_end); row++) {
        const int place = (row - batch.first_row) % kTileRows, tile = row - place;
        quantize(rows_.in[row], blocks_, quantized_ + int64_t(tile) * blocks_ + place,
                 std::min(kTileRows, batch_end - tile));
      }
    }
  }

  // Panels are numbered through all batches.
  void multiply_panels(int64_t begin, int64_t end) {
    const int64_t panel_bytes = blocks_ * sizeof(PanelBlock<Format>);
    for (int64_t number = begin; number < end; number++) {
      const Batch& batch = rows_.batches[number / panels_];
      const int64_t panel = number % panels_;
      const char* weights = batch.weights + panel * panel_bytes;
      const int tiles = (batch.rows + kTileRows - 1) / kTileRows;
      for (int tile = 0; tile < tiles; tile++) {
        // Only the first of several tiles would wait for memory, so all fetch the next panel.
        const int64_t ahead = tiles == 1 ? kPrefetchBytes : panel_bytes * (tiles + tile) / tiles;
        const int row = batch.first_row + tile * kTileRows;
        multiply<kTileRows>(batch.first_row + batch.rows - row, weights, row,
                            {weights + ahead, (64 + tiles - 1) / tiles}, panel * kPanelRows);
      }
    }
  }

  template <int kRows>
  void multiply(int rows_left, const char* weights, int row, Prefetcher ahead, int64_t column) {
    if constexpr (kRows > 1) {
      if (rows_left < kRows) return multiply<kRows - 1>(rows_left, weights, row, ahead, column);
    }
    multiply_tile<Format, kRows>(reinterpret_cast<const PanelBlock<Format>*>(weights),
                                 quantized_ + int64_t(row) * blocks_, blocks_, ahead,
                                 &rows_.out[row], column);
  }

  const Rows& rows_;
  const int blocks_;
  const int64_t panels_;  // In one expert's weights.
  Activations<Format>* quantized_ = nullptr;
};

}  // namespace

bool can_compute(const ggml::Tensor& op) {
  const ggml::Tensor &weights = *op.src[0], &input = *op.src[1];
  const bool one_matrix = weights.rows() == weights.size[1];
  return input.type == ggml::library.type.f32 && input.stride[0] == sizeof(float) &&
         (one_matrix || op.op == ggml::library.op.mul_mat_id);
}

size_t shared_size(const ggml::Tensor& op) {
  size_t row_bytes = 0;
  with_format(op.src[0]->type, [&](auto format) {
    using Format = decltype(format);
    row_bytes = op.src[0]->size[0] / Format::kValues * sizeof(Activations<Format>);
  });
  return op.rows() * row_bytes;
}

void compute(const ggml::Thread& thread, ggml::Tensor& op) {
  static thread_local Rows rows;
  with_format(op.src[0]->type,
              [&](auto format) { Product<decltype(format)>(op, rows).run(thread); });
}

}  // namespace matmul
