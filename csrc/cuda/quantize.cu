// Rows for an int8 product: normed, rotated and rounded. imkern/on_torch/kernels/int8.py has the
// formula. A warp holds 256 neighbouring channels, so a rotation needs no shared memory.
#include <cstring>

#include "cuda/inference_row.cuh"

namespace imkern::cuda {
namespace {

constexpr float kTop = 127, kLeastPeak = 0x1p-100f;
constexpr float kRounder = 0x1.8p23f;  // beside it, the nearest integer stands in the last bits

template <class To, class From>
IMKERN_DEVICE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Channels i and i + run become their sum and their difference, for each run below `group`.
IMKERN_DEVICE Pack<float> rotated(Pack<float> v, int group) {
#pragma unroll
  for (int run = 1; run < kPack; run *= 2)
    v = generate([&](int i) { return i & run ? v[i ^ run] - v[i] : v[i] + v[i ^ run]; });
  for (int lanes = 1; lanes * kPack < group; lanes *= 2) {
    const float sign = threadIdx.x & lanes ? -1 : 1;
    v = generate([&](int i) { return sign * v[i] + __shfl_xor_sync(kAllLanes, v[i], lanes); });
  }
  return v;
}

// The row's largest size. Sizes compare as their bits do, and there NaN is larger than any number.
IMKERN_DEVICE float block_peak(const Pack<float>& v) {
  const auto larger = [](uint32_t a, uint32_t b) { return a > b ? a : b; };
  uint32_t peak[] = {bits_as<uint32_t>(kLeastPeak)};
#pragma unroll
  for (int i = 0; i < kPack; ++i) peak[0] = larger(peak[0], bits_as<uint32_t>(v[i]) & 0x7FFFFFFF);
  block_folds(peak, larger);
  return bits_as<float>(peak[0]);
}

template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_kernel(Deferred<T, O> y, Matrix<O> origins, const float* factors, int group,
                    Matrix<O> unit, T* rstd, Matrix<T> totals, Either<T, O> out, Quantized to) {
  take_turn();
  const int64_t row = blockIdx.x;
  const Columns at(threadIdx.x, y.width);
  const Pack<T> x = y.last.norm.weight ? stored_norm(y, unit, rstd, totals, out) : load(at, y.skip);
  const Pack<T> origin = origins.data ? at.load(origins[row]) : Pack<T>{};
  const Pack<float> factor = at.load(factors);
  const Pack<float> v =
      rotated(generate([&](int i) { return float(x[i] - origin[i]) * factor[i]; }), group);
  const float peak = block_peak(v), inverse = kTop / peak;
  uint64_t word = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i)
    word |= uint64_t(bits_as<uint32_t>(v[i] * inverse + kRounder) & 0xFF) << 8 * i;
  if (threadIdx.x < to.words.cols) to.words[row][threadIdx.x] = int64_t(word);
  if (threadIdx.x == 0) to.scales[row] = peak / kTop;
}

}  // namespace

template <class T, class O>
void quantize(Queue queue, Deferred<T, O> y, Matrix<O> origin, const float* factors, int group,
              Matrix<O> unit, T* rstd, Matrix<T> total, Either<T, O> out, Quantized to) {
  launch_rows(early(queue), quantize_kernel<T, O>, shape_of(y), y, origin, factors, group, unit,
              rstd, total, out, to);
}

#define INSTANTIATE(T, O)                                                                    \
  template void quantize(Queue, Deferred<T, O>, Matrix<O>, const float*, int, Matrix<O>, T*, \
                         Matrix<T>, Either<T, O>, Quantized);
IMKERN_FOR_PRECISIONS(INSTANTIATE)

}  // namespace imkern::cuda
