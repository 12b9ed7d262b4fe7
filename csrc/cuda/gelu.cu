// GELU, with its derivatives.
#include "cuda/device.cuh"
#include "math/gelu.h"

namespace imkern::cuda {
namespace {

constexpr int kThreads = 128;

template <class T>
IMKERN_DEVICE math::Normal<T> normal(T z) {
  return {T(0.5) + T(0.5) * erf(z * T(math::kInverseSqrt2)),
          exp(T(-0.5) * z * z) * T(math::kInverseSqrt2Pi)};
}

// The number of other inputs selects the form: none, dm, or dm, tz and tdm.
template <class T, class... Others>
IMKERN_DEVICE Pack<T> apply(const Pack<T>& z, const Others&... others) {
  Pack<T> out;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if constexpr (sizeof...(Others) == 0) out.items[i] = math::gelu(z[i], normal(z[i]));
    if constexpr (sizeof...(Others) == 1)
      out.items[i] = math::gelu_vjp(z[i], normal(z[i]), others[i]...);
    if constexpr (sizeof...(Others) == 3)
      out.items[i] = math::gelu_vjp_tangent(z[i], normal(z[i]), others[i]...);
  }
  return out;
}

template <class O, class... Others>
__global__ void __launch_bounds__(kThreads)
    gelu_kernel(Matrix<O> out, Matrix<O> z, Others... others) {
  const int64_t row = blockIdx.x;
  const Columns at(blockIdx.y * kThreads + threadIdx.x, z.cols);
  at.store(out[row], apply(at.load(z[row]), at.load(others[row])...));
}

template <class O, class... Others>
void run(Queue queue, Matrix<O> out, Matrix<O> z, Others... others) {
  launch(queue, gelu_kernel<O, Others...>, z.rows, ceil_div(z.cols, kPack * kThreads), kThreads,
         out, z, others...);
}

}  // namespace

template <class O>
void gelu(Queue queue, Matrix<O> z, Matrix<O> m) {
  run(queue, m, z);
}

template <class O>
void gelu_vjp(Queue queue, Matrix<O> z, Matrix<O> dm, Matrix<O> dz) {
  run(queue, dz, z, dm);
}

template <class O>
void gelu_vjp_tangent(Queue queue, Matrix<O> z, Matrix<O> dm, Matrix<O> tz, Matrix<O> tdm,
                      Matrix<O> tdz) {
  run(queue, tdz, z, dm, tz, tdm);
}

#define INSTANTIATE(T, O)                                         \
  template void gelu(Queue, Matrix<O>, Matrix<O>);                \
  template void gelu_vjp(Queue, Matrix<O>, Matrix<O>, Matrix<O>); \
  template void gelu_vjp_tangent(Queue, Matrix<O>, Matrix<O>, Matrix<O>, Matrix<O>, Matrix<O>);
IMKERN_FOR_PRECISIONS(INSTANTIATE)

}  // namespace imkern::cuda
