#include "attention_plan.h"

#include <algorithm>

#include "simd.h"

namespace attention {

namespace {

constexpr uint16_t kMinusInfinity = 0xFC00;  // As float16.

// All that a plan depends on.
struct Mask {
  int slice_tokens = 0, columns = 0, cache_cells = 0;
  std::vector<uint64_t> bits;  // For each token, a bit for each column that it sees.
  std::vector<int32_t> cells;  // For each slice, each column's cell. If empty, its own number.

  int words() const { return (columns + 63) / 64; }
  int tokens() const { return bits.size() / words(); }
  const uint64_t* row(int token) const { return &bits[size_t(token) * words()]; }
  int cell(int token, int column) const {
    return cells.empty() ? column : cells[size_t(token / slice_tokens) * columns + column];
  }

  bool operator==(const Mask& other) const {
    return slice_tokens == other.slice_tokens && columns == other.columns &&
           cache_cells == other.cache_cells && bits == other.bits && cells == other.cells;
  }

  // False if an entry is neither 0 nor minus infinity.
  bool read(const ggml::Tensor& op) {
    const ggml::Tensor *query = op.src[0], *entries = op.src[3], *lists = op.src[5];
    slice_tokens = query->size[1];
    cache_cells = op.src[1]->size[1];
    columns = lists ? lists->size[0] : cache_cells;
    bits.resize(slice_tokens * query->size[3] * words());
    cells.clear();
    uint64_t *word = bits.data(), biased = 0;
    for (int slice = 0; slice < query->size[3]; slice++) {
      if (const int32_t* list = lists ? lists->row<int32_t>(slice) : nullptr) {
        cells.insert(cells.end(), list, list + columns);
      }
      for (int token = 0; token < slice_tokens; token++) {
        const uint16_t* row =
            entries ? entries->row<uint16_t>(token, 0, slice % entries->size[3]) : nullptr;
        for (int column = 0; column < columns; column += 64, word++) {
          const int count = std::min(64, columns - column);
          const uint64_t all = ~uint64_t{0} >> (64 - count);
          *word = row ? equal(row + column, count, 0) : all;
          if (*word != all) biased |= *word ^ all ^ equal(row + column, count, kMinusInfinity);
        }
      }
    }
    return !biased;
  }

 private:
  static uint64_t equal(const uint16_t* halves, int count, uint16_t value) {
    if (count == 64) {
      return simd::equal_halves(halves, value) | uint64_t{simd::equal_halves(halves + 32, value)}
                                                     << 32;
    }
    uint64_t bits = 0;
    for (int i = 0; i < count; i++) bits |= uint64_t{halves[i] == value} << i;
    return bits;
  }
};

// Consecutive tokens of one sequence.
struct Run {
  int begin, end;
};

// The mask names no sequences. But from one token of a sequence to the next, one cell comes into
// view, and at most one leaves the window. A wrong guess costs time, and changes no result.
std::vector<Run> find_runs(const Mask& mask) {
  std::vector<Run> runs;
  for (int token = 0; token < mask.tokens(); token++) {
    int changes = token % mask.slice_tokens ? 0 : 3;
    for (int word = 0; word < mask.words() && changes <= 2; word++) {
      changes += __builtin_popcountll(mask.row(token)[word] ^ mask.row(token - 1)[word]);
    }
    if (changes > 2) runs.push_back({token, token});
    runs.back().end++;
  }
  return runs;
}

// Calls `visit(cell, column, seen_by_all)` for each cell that any token of the run sees.
template <class Visit>
void each_cell(const Mask& mask, Run run, Visit visit) {
  for (int word = 0; word < mask.words(); word++) {
    uint64_t any = 0, all = ~any;
    for (int token = run.begin; token < run.end; token++) {
      any |= mask.row(token)[word];
      all &= mask.row(token)[word];
    }
    for (; any; any &= any - 1) {
      const int bit = __builtin_ctzll(any), column = 64 * word + bit;
      if (const int cell = mask.cell(run.begin, column); cell >= 0) {
        visit(cell, column, all >> bit & 1);
      }
    }
  }
}

// The cells that exactly these runs read: those of its parent, and one more.
struct Segment {
  int parent, run;
  int readers;  // The tokens of those runs.
  int child = 0, cells = 0;
  int first_block = 0;
};

class Planner {
 public:
  Planner(const Mask& mask, Plan& plan)
      : mask_(mask),
        plan_(plan),
        runs_(find_runs(mask)),
        segment_of_(mask.cache_cells),
        place_of_(mask.cache_cells) {}

  bool build() {
    // Sequences that share prefixes make few segments. With many, blocks would be nearly empty.
    divide();
    const size_t used = std::count_if(segments_.begin() + 1, segments_.end(),
                                      [](const Segment& segment) { return segment.cells > 0; });
    if (used > 4 * runs_.size() + 16) return false;
    add_blocks();
    for (int run = 0; run < int(runs_.size()); run++) hide_cells(run);
    return true;
  }

 private:
  // Each run splits every segment into the cells that it reads and the rest.
  void divide() {
    segments_ = {{0, -1, 0}};  // The cells that nothing reads.
    for (int run = 0; run < int(runs_.size()); run++) {
      const int tokens = runs_[run].end - runs_[run].begin;
      each_cell(mask_, runs_[run], [&](int cell, int, bool) {
        const int parent = segment_of_[cell];
        if (segments_[segments_[parent].child].run != run) {
          segments_[parent].child = segments_.size();
          segments_.push_back({parent, run, segments_[parent].readers + tokens});
        }
        segment_of_[cell] = segments_[parent].child;
      });
    }
    for (int cell = 0; cell < mask_.cache_cells; cell++) {
      place_of_[cell] = segments_[segment_of_[cell]].cells++;
    }
  }

  // At first, every reader of a block sees all of it.
  void add_blocks() {
    plan_.blocks.clear();
    plan_.tokens.clear();
    plan_.visible.clear();
    for (size_t number = 1; number < segments_.size(); number++) {
      Segment& segment = segments_[number];
      if (!segment.cells) continue;
      const int first_reader = plan_.tokens.size();
      for (int at = number; at; at = segments_[at].parent) {
        const Run run = runs_[segments_[at].run];
        for (int token = run.end - 1; token >= run.begin; token--) plan_.tokens.push_back(token);
      }
      std::reverse(plan_.tokens.begin() + first_reader, plan_.tokens.end());
      segment.first_block = plan_.blocks.size();
      for (int left = segment.cells; left > 0; left -= kBlockCells) {
        const int count = std::min(left, kBlockCells);
        plan_.blocks.push_back({{}, count, first_reader, segment.readers, plan_.visible.size()});
        plan_.visible.insert(plan_.visible.end(), segment.readers, ~uint64_t{0} >> (64 - count));
      }
    }
    for (int cell = 0; cell < mask_.cache_cells; cell++) {
      if (segment_of_[cell]) block_of(cell).cells[place_of_[cell] % kBlockCells] = cell;
    }
    for (Block& block : plan_.blocks) {
      std::fill(block.cells + block.count, block.cells + kBlockCells, block.cells[block.count - 1]);
    }
  }

  void hide_cells(int number) {
    const Run run = runs_[number];
    each_cell(mask_, run, [&](int cell, int column, bool seen_by_all) {
      if (seen_by_all) return;
      const Block& block = block_of(cell);
      const int* readers = &plan_.tokens[block.first_reader];
      const int first = std::lower_bound(readers, readers + block.readers, run.begin) - readers;
      uint64_t* visible = &plan_.visible[block.first_visible + first];
      for (int token = run.begin; token < run.end; token++) {
        const uint64_t hidden = ~mask_.row(token)[column / 64] >> column % 64 & 1;
        *visible++ &= ~(hidden << place_of_[cell] % kBlockCells);
      }
    });
  }

  Block& block_of(int cell) {
    return plan_.blocks[segments_[segment_of_[cell]].first_block + place_of_[cell] / kBlockCells];
  }

  const Mask& mask_;
  Plan& plan_;
  const std::vector<Run> runs_;
  std::vector<Segment> segments_;
  std::vector<int> segment_of_, place_of_;  // For each cell: its segment, and its rank in that.
};

}  // namespace

const Plan* plan_for(const ggml::Tensor& op) {
  struct Kept {
    Mask mask;
    Plan plan;
    bool usable = false;
  };
  // Layers with a sliding window alternate with layers without.
  static thread_local Kept latest, earlier;
  static thread_local Mask mask;
  if (!mask.read(op)) return nullptr;
  if (!(mask == latest.mask)) {
    std::swap(latest, earlier);
    if (!(mask == latest.mask)) {
      std::swap(latest.mask, mask);
      latest.usable = Planner(latest.mask, latest.plan).build();
    }
  }
  return latest.usable ? &latest.plan : nullptr;
}

}  // namespace attention
