// y = LayerNorm(skip + dropout(branch)) in its four forms, and the two that turn a pass around.
// A block holds one row in registers, so each element is read once and written once.
#include "cuda/device.cuh"
#include "math/dropout.h"
#include "math/norm.h"

namespace imkern::cuda {
namespace {

// Columns past the row's end load as 0. Every mean is over such a value, or a product with one.
template <class T>
class NormRow {
 public:
  const int64_t row;
  const Columns at;

  IMKERN_DEVICE NormRow(const Norm<T>& norm, int64_t width)
      : row(blockIdx.x),
        at(threadIdx.x, width),
        weight_(at.load(norm.weight)),
        width_(width),
        scale_(norm.dropout.scale) {
    if (!norm.dropout.seed) return;
    const uint32_t key = math::row_key(*norm.dropout.seed, norm.dropout.site, row);
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      dropped_ |= !math::is_kept(key, uint32_t(at.first + i), norm.dropout.threshold) << i;
  }

  IMKERN_DEVICE NormRow(const Norm<T>& norm, const Normed<T>& normed)
      : NormRow(norm, normed.unit.cols) {
    unit_ = at.load(normed.unit[row]);
    rstd_ = normed.rstd[row];
  }

  // Writes the row of `normed`, and returns y.
  template <class O>
  IMKERN_DEVICE Pack<T> forward(const Split<T, O>& s, const Norm<T>& norm,
                                const Normed<T>& normed) {
    const Pack<T> total = join(s), bias = at.load(norm.bias);
    const T centre = block_sum(sum(total)) / width_;
    const Pack<T> centred =
        generate([&](int i) { return i < at.count ? total[i] - centre : T(0); });
    rstd_ = 1 / sqrt(block_sum(dot(centred, centred)) / width_ + norm.eps);
    unit_ = generate([&](int i) { return centred[i] * rstd_; });
    save(normed, unit_, rstd_);
    return generate([&](int i) { return unit_[i] * weight_[i] + bias[i]; });
  }

  // Also sums `extra` over the block, which saves its own pair of barriers.
  template <class O>
  IMKERN_DEVICE T vjp(const Pack<T>& dy, const Split<T, O>& ds, T extra = 0) const {
    const Pack<T> dunit = weighted(dy);
    T sums[] = {sum(dunit), dot(dunit, unit_), extra};
    block_sums(sums);
    split(ds, project(dunit, moments(sums)));
    return sums[2];
  }

  // Writes the row of `tnormed`, keeps it for `vjp_tangent`, and returns ty.
  template <class O>
  IMKERN_DEVICE Pack<T> jvp(const Split<T, O>& ts, const Normed<T>& tnormed) {
    const Pack<T> ttotal = join(ts);
    T sums[] = {sum(ttotal), dot(ttotal, unit_)};
    block_sums(sums);
    tunit_ = project(ttotal, moments(sums));
    tlog_rstd_ = math::log_rstd_tangent(rstd_, moments(sums));
    save(tnormed, tunit_, tlog_rstd_);
    return weighted(tunit_);
  }

  IMKERN_DEVICE void load_tangents(const Normed<T>& tnormed) {
    tunit_ = at.load(tnormed.unit[row]);
    tlog_rstd_ = tnormed.rstd[row];
  }

  template <class O>
  IMKERN_DEVICE void vjp_tangent(const Pack<T>& dy, const Pack<T>& tdy,
                                 const Split<T, O>& tds) const {
    const Pack<T> dunit = weighted(dy), tdunit = weighted(tdy);
    const Pack<T> w =
        generate([&](int i) { return math::stretched(dunit[i], tdunit[i], tlog_rstd_); });
    T sums[] = {sum(w), dot(w, unit_), dot(dunit, unit_), dot(dunit, tunit_)};
    block_sums(sums);
    const Pack<T> linear = project(w, moments(sums));
    split(tds, generate([&](int i) {
            return linear[i] +
                   math::bend(unit_[i], tunit_[i], rstd_, sums[2] / width_, sums[3] / width_);
          }));
  }

 private:
  IMKERN_DEVICE static T sum(const Pack<T>& w) {
    return dot(w, generate([](int) { return T(1); }));
  }
  IMKERN_DEVICE math::Moments<T> moments(const T* sums) const {
    return {sums[0] / width_, sums[1] / width_};
  }
  IMKERN_DEVICE Pack<T> weighted(const Pack<T>& w) const {
    return generate([&](int i) { return weight_[i] * w[i]; });
  }
  IMKERN_DEVICE Pack<T> project(const Pack<T>& w, math::Moments<T> of_w) const {
    return generate([&](int i) { return math::project(w[i], unit_[i], rstd_, of_w); });
  }
  IMKERN_DEVICE Pack<T> drop(const Pack<T>& w) const {
    return generate([&](int i) { return w[i] * (dropped_ >> i & 1 ? T(0) : scale_); });
  }
  template <class O>
  IMKERN_DEVICE Pack<T> join(const Split<T, O>& s) const {
    const Pack<T> skip = at.load(s.skip[row]), branch = drop(at.load(s.branch[row]));
    return generate([&](int i) { return skip[i] + branch[i]; });
  }
  template <class O>
  IMKERN_DEVICE void split(const Split<T, O>& ds, const Pack<T>& w) const {
    at.store(ds.skip[row], w);
    at.store(ds.branch[row], drop(w));
  }
  IMKERN_DEVICE void save(const Normed<T>& normed, const Pack<T>& unit, T rstd) const {
    at.store(normed.unit[row], unit);
    if (threadIdx.x == 0) normed.rstd[row] = rstd;
  }

  const Pack<T> weight_;
  const T width_, scale_;
  uint32_t dropped_ = 0;  // a bit for each element
  Pack<T> unit_, tunit_;
  T rstd_, tlog_rstd_;
};

template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    add_norm_kernel(Split<T, O> s, Norm<T> norm, DualPrecision<T, O> y, Normed<T> normed) {
  NormRow<T> n(norm, s.skip.cols);
  n.at.store(y, n.row, n.forward(s, norm, normed));
}

template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    add_norm_vjp_kernel(Normed<T> normed, Matrix<T> dy, Norm<T> norm, Split<T, O> ds) {
  const NormRow<T> n(norm, normed);
  n.vjp(n.at.load(dy[n.row]), ds);
}

template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    add_norm_jvp_kernel(Normed<T> normed, Split<T, O> ts, Norm<T> norm, DualPrecision<T, O> ty,
                        Normed<T> tnormed) {
  NormRow<T> n(norm, normed);
  n.at.store(ty, n.row, n.jvp(ts, tnormed));
}

template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    add_norm_vjp_tangent_kernel(Normed<T> normed, Matrix<T> dy, Normed<T> tnormed, Matrix<T> tdy,
                                Norm<T> norm, Split<T, O> tds) {
  NormRow<T> n(norm, normed);
  n.load_tangents(tnormed);
  n.vjp_tangent(n.at.load(dy[n.row]), n.at.load(tdy[n.row]), tds);
}

// r = h - x - f(h), its squared norm for each row, and the norm's VJP of r.
template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    residual_kernel(Split<T, O> s, Matrix<T> hs, Matrix<T> xs, Norm<T> norm, math::Field<T> field,
                    Residual<T> out, Normed<T> normed, Split<T, O> ds) {
  NormRow<T> n(norm, hs.cols);
  // Loaded before the first barrier, so that all of the row's loads are in flight together.
  const Pack<T> h = n.at.load(hs[n.row]), x = n.at.load(xs[n.row]);
  const Pack<T> y = n.forward(s, norm, normed);
  const Pack<T> r =
      generate([&](int i) { return math::minus_field(h[i] - x[i], y[i], h[i], field); });
  n.at.store(out.r[n.row], r);
  const T squares = n.vjp(r, ds, dot(r, r));
  if (threadIdx.x == 0) out.squares[n.row] = squares;
}

// u = v - J v + k r, and the tangent along it of the norm's VJP of r. A null k is 0.
template <class T, class O>
__global__ void __launch_bounds__(kMaxThreads)
    residual_tangent_kernel(Normed<T> normed, Matrix<T> rs, Split<T, O> ts, Matrix<T> vs,
                            const T* ks, Norm<T> norm, math::Field<T> field, Matrix<T> us,
                            Normed<T> tnormed, Split<T, O> tds) {
  NormRow<T> n(norm, normed);
  const Pack<T> r = n.at.load(rs[n.row]), v = n.at.load(vs[n.row]);
  const T k = ks ? ks[n.row] : T(0);
  const Pack<T> ty = n.jvp(ts, tnormed);
  const Pack<T> u =
      generate([&](int i) { return math::minus_field(v[i] + k * r[i], ty[i], v[i], field); });
  n.at.store(us[n.row], u);
  n.vjp_tangent(r, u, tds);
}

}  // namespace

template <class T, class O>
void add_norm(Queue queue, Split<T, O> s, Norm<T> norm, DualPrecision<T, O> y, Normed<T> normed) {
  launch_rows(queue, add_norm_kernel<T, O>, s.skip, s, norm, y, normed);
}

template <class T, class O>
void add_norm_vjp(Queue queue, Normed<T> normed, Matrix<T> dy, Norm<T> norm, Split<T, O> ds) {
  launch_rows(queue, add_norm_vjp_kernel<T, O>, dy, normed, dy, norm, ds);
}

template <class T, class O>
void add_norm_jvp(Queue queue, Normed<T> normed, Split<T, O> ts, Norm<T> norm,
                  DualPrecision<T, O> ty, Normed<T> tnormed) {
  launch_rows(queue, add_norm_jvp_kernel<T, O>, ts.skip, normed, ts, norm, ty, tnormed);
}

template <class T, class O>
void add_norm_vjp_tangent(Queue queue, Normed<T> normed, Matrix<T> dy, Normed<T> tnormed,
                          Matrix<T> tdy, Norm<T> norm, Split<T, O> tds) {
  launch_rows(queue, add_norm_vjp_tangent_kernel<T, O>, dy, normed, dy, tnormed, tdy, norm, tds);
}

template <class T, class O>
void residual(Queue queue, Split<T, O> s, Matrix<T> h, Matrix<T> x, Norm<T> norm,
              math::Field<T> field, Residual<T> out, Normed<T> normed, Split<T, O> ds) {
  launch_rows(queue, residual_kernel<T, O>, h, s, h, x, norm, field, out, normed, ds);
}

template <class T, class O>
void residual_tangent(Queue queue, Normed<T> normed, Matrix<T> r, Split<T, O> ts, Matrix<T> v,
                      const T* k, Norm<T> norm, math::Field<T> field, Matrix<T> u,
                      Normed<T> tnormed, Split<T, O> tds) {
  launch_rows(queue, residual_tangent_kernel<T, O>, r, normed, r, ts, v, k, norm, field, u, tnormed,
              tds);
}

#define INSTANTIATE(T, O)                                                                        \
  template void add_norm(Queue, Split<T, O>, Norm<T>, DualPrecision<T, O>, Normed<T>);           \
  template void add_norm_vjp(Queue, Normed<T>, Matrix<T>, Norm<T>, Split<T, O>);                 \
  template void add_norm_jvp(Queue, Normed<T>, Split<T, O>, Norm<T>, DualPrecision<T, O>,        \
                             Normed<T>);                                                         \
  template void add_norm_vjp_tangent(Queue, Normed<T>, Matrix<T>, Normed<T>, Matrix<T>, Norm<T>, \
                                     Split<T, O>);                                               \
  template void residual(Queue, Split<T, O>, Matrix<T>, Matrix<T>, Norm<T>, math::Field<T>,      \
                         Residual<T>, Normed<T>, Split<T, O>);                                   \
  template void residual_tangent(Queue, Normed<T>, Matrix<T>, Split<T, O>, Matrix<T>, const T*,  \
                                 Norm<T>, math::Field<T>, Matrix<T>, Normed<T>, Split<T, O>);
IMKERN_FOR_PRECISIONS(INSTANTIATE)

}  // namespace imkern::cuda
