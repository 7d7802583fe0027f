// The Python module `_cpu`. Each function starts with the index of a path in `PATHS` and a thread count.
#include "binding.h"
// Python.h must come first.
#include <string>

#include "paths.h"
#include "runtime.h"
#include "stamp.h"

namespace dynquant {
namespace {

template <auto kKernel, typename... Args>
const char* run(int path, int threads, const Args&... args) {
  const Path* chosen = runnable_path(path);
  if (!chosen) return "this processor lacks the instruction set";
  (chosen->kernels->*kKernel)(threads, args...);
  return nullptr;
}

const char* dequantize(int path, int threads, Weight w, const int64_t* indices, int64_t start, int64_t count,
                       void* out, Dtype dtype) {
  const int64_t rows = int64_t(w.experts) * w.n;
  bool inside = indices || (start >= 0 && start + count <= rows);
  for (int64_t i = 0; indices && i < count; ++i) inside &= indices[i] >= 0 && indices[i] < rows;
  if (!inside) return "a row is out of range";
  return run<&Kernels::dequantize>(path, threads, w, indices, start, count, out, dtype);
}

const char* fit(int path, int threads, Weight layout, const float* values, const float* importance,
                int64_t importance_stride, const float* row_scale, const float* starts, int count, int rounds,
                bool integer_centre, uint32_t* codes, uint8_t* groups, float* errors) {
  return run<&Kernels::fit>(path, threads, layout, values, importance, importance_stride, row_scale,
                            Search{starts, count, rounds, integer_centre}, codes, groups, errors);
}

const char* matmul(int path, int threads, Weight w, const void* x, int64_t rows, const void* bias, void* out,
                   Dtype dtype) {
  return run<&Kernels::matmul>(path, threads, w, Product{x, bias, out, dtype, rows, nullptr, 1});
}

const char* matmul_transposed(int path, int threads, Weight w, const void* grad, int64_t tokens, void* out,
                              Dtype dtype) {
  if (!w.groups || w.perm || w.experts != 1)
    return "the weight must be one affine matrix without a permutation";
  return run<&Kernels::matmul_transposed>(path, threads, w, grad, tokens, out, dtype);
}

const char* expert_matmul(int path, int threads, Weight w, const void* x, int64_t tokens,
                          const int64_t* experts, int64_t slots, void* out, Dtype dtype) {
  return run<&Kernels::matmul>(path, threads, w,
                               Product{x, nullptr, out, dtype, tokens * slots, experts, slots});
}

const char* run_step(int path, int threads, const Operation* operations, int64_t count, int index) {
  return run<&Kernels::run_step>(path, threads, operations, count, index);
}

const char* search_trellis(int path, int threads, const float* aim, const int32_t* previous, int64_t rows,
                           int columns, int bits, int keep, int32_t* out) {
  return run<&Kernels::search_trellis>(path, threads, aim, previous, rows, columns, bits, keep, out);
}

PyMethodDef methods[] = {method<matmul>("matmul"),
                         method<matmul_transposed>("matmul_transposed"),
                         method<expert_matmul>("expert_matmul"),
                         method<dequantize>("dequantize"),
                         method<fit>("fit"),
                         method<run_step>("run_step"),
                         method<search_trellis>("search_trellis"),
                         {}};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_cpu", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace dynquant

PyMODINIT_FUNC PyInit__cpu() {
  using namespace dynquant;
  std::string names;
  for (int index = 0; const Path* path = runnable_path(index); ++index) (names += path->name) += ' ';
  PyObject* module = create_module(&definition, kBuildStamp);
  if (module && (PyModule_AddStringConstant(module, "PATHS", names.c_str()) < 0 ||
                 PyModule_AddIntConstant(module, "SHARES_OPENMP", shares_openmp()) < 0)) {
    Py_CLEAR(module);
  }
  return module;
}
