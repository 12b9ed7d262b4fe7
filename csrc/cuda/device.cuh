// Wide loads, reductions over a block, and launching.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/kernels.h"

#define IMKERN_DEVICE __device__ __forceinline__

namespace imkern::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFu;

template <class O>
using StateOf = std::conditional_t<std::is_same_v<O, double>, double, float>;

template <class E>
IMKERN_DEVICE StateOf<E> widen(E x) {
  if constexpr (std::is_same_v<E, Half>) return __half2float(__ushort_as_half(x.bits));
  else if constexpr (std::is_same_v<E, BFloat16>)
    return __bfloat162float(__ushort_as_bfloat16(x.bits));
  else return x;
}

template <class E>
IMKERN_DEVICE E narrow(StateOf<E> x) {
  if constexpr (std::is_same_v<E, Half>) return {__half_as_ushort(__float2half_rn(x))};
  else if constexpr (std::is_same_v<E, BFloat16>)
    return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
  else return x;
}

// A thread's elements. Aligned so that copying one takes 16-byte accesses.
template <class E>
struct alignas(16) Pack {
  E items[kPack];

  IMKERN_DEVICE E operator[](int i) const { return items[i]; }
};

// The pack of element(0), element(1), ...
template <class Element>
IMKERN_DEVICE auto generate(Element element) {
  Pack<decltype(element(0))> pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack.items[i] = element(i);
  return pack;
}

// The kPack columns from `first` of a row. Those past its end load as 0 and are never stored.
struct Columns {
  int first, count;

  IMKERN_DEVICE Columns(int pack, int64_t width) : first(pack * kPack), count(int(width) - first) {}

  template <class E>
  IMKERN_DEVICE Pack<StateOf<E>> load(const E* row) const {
    Pack<E> raw{};
    if (is_wide(row)) {
      raw = *reinterpret_cast<const Pack<E>*>(row + first);
    } else {
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        if (i < count) raw.items[i] = row[first + i];
    }
    return generate([&](int i) { return widen(raw[i]); });
  }

  template <class E>
  IMKERN_DEVICE void store(E* row, const Pack<StateOf<E>>& pack) const {
    const Pack<E> raw = generate([&](int i) { return narrow<E>(pack[i]); });
    if (is_wide(row)) {
      *reinterpret_cast<Pack<E>*>(row + first) = raw;
    } else {
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        if (i < count) row[first + i] = raw[i];
    }
  }

  template <class T, class O>
  IMKERN_DEVICE void store(const DualPrecision<T, O>& to, int64_t row, const Pack<T>& pack) const {
    store(to.state[row], pack);
    if (static_cast<void*>(to.operand.data) != to.state.data) store(to.operand[row], pack);
  }

 private:
  IMKERN_DEVICE bool is_wide(const void* row) const {
    return count >= kPack && reinterpret_cast<uintptr_t>(row) % 16 == 0;
  }
};

template <class T>
IMKERN_DEVICE T dot(const Pack<T>& a, const Pack<T>& b) {
  T sum = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum += a[i] * b[i];
  return sum;
}

// Replaces each value by its fold over the block, from 0 and in a fixed order. All threads must
// call it.
template <class T, int N, class Fold>
IMKERN_DEVICE void block_folds(T (&values)[N], Fold fold) {
  __shared__ T of_warp[kMaxThreads / kWarp][N];
#pragma unroll
  for (int n = 0; n < N; ++n) {
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2)
      values[n] = fold(values[n], __shfl_xor_sync(kAllLanes, values[n], step));
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp][n] = values[n];
    values[n] = 0;
  }
  __syncthreads();  // every warp has written
  for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) {
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = fold(values[n], of_warp[warp][n]);
  }
  __syncthreads();  // every warp has read, so the next call may write
}

template <class T, int N>
IMKERN_DEVICE void block_sums(T (&values)[N]) {
  block_folds(values, [](T a, T b) { return a + b; });
}

template <class T>
IMKERN_DEVICE T block_sum(T value) {
  T values[] = {value};
  block_sums(values);
  return values[0];
}

// As Triton's: it waits until the kernel before has finished, and lets the next one start and wait
// likewise. A kernel that is launched `early` calls it before it touches memory.
IMKERN_DEVICE void take_turn() {
#if IMKERN_STARTS_EARLY
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline Queue early(Queue queue) { return {queue.stream, true}; }

inline void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Whatever grows with the batch is on the grid's first axis.
template <class... Parameters, class... Arguments>
void launch(Queue queue, void (*kernel)(Parameters...), int64_t blocks, unsigned across,
            unsigned threads, Arguments... arguments) {
  if (blocks == 0 || across == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("imkern's CUDA kernels take under 2^31 rows");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(blocks), across);
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(queue.stream);
#if IMKERN_STARTS_EARLY
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &overlap, config.numAttrs = queue.starts_early;
#endif
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// One block for each row of `shape`, with a pack for each thread.
template <class Kernel, class E, class... Arguments>
void launch_rows(Queue queue, Kernel kernel, Matrix<E> shape, Arguments... arguments) {
  if (shape.cols > kMaxWidth)
    throw std::length_error("The 'cuda' back end takes hidden sizes up to " +
                            std::to_string(kMaxWidth));
  launch(queue, kernel, shape.rows, 1, ceil_div(shape.cols, kPack * kWarp) * kWarp, arguments...);
}

}  // namespace imkern::cuda
