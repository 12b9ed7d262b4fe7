// Anderson acceleration: the mix of earlier iterates whose residual is least.
#pragma once

#include <cmath>

#include "math/portable.h"

namespace imkern::math {

constexpr int kMemory = 5;
constexpr double kRidge = 1e-4, kSmallestSquare = 1e-30;

// Minimises aᵀ (G + ridge diag G) a over weights a that sum to 1. `gram` is [kMemory, kMemory], of
// which `count` rows and columns are in use. It is scaled to a unit diagonal, since residuals
// shrink by orders of magnitude; it is positive definite, so elimination needs no pivoting.
template <class T>
IMKERN_MATH void anderson_weights(const T* gram, int count, T* weights) {
  T inverse_norm[kMemory], system[kMemory][kMemory], total = 0;
  for (int i = 0; i < count; ++i)
    weights[i] = inverse_norm[i] = 1 / std::sqrt(gram[i * kMemory + i] + T(kSmallestSquare));
  for (int i = 0; i < count; ++i)
    for (int j = 0; j < count; ++j)
      system[i][j] =
          i == j ? T(1 + kRidge) : gram[i * kMemory + j] * inverse_norm[i] * inverse_norm[j];
  for (int pivot = 0; pivot < count; ++pivot)
    for (int i = 0; i < count; ++i) {
      const T factor = i == pivot ? T(0) : system[i][pivot] / system[pivot][pivot];
      for (int j = 0; j < count; ++j) system[i][j] -= factor * system[pivot][j];
      weights[i] -= factor * weights[pivot];
    }
  for (int i = 0; i < count; ++i) total += weights[i] *= inverse_norm[i] / system[i][i];
  for (int i = 0; i < count; ++i) weights[i] /= total;
}

// The damping of h - β r, which cancels the part of f that is linear in h.
template <class T>
IMKERN_MATH T anderson_damping(T scale, T shift) {
  return 1 / (1 + scale * shift);
}

template <class T>
IMKERN_MATH bool has_converged(T r_squared, T h_squared, T tol) {
  return r_squared <= tol * tol * h_squared;
}

}  // namespace imkern::math
