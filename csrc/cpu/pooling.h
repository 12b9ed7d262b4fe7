// From tokens to a text's vector. imkern/on_torch/kernels/torch/pooling.py has the formulas.
#pragma once

#include <cmath>
#include <stdexcept>
#include <string_view>

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace imkern::cpu {

inline void normalize(Threads threads, Matrix<float> x, Matrix<float> out) {
  parallel_rows(threads, x.rows, x.cols, [&](int64_t row) {
    const float length = std::max(std::sqrt(dot(x[row], x[row], x.cols)), 1e-12f);
    for_each<float>(x.cols, [&](auto i) { i.store(out[row], i.load(x[row]) / length); });
  });
}

// By one mode, over each sequence's rows but its first `skipped`, which may be null.
inline void pool(Threads threads, Matrix<float> x, Sequences sequences, const int64_t* skipped,
                 std::string_view mode, Matrix<float> out) {
  const bool is_max = mode == "max", by_rank = mode == "weighted_mean", root = mode == "mean_sqrt";
  if (!(is_max || by_rank || root || mode == "mean" || mode == "first" || mode == "last"))
    throw std::invalid_argument("an unknown pooling");
  parallel_tasks(threads, sequences.count, [&](int64_t text) {
    const int64_t start = sequences.offsets[text];
    int64_t first = start + (skipped ? skipped[text] : 0), end = sequences.offsets[text + 1];
    if (first >= end) return void(std::fill_n(out[text], out.cols, 0.f));
    if (mode == "first") end = first + 1;
    if (mode == "last") first = end - 1;
    const auto weight = [&](int64_t row) { return by_rank ? float(row - start + 1) : 1.f; };
    const double weights = (end - first) * 0.5 * (weight(first) + weight(end - 1));
    const float divisor = is_max ? 1 : root ? std::sqrt(weights) : weights;
    for_each<float>(x.cols, [&](auto i) {
      Vec<float> total = weight(first) * i.load(x[first]);
      for (int64_t row = first + 1; row < end; ++row) {
        const Vec<float> v = i.load(x[row]);
        total = !is_max ? total + weight(row) * v : (v > total) | (v != v) ? v : total;
      }
      i.store(out[text], total / divisor);
    });
  });
}

}  // namespace imkern::cpu
