// Dynamic batching for GEMMs: several calls' rows go through one weight.
#pragma once

#include <algorithm>
#include <mutex>
#include <optional>
#include <vector>

#include "kernels/gemm/panels.h"

namespace kernelserve {

// The members' rows, laid end to end and cut into even blocks.
class BatchedRows {
 public:
  // The rows of one member that lie in one block.
  struct Piece {
    std::size_t member;
    Index row, rows;  // within the member
    Index offset;     // within the block
  };

  void add(Index rows) {
    starts_.push_back(total() + rows);
    block_rows_ = round_up(ceil_div(total(), ceil_div(total(), Panels::kMostRows)), 16);
  }

  Index total() const { return starts_.back(); }
  Index start_of(std::size_t member) const { return starts_[member]; }
  Index blocks() const { return ceil_div(total(), block_rows_); }
  Index block_rows() const { return block_rows_; }
  Index rows_in(Index block) const { return std::min(block_rows_, total() - block * block_rows_); }

  template <class Body>
  void for_each_piece(Index block, const Body& body) const {
    const Index begin = block * block_rows_, end = begin + rows_in(block);
    const auto after = std::upper_bound(starts_.begin(), starts_.end(), begin);
    for (std::size_t member = after - starts_.begin() - 1; starts_[member] < end; ++member) {
      const Index first = std::max(begin, starts_[member]);
      body(Piece{member, first - starts_[member], std::min(end, starts_[member + 1]) - first,
                 first - begin});
    }
  }

 private:
  std::vector<Index> starts_{0};
  Index block_rows_ = 0;
};

// Panels that multiply any number of rows. They are made at the first batch, since most plans never
// meet one, and generating their code takes milliseconds.
class BatchedPanels {
 public:
  const Panels& like(const Panels& own) const {
    const std::lock_guard lock(mutex_);
    if (!panels_) {
      Panels panels = own;
      panels.support_up_to(Panels::kMostRows, 0);
      name_ = panels.name(Panels::kMostRows - 1);
      panels_ = std::move(panels);
    }
    return *panels_;
  }
  const char* name() const { return name_.c_str(); }

 private:
  mutable std::mutex mutex_;
  mutable std::string name_;
  mutable std::optional<Panels> panels_;
};

}  // namespace kernelserve
