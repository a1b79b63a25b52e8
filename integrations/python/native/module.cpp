// The native half of the package. It checks and passes on; the Python half allocates and documents.
#include "module.h"

#include <algorithm>

#include "call.h"

namespace kvattn::python {
namespace {

void translate(const std::exception_ptr& thrown, void* cache_full) {
  try {
    std::rethrow_exception(thrown);
  } catch (const kva::Error& error) {
    PyObject* type = PyExc_RuntimeError;
    if (error.status() == KVA_INVALID_ARGUMENT || error.status() == KVA_UNSUPPORTED)
      type = PyExc_ValueError;
    if (error.status() == KVA_OUT_OF_MEMORY) type = PyExc_MemoryError;
    if (error.status() == KVA_CACHE_FULL) type = static_cast<PyObject*>(cache_full);
    PyErr_SetString(type, error.what());
  }
}

void add_errors(nb::module_& module) {
  PyObject* cache_full =
      PyErr_NewExceptionWithDoc("kvattn.CacheFullError", "An append would pass a cache's capacity.",
                                PyExc_ValueError, nullptr);
  if (cache_full == nullptr) throw nb::python_error();
  module.attr("CacheFullError") = nb::handle(cache_full);
  nb::register_exception_translator(translate, cache_full);
}

nb::tuple describe(kva_format number) {
  const kva_format_info info = kva::describe(number);
  return nb::make_tuple(info.name, info.block_values, info.block_bytes, info.rotation_values,
                        info.header_bytes);
}

void add_formats(nb::module_& module) {
  module.def("formats", [] {
    nb::list all;
    for (const kva_format number : kva::cache_formats()) all.append(describe(number));
    return all;
  });
  module.def(
      "format_name", [](nb::handle name) { return kva::describe(format("format", name)).name; },
      any());
  module.def(
      "row_bytes",
      [](nb::handle name, nb::handle size) {
        return kva::row_bytes(format("format", name), integer("size", size));
      },
      any(), any());
}

}  // namespace
}  // namespace kvattn::python

NB_MODULE(_native, module) {
  using namespace kvattn::python;
  module.attr("version") = kva_version();
  find_main_thread();
  allow_exit_during_calls();
  add_errors(module);
  add_formats(module);
  add_operations(module);
  add_cache(module);
  module.def("get_num_threads", threads, "How many threads a call on the CPU uses.");
  module.def(
      "set_num_threads",
      [](nb::handle count) {
        const int64_t given = integer("threads", count);
        set_threads(static_cast<int32_t>(std::clamp<int64_t>(given, INT32_MIN, INT32_MAX)));
      },
      any(), "For the CPU. The default, 0, follows OpenMP and so torch.set_num_threads.");
}
