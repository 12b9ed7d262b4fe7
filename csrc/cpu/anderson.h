// One step of Anderson acceleration, for each sequence.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "math/anderson.h"
#include "math/step.h"

namespace imkern::cpu {

template <class T>
struct History {
  Matrix<T> r, z;  // [slots * tokens, hidden]
  Matrix<T> gram;  // [sequences, slots * slots]
};

// Records r = h - x - f(h) and z = h - β r as iterate `number`, then mixes the recorded z.
template <class T>
void anderson_step(Threads threads, Matrix<T> h, Matrix<T> x, Matrix<T> y, math::Field<T> field,
                   History<T> history, int64_t number, T tol, Sequences sequences, Matrix<T> next,
                   bool* all_stopped) {
  using math::kMemory;
  const int slot = number % kMemory, count = std::min<int64_t>(number + 1, kMemory);
  const T beta = math::anderson_damping(field.scale, field.shift);

  // For each row: its shares of ⟨r, r_j⟩, then of ‖h‖². Later, its weights, then 1 if it stopped.
  std::vector<std::array<T, kMemory + 1>> numbers(h.rows);
  parallel_rows(threads, h.rows, h.cols, [&](int64_t row) {
    T *r = history.r[slot * h.rows + row], *z = history.z[slot * h.rows + row];
    for_each<T>(h.cols, [=](auto i) {
      const Vec<T> here = i.load(h[row]);
      i.store(r, math::minus_field(here - i.load(x[row]), i.load(y[row]), here, field));
      i.store(z, here - beta * i.load(r));
    });
    for (int j = 0; j < count; ++j) numbers[row][j] = dot(r, history.r[j * h.rows + row], h.cols);
    numbers[row][kMemory] = dot(h[row], h[row], h.cols);
  });

  if (all_stopped) *all_stopped = true;
  for (int64_t i = 0; i < sequences.count; ++i) {
    const auto first = numbers.begin() + sequences.offsets[i], last = first + sequences.length(i);
    std::array<double, kMemory + 1> totals{};
    for (auto row = first; row != last; ++row)
      for (int j = 0; j <= kMemory; ++j) totals[j] += (*row)[j];
    T* gram = history.gram[i];
    for (int j = 0; j < count; ++j) gram[slot * kMemory + j] = gram[j * kMemory + slot] = totals[j];
    std::array<T, kMemory + 1> mix{};
    math::anderson_weights(gram, count, mix.data());
    mix[kMemory] = math::has_converged<T>(totals[slot], totals[kMemory], tol);
    if (all_stopped) *all_stopped &= mix[kMemory] != 0;
    std::fill(first, last, mix);
  }

  parallel_rows(threads, h.rows, h.cols, [&](int64_t row) {
    const auto& mix = numbers[row];
    for_each<T>(h.cols, [&](auto i) {
      Vec<T> sum{};
      for (int j = 0; j < count; ++j) sum += mix[j] * i.load(history.z[j * h.rows + row]);
      i.store(next[row], mix[kMemory] != 0 ? i.load(h[row]) : sum);
    });
  });
}

}  // namespace imkern::cpu
