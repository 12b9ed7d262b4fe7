// The row kernels of inference alone. imkern/on_torch/kernels/triton/inference.py says what they
// leave out.
#include "cuda/inference_row.cuh"

namespace imkern::cuda {
namespace {

template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    inference_norm_kernel(Deferred<T, O> y, Matrix<O> unit, T* rstd, Matrix<T> totals,
                          Either<T, O> out) {
  take_turn();
  stored_norm(y, unit, rstd, totals, out);
}

template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    inference_norm_vjp_kernel(Matrix<O> unit, const T* rstd, Matrix<O> dy, Matrix<O> dtotal,
                              Norm<T> norm, Matrix<O> ds) {
  take_turn();
  const NormRow<T> n(norm, unit, rstd);
  T unused = 0;
  n.at.store(ds[n.row], plus(n.at, n.pull(n.at.load(dy[n.row]), unused), dtotal));
}

// r = h - x - f(h) and its squared norm for each row. With ds, the last norm's VJP of r too.
template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    inference_residual_kernel(Deferred<T, O> y, Matrix<T> hs, Either<T, O> xs, math::Field<T> field,
                              Matrix<O> rs, T* squares, Matrix<O> ds) {
  take_turn();
  const int64_t row = blockIdx.x;
  const Columns at(threadIdx.x, y.width);
  const Pack<T> h = at.load(hs[row]), x = load(at, xs), skip = add_norm(load(at, y.skip), y.first);
  T share;
  const auto residual = [&](const Pack<T>& out) {
    const Pack<T> r =
        generate([&](int i) { return math::minus_field(h[i] - x[i], out[i], h[i], field); });
    at.store(rs[row], r);
    share = dot(r, r);
    return r;
  };
  if (ds.data) {
    NormRow<T> n(y.last.norm, y.width);
    const Pack<T> r = residual(n.normalise(plus(at, skip, y.last.branch), y.last.norm));
    at.store(ds[row], n.pull(r, share));
  } else {
    residual(skip);
    share = block_sum(share);
  }
  if (threadIdx.x == 0) squares[row] = share;
}

template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    inference_explicit_step_kernel(Deferred<T, O> ys, Either<T, O> xs, math::Field<T> field,
                                   Either<T, O> h) {
  take_turn();
  const Columns at(threadIdx.x, ys.width);
  const Pack<T> x = load(at, xs), y = add_norm(add_norm(load(at, ys.skip), ys.first), ys.last);
  store(at, h, generate([&](int i) { return math::plus_field(y[i], x[i], field); }));
}

template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    inference_slope_kernel(Matrix<O> rs, Matrix<O> dhs, math::Field<T> field, Matrix<O> gs,
                           T* shares) {
  take_turn();
  const int64_t row = blockIdx.x;
  const Columns at(threadIdx.x, rs.cols);
  const Pack<T> r = at.load(rs[row]), dh = at.load(dhs[row]);
  const Pack<T> g = generate([&](int i) { return math::slope(r[i], dh[i], field); });
  at.store(gs[row], g);
  const T share = block_sum(dot(g, g));
  if (threadIdx.x == 0) shares[row] = share;
}

// h - η g, given each sequence's ‖r‖² and ‖g‖². Without them, η is lr.
template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    inference_update_kernel(Matrix<T> hs, Matrix<O> gs, const T* squares, const T* steepness,
                            const int64_t* owner, T lr, Either<T, O> next) {
  take_turn();
  const int64_t row = blockIdx.x;
  const Columns at(threadIdx.x, hs.cols);
  const Pack<T> h = at.load(hs[row]), g = at.load(gs[row]);
  const T size = owner ? math::polyak_size(squares[owner[row]], steepness[owner[row]], lr) : lr;
  store(at, next, generate([&](int i) { return h[i] - size * g[i]; }));
}

}  // namespace

template <class T, class O>
void Inference<T, O>::norm(Queue queue, Deferred<T, O> y, Matrix<O> unit, T* rstd, Matrix<T> total,
                           Either<T, O> out) {
  launch_rows(early(queue), inference_norm_kernel<T, O>, shape_of(y), y, unit, rstd, total, out);
}

template <class T, class O>
void Inference<T, O>::norm_vjp(Queue queue, Matrix<O> unit, const T* rstd, Matrix<O> dy,
                               Matrix<O> dtotal, Norm<T> norm, Matrix<O> ds) {
  launch_rows(early(queue), inference_norm_vjp_kernel<T, O>, dy, unit, rstd, dy, dtotal, norm, ds);
}

template <class T, class O>
void Inference<T, O>::residual(Queue queue, Deferred<T, O> y, Matrix<T> h, Either<T, O> x,
                               math::Field<T> field, Matrix<O> r, T* squares, Matrix<O> ds) {
  launch_rows(early(queue), inference_residual_kernel<T, O>, h, y, h, x, field, r, squares, ds);
}

template <class T, class O>
void Inference<T, O>::explicit_step(Queue queue, Deferred<T, O> y, Either<T, O> x,
                                    math::Field<T> field, Either<T, O> h) {
  launch_rows(early(queue), inference_explicit_step_kernel<T, O>, shape_of(y), y, x, field, h);
}

template <class T, class O>
void Inference<T, O>::slope(Queue queue, Matrix<O> r, Matrix<O> dh, math::Field<T> field,
                            Matrix<O> g, T* shares) {
  launch_rows(early(queue), inference_slope_kernel<T, O>, r, r, dh, field, g, shares);
}

template <class T, class O>
void Inference<T, O>::update(Queue queue, Matrix<T> h, Matrix<O> g, const T* squares,
                             const T* steepness, const int64_t* owner, T lr, Either<T, O> next) {
  launch_rows(early(queue), inference_update_kernel<T, O>, h, h, g, squares, steepness, owner, lr,
              next);
}

#define INSTANTIATE(T, O) template struct Inference<T, O>;
IMKERN_FOR_PRECISIONS(INSTANTIATE)

}  // namespace imkern::cuda
