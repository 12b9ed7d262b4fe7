// The equation h = x + f(h), given the layer's output y or its tangent ty.
#include "cuda/device.cuh"

namespace imkern::cuda {
namespace {

// r = h - x - f(h), and its squared norm for each row.
template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    bare_residual_kernel(Matrix<T> ys, Matrix<T> hs, Matrix<T> xs, math::Field<T> field,
                         DualPrecision<T, O> rs, T* squares) {
  const int64_t row = blockIdx.x;
  const Columns at(threadIdx.x, hs.cols);
  const Pack<T> y = at.load(ys[row]), h = at.load(hs[row]), x = at.load(xs[row]);
  const Pack<T> r =
      generate([&](int i) { return math::minus_field(h[i] - x[i], y[i], h[i], field); });
  at.store(rs, row, r);
  const T share = block_sum(dot(r, r));
  if (threadIdx.x == 0) squares[row] = share;
}

// u = v - J v + k r. A null k is 0.
template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    bare_residual_tangent_kernel(Matrix<T> tys, Matrix<T> rs, Matrix<T> vs, const T* ks,
                                 math::Field<T> field, DualPrecision<T, O> u) {
  const int64_t row = blockIdx.x;
  const Columns at(threadIdx.x, vs.cols);
  const Pack<T> ty = at.load(tys[row]), r = at.load(rs[row]), v = at.load(vs[row]);
  const T k = ks ? ks[row] : T(0);
  at.store(u, row,
           generate([&](int i) { return math::minus_field(v[i] + k * r[i], ty[i], v[i], field); }));
}

// h = x + f(x).
template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    explicit_step_kernel(Matrix<T> ys, Matrix<T> xs, math::Field<T> field, DualPrecision<T, O> h) {
  const int64_t row = blockIdx.x;
  const Columns at(threadIdx.x, xs.cols);
  const Pack<T> y = at.load(ys[row]), x = at.load(xs[row]);
  at.store(h, row, generate([&](int i) { return math::plus_field(y[i], x[i], field); }));
}

}  // namespace

template <class T, class O>
void bare_residual(Queue queue, Matrix<T> y, Matrix<T> h, Matrix<T> x, math::Field<T> field,
                   DualPrecision<T, O> r, T* squares) {
  launch_rows(queue, bare_residual_kernel<T, O>, h, y, h, x, field, r, squares);
}

template <class T, class O>
void bare_residual_tangent(Queue queue, Matrix<T> ty, Matrix<T> r, Matrix<T> v, const T* k,
                           math::Field<T> field, DualPrecision<T, O> u) {
  launch_rows(queue, bare_residual_tangent_kernel<T, O>, v, ty, r, v, k, field, u);
}

template <class T, class O>
void explicit_step(Queue queue, Matrix<T> y, Matrix<T> x, math::Field<T> field,
                   DualPrecision<T, O> h) {
  launch_rows(queue, explicit_step_kernel<T, O>, x, y, x, field, h);
}

#define INSTANTIATE(T, O)                                                               \
  template void bare_residual(Queue, Matrix<T>, Matrix<T>, Matrix<T>, math::Field<T>,   \
                              DualPrecision<T, O>, T*);                                 \
  template void bare_residual_tangent(Queue, Matrix<T>, Matrix<T>, Matrix<T>, const T*, \
                                      math::Field<T>, DualPrecision<T, O>);             \
  template void explicit_step(Queue, Matrix<T>, Matrix<T>, math::Field<T>, DualPrecision<T, O>);
IMKERN_FOR_PRECISIONS(INSTANTIATE)

}  // namespace imkern::cuda
