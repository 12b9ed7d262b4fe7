// GELU and gated GELU, with their derivatives. For the second, a row of `z` holds z and then the
// gate.
#include "cuda/dropout.cuh"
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

// A thread's packs of both halves of a row.
template <class O>
struct GatedPack {
  using T = StateOf<O>;
  const Pack<T> z, gate;

  IMKERN_DEVICE GatedPack(Columns at, Matrix<O> all, int64_t row)
      : z(at.load(all[row])), gate(at.load(all[row] + all.cols / 2)) {}
  IMKERN_DEVICE math::Gated<T> operator[](int i) const { return {z[i], gate[i]}; }
};

// The forward form, or with `tzs` the JVP.
template <class O, bool Tangent>
__global__ void __launch_bounds__(kThreads)
    geglu_kernel(Matrix<O> zs, Matrix<O> tzs, Dropout dropout, Matrix<O> out) {
  const int64_t row = blockIdx.x;
  const Columns at(blockIdx.y * kThreads + threadIdx.x, out.cols);
  const PackMask<StateOf<O>> drop(dropout, row, at);
  const GatedPack<O> z(at, zs, row);
  if constexpr (Tangent) {
    const GatedPack<O> tz(at, tzs, row);
    at.store(out[row],
             drop(generate([&](int i) { return math::geglu_jvp(z[i], normal(z[i].z), tz[i]); })));
  } else {
    at.store(out[row], drop(generate([&](int i) { return math::geglu(z[i], normal(z[i].z)); })));
  }
}

// The VJP, or with `tzs` and `tdms` its tangent.
template <class O, bool Tangent>
__global__ void __launch_bounds__(kThreads, 1)  // or ptxas spills, to gain occupancy
    geglu_vjp_kernel(Matrix<O> zs, Matrix<O> dms, Matrix<O> tzs, Matrix<O> tdms, Dropout dropout,
                     Matrix<O> out) {
  using T = StateOf<O>;
  const int64_t row = blockIdx.x;
  const Columns at(blockIdx.y * kThreads + threadIdx.x, dms.cols);
  const PackMask<T> drop(dropout, row, at);
  const GatedPack<O> z(at, zs, row);
  const Pack<T> dm = drop(at.load(dms[row]));
  Pack<math::Gated<T>> d;
  if constexpr (Tangent) {
    const GatedPack<O> tz(at, tzs, row);
    const Pack<T> tdm = drop(at.load(tdms[row]));
    d = generate(
        [&](int i) { return math::geglu_vjp_tangent(z[i], normal(z[i].z), dm[i], tz[i], tdm[i]); });
  } else {
    d = generate([&](int i) { return math::geglu_vjp(z[i], normal(z[i].z), dm[i]); });
  }
  at.store(out[row], generate([&](int i) { return d[i].z; }));
  at.store(out[row] + dms.cols, generate([&](int i) { return d[i].gate; }));
}

template <class Kernel, class O, class... Others>
void run_gated(Queue queue, Kernel kernel, Matrix<O> z, Others... others) {
  launch(queue, kernel, z.rows, ceil_div(z.cols / 2, kPack * kThreads), kThreads, z, others...);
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

template <class O>
void geglu(Queue queue, Matrix<O> z, Dropout dropout, Matrix<O> m) {
  run_gated(queue, geglu_kernel<O, false>, z, Matrix<O>{}, dropout, m);
}

template <class O>
void geglu_jvp(Queue queue, Matrix<O> z, Matrix<O> tz, Dropout dropout, Matrix<O> tm) {
  run_gated(queue, geglu_kernel<O, true>, z, tz, dropout, tm);
}

template <class O>
void geglu_vjp(Queue queue, Matrix<O> z, Matrix<O> dm, Dropout dropout, Matrix<O> dz) {
  run_gated(queue, geglu_vjp_kernel<O, false>, z, dm, Matrix<O>{}, Matrix<O>{}, dropout, dz);
}

template <class O>
void geglu_vjp_tangent(Queue queue, Matrix<O> z, Matrix<O> dm, Matrix<O> tz, Matrix<O> tdm,
                       Dropout dropout, Matrix<O> tdz) {
  run_gated(queue, geglu_vjp_kernel<O, true>, z, dm, tz, tdm, dropout, tdz);
}

#define INSTANTIATE(T, O)                                                                       \
  template void gelu(Queue, Matrix<O>, Matrix<O>);                                              \
  template void gelu_vjp(Queue, Matrix<O>, Matrix<O>, Matrix<O>);                               \
  template void gelu_vjp_tangent(Queue, Matrix<O>, Matrix<O>, Matrix<O>, Matrix<O>, Matrix<O>); \
  template void geglu(Queue, Matrix<O>, Dropout, Matrix<O>);                                    \
  template void geglu_jvp(Queue, Matrix<O>, Matrix<O>, Dropout, Matrix<O>);                     \
  template void geglu_vjp(Queue, Matrix<O>, Matrix<O>, Dropout, Matrix<O>);                     \
  template void geglu_vjp_tangent(Queue, Matrix<O>, Matrix<O>, Matrix<O>, Matrix<O>, Dropout,   \
                                  Matrix<O>);
IMKERN_FOR_PRECISIONS(INSTANTIATE)

}  // namespace imkern::cuda
