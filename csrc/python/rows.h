// The bindings of the row kernels, which the `cpu` and `cuda` back ends share. Each function takes
// the contract's inputs, then the outputs to fill.
//
// Backend::dispatch(operand, body) calls body(Arguments<T, O>) for that tensor's dtype, and
// Backend::run(arguments, kernel, views...) runs the kernel.
#pragma once

#include "python/arguments.h"

namespace imkern::python {

template <class Backend>
void bind_gelu(py::module_& m) {
  m.def("gelu", [](Object z, Object out) {
    Backend::dispatch(
        z, [&](auto a) { Backend::run(a, IMKERN_KERNEL(gelu), a.operand(z), a.operand(out)); });
  });
  m.def("gelu_vjp", [](Object z, Object dm, Object dz) {
    Backend::dispatch(z, [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(gelu_vjp), a.operand(z), a.operand(dm), a.operand(dz));
    });
  });
  m.def("gelu_vjp_tangent", [](Object z, Object dm, Object tz, Object tdm, Object tdz) {
    Backend::dispatch(z, [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(gelu_vjp_tangent), a.operand(z), a.operand(dm), a.operand(tz),
                   a.operand(tdm), a.operand(tdz));
    });
  });
}

template <class Backend>
void bind_rotary(py::module_& m) {
  m.def("rotate", [](Object qkv, Object rotary, Object sign) {
    Backend::dispatch(qkv, [&](auto a) {
      using T = typename decltype(a)::T;
      const Matrix<T> cos = a.state(rotary.attr("cos"), kAny);
      require(cos.cols > 0 && a.cols % (6 * cos.cols) == 0, "an angle for each pair of a head");
      Backend::run(a, IMKERN_KERNEL(rotate), a.operand(qkv),
                   Rotary<T>{cos, a.state(rotary.attr("sin"), cos.cols)}, a.number(sign));
    });
  });
}

template <class Backend>
void bind_norm(py::module_& m) {
  m.def("add_norm", [](Object s, Object norm, Object y, Object normed) {
    Backend::dispatch(s.attr("branch"), [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(add_norm), a.split(s), a.norm(norm), a.dual(y),
                   a.normed(normed));
    });
  });
  m.def("add_norm_vjp", [](Object normed, Object dy, Object norm, Object ds) {
    Backend::dispatch(ds.attr("branch"), [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(add_norm_vjp), a.normed(normed), a.state(dy), a.norm(norm),
                   a.split(ds));
    });
  });
  m.def("add_norm_jvp", [](Object normed, Object ts, Object norm, Object ty, Object tnormed) {
    Backend::dispatch(ts.attr("branch"), [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(add_norm_jvp), a.normed(normed), a.split(ts), a.norm(norm),
                   a.dual(ty), a.normed(tnormed));
    });
  });
  m.def("add_norm_vjp_tangent",
        [](Object normed, Object dy, Object tnormed, Object tdy, Object norm, Object tds) {
          Backend::dispatch(tds.attr("branch"), [&](auto a) {
            Backend::run(a, IMKERN_KERNEL(add_norm_vjp_tangent), a.normed(normed), a.state(dy),
                         a.normed(tnormed), a.state(tdy), a.norm(norm), a.split(tds));
          });
        });
  m.def("residual", [](Object s, Object h, Object x, Object norm, Object field, Object out,
                       Object normed, Object ds) {
    Backend::dispatch(s.attr("branch"), [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(residual), a.split(s), a.state(h), a.state(x), a.norm(norm),
                   a.field(field), a.residual(out), a.normed(normed), a.split(ds));
    });
  });
  m.def("residual_tangent", [](Object normed, Object r, Object ts, Object v, Object k, Object norm,
                               Object field, Object u, Object tnormed, Object tds) {
    Backend::dispatch(ts.attr("branch"), [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(residual_tangent), a.normed(normed), a.state(r), a.split(ts),
                   a.state(v), k.is_none() ? nullptr : a.per_row(k), a.norm(norm), a.field(field),
                   a.state(u), a.normed(tnormed), a.split(tds));
    });
  });
}

template <class Backend>
void bind_pre_norm(py::module_& m) {
  m.def("pre_norm", [](Object skip, Object branch, Object norm, Object y, Object normed) {
    Backend::dispatch(y.attr("branch"), [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(pre_norm), a.split(skip, branch), a.norm(norm), a.split(y),
                   a.normed(normed));
    });
  });
  m.def("pre_norm_vjp", [](Object normed, Object dy, Object norm, Object ds) {
    Backend::dispatch(ds.attr("branch"), [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(pre_norm_vjp), a.normed(normed), a.split(dy), a.norm(norm),
                   a.split(ds));
    });
  });
  m.def("pre_norm_jvp",
        [](Object normed, Object tskip, Object tbranch, Object norm, Object ty, Object tnormed) {
          Backend::dispatch(ty.attr("branch"), [&](auto a) {
            Backend::run(a, IMKERN_KERNEL(pre_norm_jvp), a.normed(normed), a.split(tskip, tbranch),
                         a.norm(norm), a.split(ty), a.normed(tnormed));
          });
        });
  m.def("pre_norm_vjp_tangent",
        [](Object normed, Object dy, Object tnormed, Object tdy, Object norm, Object tds) {
          Backend::dispatch(tds.attr("branch"), [&](auto a) {
            Backend::run(a, IMKERN_KERNEL(pre_norm_vjp_tangent), a.normed(normed), a.operand(dy),
                         a.normed(tnormed), a.split(tdy), a.norm(norm), a.split(tds));
          });
        });
}

template <class Backend>
void bind_residual(py::module_& m) {
  m.def("bare_residual", [](Object y, Object h, Object x, Object field, Object r, Object squares) {
    Backend::dispatch(r.attr("operand"), [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(bare_residual), a.state(y), a.state(h), a.state(x),
                   a.field(field), a.dual(r), a.per_row(squares));
    });
  });
  m.def(
      "bare_residual_tangent", [](Object ty, Object r, Object v, Object k, Object field, Object u) {
        Backend::dispatch(u.attr("operand"), [&](auto a) {
          Backend::run(a, IMKERN_KERNEL(bare_residual_tangent), a.state(ty), a.state(r), a.state(v),
                       k.is_none() ? nullptr : a.per_row(k), a.field(field), a.dual(u));
        });
      });
  m.def("explicit_step", [](Object y, Object x, Object field, Object h) {
    Backend::dispatch(h.attr("operand"), [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(explicit_step), a.state(y), a.state(x), a.field(field),
                   a.dual(h));
    });
  });
}

template <class Backend>
void bind_step(py::module_& m) {
  m.def("fixed_step", [](Object h, Object r, Object dh, Object field, Object lr, Object next) {
    Backend::dispatch(next.attr("operand"), [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(fixed_step), a.state(h), a.state(r), a.state(dh),
                   a.field(field), a.number(lr), a.dual(next));
    });
  });
  m.def("polyak_step", [](Object h, Object residual, Object dh, Object field, Object lr,
                          Object sequences, Object next, Object step) {
    Backend::dispatch(next.attr("operand"), [&](auto a) {
      Backend::run(a, IMKERN_KERNEL(polyak_step), a.state(h), a.residual(residual), a.state(dh),
                   a.field(field), a.number(lr), a.sequences(sequences), a.dual(next),
                   a.polyak(step));
    });
  });
  m.def("polyak_step_vjp",
        [](Object step, Object c, Object lr, Object sequences, Object v, Object k) {
          Backend::dispatch(v.attr("operand"), [&](auto a) {
            Backend::run(a, IMKERN_KERNEL(polyak_step_vjp), a.polyak(step), a.state(c),
                         a.number(lr), a.sequences(sequences), a.dual(v), a.per_row(k));
          });
        });
}

template <class Backend>
void bind_rows(py::module_& m) {
  bind_gelu<Backend>(m);
  bind_rotary<Backend>(m);
  bind_norm<Backend>(m);
  bind_pre_norm<Backend>(m);
  bind_residual<Backend>(m);
  bind_step<Backend>(m);
}

}  // namespace imkern::python
