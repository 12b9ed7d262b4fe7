// Tokens' rows and positions. imkern/on_torch/kernels/torch/embeddings.py has the formulas.
#pragma once

#include <array>
#include <cmath>

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace imkern::cpu {

// A table without data adds nothing. The caller has checked that the indices are within it.
struct Lookup {
  Matrix<float> table;
  const int64_t* index;
};

inline void embed(Threads threads, Matrix<float> start, const std::array<Lookup, 3>& lookups,
                  Matrix<float> out) {
  parallel_rows(threads, out.rows, out.cols, [&](int64_t row) {
    for_each<float>(out.cols, [&](auto i) {
      Vec<float> total = start.data ? i.load(start[row]) : Vec<float>{};
      for (const auto& [table, index] : lookups)
        if (table.data) total += i.load(table[index[row]]);
      i.store(out[row], total);
    });
  });
}

inline void angles(Threads threads, const int64_t* positions, const float* frequencies,
                   float factor, Rotary<float> out) {
  constexpr int kCost = 32;  // of a cosine and a sine, in elements of a sum
  parallel_rows(threads, out.cos.rows, kCost * out.cos.cols, [&](int64_t row) {
    for (int64_t j = 0; j < out.cos.cols; ++j) {
      const float turn = float(positions[row]) * frequencies[j];
      out.cos[row][j] = std::cos(turn) * factor, out.sin[row][j] = std::sin(turn) * factor;
    }
  });
}

inline void neighbours(Threads threads, Matrix<float> x, Sequences sequences, const int64_t* places,
                       int64_t radius, Matrix<float> out) {
  parallel_tasks(threads, sequences.count, [&](int64_t i) {
    const int64_t start = sequences.offsets[i], end = sequences.offsets[i + 1];
    for (int64_t row = start; row < end; ++row) {
      std::fill_n(out[row], out.cols, 0.f);
      for (int64_t near = std::max(start, row - radius); near < end && near <= row + radius; ++near)
        if (const int64_t distance = places[near] - places[row]; std::abs(distance) <= radius)
          std::copy_n(x[near], x.cols, out[row] + (distance + radius) * x.cols);
    }
  });
}

}  // namespace imkern::cpu
