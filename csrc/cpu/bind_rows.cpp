// The Python module and its row kernels. The rest are files of their own, to compile side by side.
#include "cpu/backend.h"
#include "cpu/gelu.h"
#include "cpu/norm.h"
#include "cpu/rotary.h"
#include "cpu/step.h"
#include "python/rows.h"

namespace imkern::cpu {

void bind_others(pybind11::module_& m);
void bind_products_on_packed_weights(pybind11::module_& m);
void bind_program(pybind11::module_& m);

PYBIND11_MODULE(IMKERN_MODULE, m) {
  python::bind_rows<Backend>(m);
  bind_others(m);
  bind_products_on_packed_weights(m);
  bind_program(m);
}

}  // namespace imkern::cpu
