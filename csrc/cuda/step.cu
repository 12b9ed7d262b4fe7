// The solvers' update of h. A sum over a sequence takes three launches and no atomics: each row
// leaves its share, a block for each sequence replaces the shares by the result, and rows use it.
#include "cuda/device.cuh"

namespace imkern::cuda {
namespace {

constexpr int kSequenceThreads = 128;

template <class T>
IMKERN_DEVICE Pack<T> slope(const Columns& at, const T* r_row, const T* dh_row,
                            math::Field<T> field) {
  const Pack<T> r = at.load(r_row), dh = at.load(dh_row);
  return generate([&](int i) { return math::slope(r[i], dh[i], field); });
}

// Calls body(row) for this thread's rows of this block's sequence.
template <class Body>
IMKERN_DEVICE void for_own_rows(Sequences sequences, Body body) {
  const int64_t end = sequences.offsets[blockIdx.x + 1];
  for (int64_t row = sequences.offsets[blockIdx.x] + threadIdx.x; row < end; row += blockDim.x)
    body(row);
}

template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    fixed_step_kernel(Matrix<T> hs, Matrix<T> r, Matrix<T> dh, math::Field<T> field, T lr,
                      DualPrecision<T, O> next) {
  const int64_t row = blockIdx.x;
  const Columns at(threadIdx.x, hs.cols);
  const Pack<T> h = at.load(hs[row]), g = slope(at, r[row], dh[row], field);
  at.store(next, row, generate([&](int i) { return h[i] - lr * g[i]; }));
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    polyak_slope_kernel(Matrix<T> r, Matrix<T> dh, math::Field<T> field, Polyak<T> step) {
  const int64_t row = blockIdx.x;
  const Columns at(threadIdx.x, r.cols);
  const Pack<T> g = slope(at, r[row], dh[row], field);
  at.store(step.g[row], g);
  const T share = block_sum(dot(g, g));
  if (threadIdx.x == 0) step.steepness[row] = share;
}

template <class T>
__global__ void __launch_bounds__(kSequenceThreads)
    polyak_size_kernel(Sequences sequences, const T* squares, T lr, Polyak<T> step) {
  T sums[2] = {};
  for_own_rows(sequences,
               [&](int64_t row) { sums[0] += squares[row], sums[1] += step.steepness[row]; });
  block_sums(sums);
  for_own_rows(sequences, [&](int64_t row) {
    step.size[row] = math::polyak_size(sums[0], sums[1], lr);
    step.steepness[row] = sums[1];
  });
}

template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    polyak_update_kernel(Matrix<T> hs, Polyak<T> step, DualPrecision<T, O> next) {
  const int64_t row = blockIdx.x;
  const Columns at(threadIdx.x, hs.cols);
  const Pack<T> h = at.load(hs[row]), g = at.load(step.g[row]);
  const T size = step.size[row];
  at.store(next, row, generate([&](int i) { return h[i] - size * g[i]; }));
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    row_dots_kernel(Matrix<T> c, Matrix<T> g, T* shares) {
  const int64_t row = blockIdx.x;
  const Columns at(threadIdx.x, c.cols);
  const T share = block_sum(dot(at.load(c[row]), at.load(g[row])));
  if (threadIdx.x == 0) shares[row] = share;
}

template <class T>
__global__ void __launch_bounds__(kSequenceThreads)
    polyak_k_kernel(Sequences sequences, Polyak<T> step, T lr, T* k) {
  T sum = 0;
  for_own_rows(sequences, [&](int64_t row) { sum += k[row]; });
  sum = block_sum(sum);
  for_own_rows(sequences, [&](int64_t row) {
    k[row] = math::polyak_k(sum, step.steepness[row], step.size[row], lr);
  });
}

template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    polyak_direction_kernel(Matrix<T> cs, Polyak<T> step, const T* ks, DualPrecision<T, O> v) {
  const int64_t row = blockIdx.x;
  const Columns at(threadIdx.x, cs.cols);
  const Pack<T> c = at.load(cs[row]), g = at.load(step.g[row]);
  const T k = ks[row], steepness = step.steepness[row], size = step.size[row];
  at.store(v, row,
           generate([&](int i) { return math::polyak_direction(c[i], g[i], k, steepness, size); }));
}

}  // namespace

template <class T, class O>
void fixed_step(Queue queue, Matrix<T> h, Matrix<T> r, Matrix<T> dh, math::Field<T> field, T lr,
                DualPrecision<T, O> next) {
  launch_rows(queue, fixed_step_kernel<T, O>, h, h, r, dh, field, lr, next);
}

template <class T, class O>
void polyak_step(Queue queue, Matrix<T> h, Residual<T> residual, Matrix<T> dh, math::Field<T> field,
                 T lr, Sequences sequences, DualPrecision<T, O> next, Polyak<T> step) {
  launch_rows(queue, polyak_slope_kernel<T>, h, residual.r, dh, field, step);
  launch(queue, polyak_size_kernel<T>, sequences.count, 1, kSequenceThreads, sequences,
         residual.squares, lr, step);
  launch_rows(queue, polyak_update_kernel<T, O>, h, h, step, next);
}

template <class T, class O>
void polyak_step_vjp(Queue queue, Polyak<T> step, Matrix<T> c, T lr, Sequences sequences,
                     DualPrecision<T, O> v, T* k) {
  launch_rows(queue, row_dots_kernel<T>, c, c, step.g, k);
  launch(queue, polyak_k_kernel<T>, sequences.count, 1, kSequenceThreads, sequences, step, lr, k);
  launch_rows(queue, polyak_direction_kernel<T, O>, c, c, step, k, v);
}

#define INSTANTIATE(T, O)                                                                \
  template void fixed_step(Queue, Matrix<T>, Matrix<T>, Matrix<T>, math::Field<T>, T,    \
                           DualPrecision<T, O>);                                         \
  template void polyak_step(Queue, Matrix<T>, Residual<T>, Matrix<T>, math::Field<T>, T, \
                            Sequences, DualPrecision<T, O>, Polyak<T>);                  \
  template void polyak_step_vjp(Queue, Polyak<T>, Matrix<T>, T, Sequences, DualPrecision<T, O>, T*);
IMKERN_FOR_PRECISIONS(INSTANTIATE)

}  // namespace imkern::cuda
