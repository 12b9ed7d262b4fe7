// The bindings of packed products.
#include <pybind11/stl.h>

#include <random>

#include "cpu/amx.h"
#include "cpu/backend.h"
#include "cpu/packed_attention.h"
#include "cpu/program.h"
#include "cpu/stored.h"
#include "python/buffers.h"

#if defined(IMKERN_EMULATED_AMX)  // names a header of the tests', with an Amx in software
#include IMKERN_EMULATED_AMX
#endif

namespace imkern::cpu {
namespace {

using namespace python;
using Floats = Arguments<float>;

// Of matrices that lie one below the other. numpy has no bf16, so that comes as uint16.
std::vector<StoredRow> stored_rows(Buffers& held, const std::vector<py::buffer>& blocks,
                                   int64_t terms) {
  std::vector<StoredRow> rows;
  for (const py::buffer& block : blocks) {
    const py::buffer_info& info = held.hold(block);
    const size_t type = std::string_view("feH").find(info.format.back());
    require(type != std::string_view::npos && info.format[0] != '>' && info.ndim == 2 &&
                info.shape[1] == terms,
            "matrices of one width, in 16 or 32 bits");
    for (int64_t i = 0; i < info.shape[0]; ++i)
      rows.push_back({StoredRow::Type(type), static_cast<char*>(info.ptr) + i * info.strides[0],
                      info.strides[1]});
  }
  return rows;
}

// Whether a small product is exact, on values that every precision holds.
template <class Tile>
bool multiplies_rightly() {
  constexpr int64_t kRows = 35, kOutputs = 70, kTerms = 150, kColumns = 2 * kBlockColumns;
  const int64_t width = converted_width<Tile>(kTerms);
  std::vector<float> x(kRows * kTerms), w(kOutputs * kTerms), y(kRows * kOutputs);
  std::minstd_rand random;
  for (float& value : x) value = random() % 2;
  for (float& value : w) value = int(random() % 3) - 1;
  std::vector<StoredRow> stored;
  for (int64_t j = 0; j < kOutputs; ++j)
    stored.push_back({StoredRow::kFloat32, (char*)&w[j * kTerms], sizeof(float)});
  std::vector<float> words(PackedShape::of<Tile>(kOutputs, kTerms).size() + kLine);
  std::vector<float> scales(kColumns), totals(kColumns), room((kRows + 2 * kLine) * width);
  const WordRows rows{on_line(room.data()), kRows, width, Tile::kGroup};
  pack_stored<Tile>({1}, stored, kTerms, on_line(words.data()), scales.data(), totals.data());
  convert_rows<Tile>({1}, Matrix<float>{x.data(), kRows, kTerms, kTerms}, rows);
  packed_gemm<Tile>({1}, rows, kTerms,
                    {on_line(words.data()), nullptr, scales.data(), totals.data()},
                    {Matrix<float>{y.data(), kRows, kOutputs, kOutputs}});
  for (size_t at = 0; at < y.size(); ++at) {
    const float exact = dot(&x[at / kOutputs * kTerms], &w[at % kOutputs * kTerms], kTerms);
    if (!(std::abs(y[at] - exact) <= 1e-3)) return false;
  }
  return true;
}

// A submodule for each kind of instruction. Words are viewed as fp32, whatever they hold.
template <class Tile>
void bind_packed(py::module_& parent, const char* name) {
  constexpr bool kBytes = std::is_integral_v<typename Tile::Sum>;
  constexpr bool kNativeFloats = !kBytes && Tile::kParts == 1;
  py::module_ m = parent.def_submodule(name);
  m.attr("block_columns") = kBlockColumns, m.attr("group") = Tile::kGroup;
  m.def("converted_width", [](uint32_t terms) { return converted_width<Tile>(terms); });
  const auto size = [](uint32_t outputs, uint32_t terms) {
    require(outputs > 0 && terms > 0, "a product with at least one term");
    return PackedShape::of<Tile>(outputs, terms).size();
  };
  m.def("size", size).def("multiplies_rightly", multiplies_rightly<Tile>);
  m.def("pack_stored",
        [=](const std::vector<py::buffer>& blocks, uint32_t terms, uint16_t threads,
            const py::buffer& words, const py::buffer& scales, const py::buffer& totals) {
          Buffers held;
          const std::vector<StoredRow> rows = stored_rows(held, blocks, terms);
          const auto room = [&](const py::buffer& array, int64_t least) {
            return held.contiguous<float>(array, least).data;
          };
          float *const to = room(words, size(rows.size(), terms)),
                       *const factors = room(scales, kBytes * rows.size()),
                       *const sums = room(totals, kBytes * rows.size());
          const py::gil_scoped_release unlocked;
          pack_stored<Tile>({threads}, rows, terms, to, factors, sums);
        });
  // A live `weight` is [outputs, terms], or the transpose of that.
  if constexpr (!kBytes)
    m.def("pack", [=](Object weight, bool transposed, Object out) {
      const Floats a(weight);
      const auto pack = [&](auto given) {
        const auto from = transposed ? given.transposed() : given;
        float* const to = a.view<float>(out, 1, size(from.rows, from.cols)).data;
        Backend::run(
            a, [](auto... all) { pack_weight<Tile>(all...); }, from, to);
      };
      if constexpr (Tile::kTerms == 2)
        if (has_dtype<BFloat16>(weight)) return pack(a.view<BFloat16>(weight, kAny, kAny));
      pack(a.view<float>(weight, kAny, kAny));
    });
  // out = scale * x wᵀ + bias + skip, or with xᵀ. `activated` gets its GELU. `scratch` takes the
  // converted rows, which fp32 needs only for xᵀ.
  m.def("gemm", [=](Object x, bool transposed, Object scratch, Object words, Object bias,
                    Object scales, Object totals, float scale, Object skip, Object activated,
                    Object out) {
    const Floats a(out);
    const Matrix<float> left =
        transposed ? a.view<float>(x, kAny, a.rows).transposed() : a.state(x, kAny);
    require((kNativeFloats || !transposed) && (!kBytes || scale == 1), "a plain int8 product");
    const auto columns = [&](Object tensor, bool needed) -> const float* {
      return needed ? a.view<float>(tensor, 1, round_up(a.cols, kBlockColumns)).data : nullptr;
    };
    const PackedWeight w{a.view<float>(words, 1, size(a.cols, left.cols)).data,
                         columns(bias, !bias.is_none()), columns(scales, kBytes),
                         columns(totals, kBytes)};
    const bool converts = Tile::kTerms > 1 || transposed;
    WordRows rows{left.data, a.rows, left.row_stride};
    if (const int64_t width = converted_width<Tile>(left.cols); converts)
      rows = {a.view<float>(scratch, 1, round_up(a.rows, Tile::kGroup) * width).data, a.rows, width,
              Tile::kGroup};
    const Results to{a.state(out), {a.optional(skip), a.optional(activated)}, false, scale};
    Backend::run(a, [&](Threads threads) {
      if constexpr (kNativeFloats)
        if (transposed) convert_matrix<Tile>(threads, left, rows);
      if (converts && !transposed) convert_rows<Tile>(threads, left, rows);
      packed_gemm<Tile>(threads, rows, left.cols, w, to);
    });
  });
  step_kernels()[std::string("convert ") + name] = [](Threads threads, Operand a) {
    convert_rows<Tile>(threads, a["x"].activations(), a["y"].words<Tile>());
  };
  step_kernels()[std::string("product ") + name] = [](Threads threads, Operand a) {
    const Operand w = a["matrix"];
    const float* const bias = w["bias"];
    packed_gemm<Tile>(
        threads, a["x"].words<Tile>(), a["x"].width(),
        {w["words"], a["bias"].number() ? bias : nullptr, w["scales"], w["totals"]},
        {a["y"].activations(), {a["skip"], a["activated"]}, a["approximate_gelu"].number() != 0});
  };
  if constexpr (kNativeFloats) {
    if constexpr (Tile::kTerms > 1) rounding_products()[name] = gemm_on_tiles<Tile>;
    step_kernels()[std::string("attention ") + name] = [](Threads threads, Operand a) {
      const Activations qkv = a["qkv"].activations();
      const Heads heads = a["heads"];
      const Operand r = a["heads"]["relative"];
      const Relative<float> relative{float(r["scale"].number()),
                                     r["buckets"],
                                     r["bias"],
                                     r["keys"],
                                     r["queries"],
                                     r["places"]};
      if (r.is_given() && !threads.team)  // as a program is made
        require(relative.is_sound(PackedHead<Tile>::words(qkv.cols / 3 / heads.number)),
                "an entry for each bucket");
      packed_attention<Tile>(threads, qkv, heads, relative, a["out"]["context"].activations());
    };
  }
}

void bind_instructions(py::module_ m) {
  bind_packed<VectorTile<FmaDot>>(m, "fp32");
  bind_packed<VectorTile<WideningDot>>(m, "portable_bf16");
  bind_packed<VectorTile<PortableByteDot>>(m, "portable_int8");
#if defined(__aarch64__)
  bind_packed<VectorTile<ArmDot>>(m, "dot");
#endif
#if defined(__AVX2__)
  bind_packed<VectorTile<PairsDot>>(m, "avx2");
#endif
#if defined(IMKERN_NEW_INSTRUCTIONS)
  bind_packed<VectorTile<VnniDot>>(m, kVectorBytes == 64 ? "avx512_vnni" : "avx_vnni");
#endif
#if defined(IMKERN_NEW_INSTRUCTIONS) && defined(__AVX512BW__)
  bind_packed<VectorTile<Bf16Dot>>(m, "avx512_bf16");
#endif
#if defined(IMKERN_EMULATED_AMX) || defined(IMKERN_AMX)
#if defined(IMKERN_EMULATED_AMX)
  using Amx = EmulatedAmx;
#endif
  m.def("enable_amx", Amx::enable);
  bind_packed<AmxTile<ByteWords<255>, int32_t, Amx>>(m, "amx_int8");
  bind_packed<AmxTile<Bf16Words, float, Amx>>(m, "amx_bf16");
#endif
}

}  // namespace

void bind_products_on_packed_weights(pybind11::module_& m) {
  bind_instructions(m.def_submodule("packed"));
}

}  // namespace imkern::cpu
