// The bindings of inference.cu and quantize.cu. Each takes first a tensor in the operands' dtype.
#pragma once

#include "cuda/kernels.h"
#include "python/arguments.h"

namespace imkern::cuda {

template <class T, class O>
struct InferenceArguments : python::Arguments<T, O> {
  using Object = python::Object;
  using Base = python::Arguments<T, O>;

  explicit InferenceArguments(const Base& base) : Base(base) {}

  Matrix<O> maybe(Object tensor) const { return Base::template optional<O>(tensor); }

  Either<T, O> either(Object tensor) const {
    if (python::has_dtype<T>(tensor)) return {Base::state(tensor), {}};
    return {{}, Base::operand(tensor)};
  }

  Either<T, O> both(Object dual) const {
    const python::py::object state = dual.attr("state"), operand = dual.attr("operand");
    return {Base::state(state), operand.is(state) ? Matrix<O>{} : Base::operand(operand)};
  }

  // From a tensor, or from one or two levels of (skip, branch, norm).
  Deferred<T, O> deferred(python::py::object y) const {
    Deferred<T, O> found{Base::rows, Base::cols, {}, {}, {}};
    for (Sublayer<T, O>* sublayer : {&found.last, &found.first}) {
      if (!python::py::isinstance<python::py::tuple>(y)) break;
      const python::py::tuple terms = y;
      *sublayer = {maybe(terms[1]), Base::norm(terms[2])};
      y = terms[0];
    }
    found.skip = either(y);
    return found;
  }
};

template <class Backend>
void bind_inference(python::py::module_& m) {
  using python::kAny, python::Object;
  static constexpr auto with = [](Object operand, auto body) {
    Backend::dispatch(operand, [&](auto a) {
      using T = typename decltype(a)::T;
      using O = typename decltype(a)::O;
      body(InferenceArguments<T, O>(a), Inference<T, O>());
    });
  };
  m.def("inference_norm", [](Object operand, Object y, Object unit, Object rstd, Object total,
                             Object out) {
    with(operand, [&](auto a, auto kernels) {
      Backend::run(a, kernels.norm, a.deferred(y), a.maybe(unit),
                   unit.is_none() ? nullptr : a.per_row(rstd), a.optional(total), a.either(out));
    });
  });
  m.def("inference_quantize",
        [](Object operand, Object y, Object origin, Object factors, int group, Object unit,
           Object rstd, Object total, Object out, Object words, Object scales) {
          with(operand, [&](auto a, auto) {
            using T = typename decltype(a)::T;
            using O = typename decltype(a)::O;
            python::require(group == 64 || group == 128 || group == 256, "a group of 64 to 256");
            const int64_t padded = ceil_div(a.cols, group) * group;
            const Quantized to{a.template view<int64_t>(words, a.rows, padded / kPack),
                               a.template view<float>(scales, 1, a.rows).data};
            Backend::run(a, quantize<T, O>, a.deferred(y), a.maybe(origin),
                         a.template view<float>(factors, 1, a.cols).data, group, a.maybe(unit),
                         unit.is_none() ? nullptr : a.per_row(rstd), a.optional(total),
                         out.is_none() ? Either<T, O>{} : a.either(out), to);
          });
        });
  m.def("inference_norm_vjp",
        [](Object unit, Object rstd, Object dy, Object dtotal, Object norm, Object ds) {
          with(unit, [&](auto a, auto kernels) {
            Backend::run(a, kernels.norm_vjp, a.operand(unit), a.per_row(rstd), a.operand(dy),
                         a.maybe(dtotal), a.norm(norm), a.operand(ds));
          });
        });
  m.def("inference_residual", [](Object r, Object squares, Object y, Object h, Object x,
                                 Object field, Object ds) {
    with(r, [&](auto a, auto kernels) {
      const auto terms = a.deferred(y);
      python::require(ds.is_none() == !terms.last.norm.weight, "a cotangent for a last norm alone");
      Backend::run(a, kernels.residual, terms, a.state(h), a.either(x), a.field(field),
                   a.operand(r), a.per_row(squares), a.maybe(ds));
    });
  });
  m.def("inference_explicit_step", [](Object operand, Object y, Object x, Object field, Object h) {
    with(operand, [&](auto a, auto kernels) {
      Backend::run(a, kernels.explicit_step, a.deferred(y), a.either(x), a.field(field), a.both(h));
    });
  });
  m.def("inference_slope", [](Object r, Object dh, Object field, Object g, Object shares) {
    with(r, [&](auto a, auto kernels) {
      Backend::run(a, kernels.slope, a.operand(r), a.operand(dh), a.field(field), a.operand(g),
                   a.per_row(shares));
    });
  });
  m.def("inference_update", [](Object g, Object h, Object squares, Object steepness, Object owner,
                               Object lr, Object next) {
    with(g, [&](auto a, auto kernels) {
      using T = typename decltype(a)::T;
      Matrix<T> above{}, below{};
      Matrix<int64_t> owners{};
      if (!owner.is_none()) {
        above = a.template view<T>(squares, 1, kAny);
        below = a.template view<T>(steepness, 1, above.cols);
        owners = a.template view<int64_t>(owner, 1, a.rows);
      }
      Backend::run(a, kernels.update, a.state(h), a.operand(g), above.data, below.data, owners.data,
                   a.number(lr), a.both(next));
    });
  });
}

}  // namespace imkern::cuda
