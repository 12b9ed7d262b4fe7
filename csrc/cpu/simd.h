// Vectors as wide as the compiler's target, on the vector extensions of GCC and Clang.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX512BW__)
#include <immintrin.h>
#endif

#define IMKERN_INLINE inline __attribute__((always_inline))

namespace imkern::cpu {

#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

// Lanes of T. With `Like`, as many lanes as a vector of that type has.
template <class T, class Like = T>
using Vec = typename VectorOf<T, kLanes<Like>>::type;

template <class T, class Like = T>
IMKERN_INLINE Vec<T, Like> lane_numbers() {
  Vec<T, Like> numbers{};
  for (int i = 0; i < kLanes<Like>; ++i) numbers[i] = i;
  return numbers;
}

// A whole vector at element `at` of any array. Kernels reach memory through this and `Tail`, so
// that one body serves the aligned part of a row and its end.
struct Whole {
  int64_t at;

  template <class T>
  IMKERN_INLINE Vec<T> load(const T* array) const {
    Vec<T> v;
    std::memcpy(&v, array + at, sizeof v);
    return v;
  }
  template <class T>
  IMKERN_INLINE void store(T* array, Vec<T> v) const {
    std::memcpy(array + at, &v, sizeof v);
  }
  template <class T>
  IMKERN_INLINE Vec<T> pad(Vec<T> v, T) const {
    return v;
  }
};

// The first `count` lanes of a vector. The others load as zero and are never stored.
struct Tail {
  int64_t at;
  int count;

  template <class T>
  IMKERN_INLINE Vec<T> load(const T* array) const {
#if defined(__AVX512BW__)
    return (Vec<T>)_mm512_maskz_loadu_epi8(bytes<T>(), array + at);
#else
    Vec<T> v{};
    std::memcpy(&v, array + at, count * sizeof(T));
    return v;
#endif
  }
  template <class T>
  IMKERN_INLINE void store(T* array, Vec<T> v) const {
#if defined(__AVX512BW__)
    _mm512_mask_storeu_epi8(array + at, bytes<T>(), (__m512i)v);
#else
    std::memcpy(array + at, &v, count * sizeof(T));
#endif
  }
  // `v` with `filler` in the unused lanes.
  template <class T>
  IMKERN_INLINE Vec<T> pad(Vec<T> v, T filler) const {
    return lane_numbers<T>() < T(count) ? v : Vec<T>{} + filler;
  }

 private:
  template <class T>
  uint64_t bytes() const {
    return (uint64_t{1} << count * sizeof(T)) - 1;
  }
};

// Asks for a cache line that is needed soon. On Zen 5, a hint for L2 alone does nothing for rows
// that each lie in another page. Without the empty statement, GCC takes a function that only
// prefetches for one with no effect, and removes its calls.
IMKERN_INLINE void prefetch_line(const void* at) {
  __builtin_prefetch(at, 0, 3);
  asm volatile("");
}

// The same for a line that will be written, which other cores must first give up.
IMKERN_INLINE void claim_line(const void* at) {
#if defined(__AVX512BW__)  // every such processor has the instruction, but GCC wants a flag for it
  asm volatile("prefetchw (%0)" : : "r"(at));
#else
  __builtin_prefetch(at, 1, 3);
  asm volatile("");
#endif
}

// Calls body(Whole) or body(Tail) for each vector of n elements.
template <class T, class Body>
IMKERN_INLINE void for_each(int64_t n, Body body) {
  int64_t at = 0;
  for (; at + kLanes<T> <= n; at += kLanes<T>) body(Whole{at});
  if (at < n) body(Tail{at, int(n - at)});
}

// Folds the lanes as a tree, which rounds less than a chain and is shorter.
template <class T, int Lanes = kLanes<T>, class Fold>
IMKERN_INLINE T fold_lanes(typename VectorOf<T, Lanes>::type v, Fold fold) {
  if constexpr (Lanes == 2) {
    return fold(T(v[0]), T(v[1]));
  } else {
    typename VectorOf<T, Lanes / 2>::type halves[2];
    std::memcpy(halves, &v, sizeof v);
    return fold_lanes<T, Lanes / 2>(fold(halves[0], halves[1]), fold);
  }
}

// The sum of term(i) over the vectors i of n elements.
template <class T, class Term>
IMKERN_INLINE T sum(int64_t n, Term term) {
  Vec<T> total{};
  for_each<T>(n, [&](auto i) { total += i.pad(term(i), T(0)); });
  return fold_lanes<T>(total, [](auto a, auto b) { return a + b; });
}

template <class T>
IMKERN_INLINE T dot(const T* a, const T* b, int64_t n) {
  return sum<T>(n, [&](auto i) { return i.load(a) * i.load(b); });
}

// Requires n > 0.
template <class T>
IMKERN_INLINE T largest(const T* array, int64_t n) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Vec<T> best = Vec<T>{} + array[0];
  for_each<T>(n, [&](auto i) { best = larger(best, i.pad(i.load(array), array[0])); });
  return fold_lanes<T>(best, larger);
}

// The lanes with these numbers, of a's followed by b's.
template <class T, size_t... Lane>
IMKERN_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Lane...);
#else
  using Index = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  return __builtin_shuffle(a, b, Vec<Index>{Index(Lane)...});
#endif
}

template <int First, size_t... Lane>
IMKERN_INLINE Vec<float> every_other(Vec<float> a, Vec<float> b, std::index_sequence<Lane...>) {
  return shuffle<float, (2 * Lane + First)...>(a, b);
}

// Runs of Run lanes from a and from b in turn: their first, third, ... or, with Odd, the others.
template <class T, int Run, bool Odd, size_t... Lane>
IMKERN_INLINE Vec<T> alternate(Vec<T> a, Vec<T> b, std::index_sequence<Lane...>) {
  constexpr int from_a = Odd * Run, from_b = from_a + kLanes<T> - Run;
  return shuffle<T, (Lane + (Lane & Run ? from_b : from_a))...>(a, b);
}

// Transposes a square of vectors in registers, by swapping ever smaller off-diagonal blocks. On
// AVX2 only the first round crosses the halves of a register, which is the slow kind of shuffle.
template <class T, int Run = kLanes<T> / 2>
IMKERN_INLINE void transpose_square(Vec<T> (&rows)[kLanes<T>]) {
  constexpr auto lanes = std::make_index_sequence<kLanes<T>>{};
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i & Run) continue;
    const Vec<T> a = rows[i], b = rows[i | Run];
    rows[i] = alternate<T, Run, false>(a, b, lanes);
    rows[i | Run] = alternate<T, Run, true>(a, b, lanes);
  }
  if constexpr (Run > 1) transpose_square<T, Run / 2>(rows);
}

}  // namespace imkern::cpu
