// Gradients of biases and LayerNorm weights, in two launches that sum in a fixed order.
#include "cuda/device.cuh"

namespace imkern::cuda {
namespace {

constexpr int kWarps = 8, kColumns = kWarp * kPack;

// out[b] (+)= scale * the sum of dy, or of dy * x if x has data, over band b of the rows.
// A block takes kColumns columns of one band, and its warps take turns at the rows.
template <class T, class O>
__global__ void __launch_bounds__(kWarps* kWarp)
    column_sums_kernel(Matrix<T> out, bool add, Matrix<O> dy, Matrix<T> x, T scale) {
  __shared__ T of_warp[kWarps][kPack][kWarp];  // lanes side by side, for no bank conflict
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const Columns at(blockIdx.y * kWarp + lane, dy.cols);
  const int64_t height = ceil_div(dy.rows, out.rows), first = blockIdx.x * height;
  const int64_t end = first + height < dy.rows ? first + height : dy.rows;

  Pack<T> sums{};
#pragma unroll 4
  for (int64_t row = first + warp; row < end; row += kWarps) {
    const Pack<T> terms = at.load(dy[row]);
    const Pack<T> factors = x.data ? at.load(x[row]) : generate([](int) { return T(1); });
    sums = generate([&](int i) { return sums[i] + terms[i] * factors[i]; });
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) of_warp[warp][i][lane] = sums[i];
  __syncthreads();
  if (warp != 0) return;
  const Pack<T> before = add ? at.load(out[blockIdx.x]) : Pack<T>{};
  at.store(out[blockIdx.x], generate([&](int i) {
             T total = 0;
             for (int w = 0; w < kWarps; ++w) total += of_warp[w][i][lane];
             return before[i] + scale * total;
           }));
}

}  // namespace

template <class T, class O>
void column_sums(Queue queue, T* into, Matrix<O> dy, Matrix<T> x, T scale, Matrix<T> partial) {
  const int64_t across = ceil_div(dy.cols, kColumns);
  launch(queue, column_sums_kernel<T, O>, partial.rows, across, kWarps * kWarp, partial, false, dy,
         x, T(1));
  launch(queue, column_sums_kernel<T, T>, 1, across, kWarps * kWarp,
         Matrix<T>{into, 1, dy.cols, dy.cols}, true, partial, Matrix<T>{}, scale);
}

#define INSTANTIATE(T, O) template void column_sums(Queue, T*, Matrix<O>, Matrix<T>, T, Matrix<T>);
IMKERN_FOR_PRECISIONS(INSTANTIATE)

}  // namespace imkern::cuda
