#include "array.h"

#include <algorithm>
#include <utility>

namespace kvattn::python {
namespace {

using nb::dlpack::dtype_code;

constexpr int32_t kPinnedForCuda = 3;
constexpr int32_t kPinnedForRocm = 11;

constexpr nb::dlpack::dtype scalar(dtype_code code, uint8_t bits) {
  return {static_cast<uint8_t>(code), bits, 1};
}

void refuse_gradients(const char* name, nb::handle object) {
  static const nb::handle attribute = PyUnicode_InternFromString("requires_grad");
  if (!nb::getattr(object, attribute, nb::none()).is(Py_True)) return;
  if (!nb::module_::import_("torch").attr("is_grad_enabled")().is(Py_True)) return;
  wrong_value(name,
              "needs gradients, but kvattn has no backward pass; call it under torch.no_grad(), "
              "or detach the tensor");
}

// A module that has not been imported has no instances.
bool is_instance(nb::handle object, const char* module_name, const char* class_name) {
  const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), module_name);
  if (!module.is_valid()) return false;
  const nb::object type = nb::getattr(module, class_name, nb::none());
  return type.is_type() &&
         PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

// The method may release the GIL, so this is noexcept: see shutdown.cpp.
PyObject* try_method(nb::handle object, nb::handle name) noexcept {
  return PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
}

nb::object call_method(nb::handle object, nb::handle name) {
  PyObject* result = try_method(object, name);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// PyTorch's zero tensors and wrapper subclasses have no storage, and give their offset as their
// address. Real addresses are mostly too high to need the question.
bool lacks_storage(nb::handle object, const nb::dlpack::dltensor& tensor) {
  static const nb::handle storage_offset = PyUnicode_InternFromString("storage_offset");
  constexpr uint64_t kMostOffsetBytes = uint64_t{1} << 40;
  const uint64_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  if (address > kMostOffsetBytes || std::count(tensor.shape, tensor.shape + tensor.ndim, 0) != 0)
    return false;
  return address == nb::cast<uint64_t>(call_method(object, storage_offset)) * tensor.dtype.bits / 8;
}

}  // namespace

std::string Device::name() const {
  if (is_cpu()) return "the CPU";
  const bool is_gpu = type == nb::device::cuda::value || type == nb::device::rocm::value;
  return is_gpu ? "GPU " + std::to_string(number) : "DLPack device type " + std::to_string(type);
}

// Version 1 of DLPack's table of C functions, which saves the microseconds of `__dlpack__`.
struct Array::Exchange {
  uint32_t major, minor;
  const Exchange* older;
  std::array<void*, 3> owning_conversions;
  int (*borrow)(void* object, nb::dlpack::dltensor* tensor);
  int (*current_stream)(int32_t device_type, int32_t device, void** stream);
};

const Array::Exchange* Array::exchange_of(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kLabel = "dlpack_exchange_api";
  const auto* table = PyCapsule_IsValid(capsule.ptr(), kLabel) != 0
                          ? static_cast<Exchange*>(PyCapsule_GetPointer(capsule.ptr(), kLabel))
                          : nullptr;
  const Exchange* found = table;
  while (found != nullptr && found->major != 1) found = found->older;
  return found != nullptr && found->borrow != nullptr ? found : nullptr;
}

Array::Kind Array::kind_of(nb::handle object) {
  // A failed look-up is slow, so the last type is remembered. The GIL guards these.
  static nb::handle known_type;
  static Kind known;
  if (object.type().is(known_type)) return known;

  const Kind kind{exchange_of(object.type()), is_instance(object, "torch", "Tensor"),
                  is_instance(object, "numpy.ma", "MaskedArray")};
  known = kind;
  std::exchange(known_type, object.type().inc_ref()).dec_ref();
  return kind;
}

// DLPack shares memory, and drops whatever else an array's values depend on.
nb::handle Array::with_plain_values(nb::handle object, Access access) {
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  static const nb::handle resolve_neg = PyUnicode_InternFromString("resolve_neg");
  if (kind_.is_masked) wrong_type(name_, object, "a plain array, such as its filled() gives");
  if (!kind_.is_tensor) return object;
  refuse_gradients(name_, object);
  if (!call_method(object, is_neg).is(Py_True)) return object;
  if (access == Access::write)
    wrong_value(name_, "is a negated view, which cannot be written; pass a plain tensor");
  copy_ = call_method(object, resolve_neg);
  return copy_;
}

nb::dlpack::dltensor Array::borrow(nb::handle object, Access access) {
  nb::dlpack::dltensor tensor;
  if (kind_.exchange != nullptr) {
    if (kind_.exchange->borrow(object.ptr(), &tensor) == 0) return tensor;
    const nb::python_error error;
    const std::string why = nb::str(error.value()).c_str();
    wrong_value(name_, "cannot be shared through DLPack: " + why.substr(0, why.find('\n')));
  }
  nb::ndarray<> writable;
  if (access == Access::write && nb::try_cast(object, writable, false)) {
    capsule_ = nb::ndarray<nb::ro>(writable);
  } else if (object.is_none() || !nb::try_cast(object, capsule_, false)) {
    wrong_type(name_, object, "an array of native numbers that DLPack can share");
  } else if (access == Access::write) {
    wrong_value(name_, "is read-only");
  }
  return {.data = const_cast<void*>(capsule_.data()),
          .device = {capsule_.device_type(), capsule_.device_id()},
          .ndim = static_cast<int32_t>(capsule_.ndim()),
          .dtype = capsule_.dtype(),
          .shape = const_cast<int64_t*>(capsule_.shape_ptr()),
          .strides = const_cast<int64_t*>(capsule_.stride_ptr())};
}

Array::Array(const char* name, nb::handle object, Access access)
    : name_(name), object_(object), kind_(kind_of(object)) {
  const nb::dlpack::dltensor tensor = borrow(with_plain_values(object, access), access);
  if (tensor.ndim > kAxes) {
    wrong_value(name, "has " + std::to_string(tensor.ndim) +
                          " axes; the most is 4: batch, head, token and size");
  }
  if (kind_.is_tensor && lacks_storage(object, tensor))
    wrong_value(name, "has no memory of its own; pass a plain tensor");
  data_ = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  dtype_ = tensor.dtype;
  const int32_t type = tensor.device.device_type;
  if (type != nb::device::cpu::value && type != kPinnedForCuda && type != kPinnedForRocm)
    device_ = {type, tensor.device.device_id};
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    extents_[kAxes - tensor.ndim + axis] = tensor.shape[axis];
    // An axis of one may have any stride. With none, it can be repeated.
    if (tensor.shape[axis] > 1)
      strides_[kAxes - tensor.ndim + axis] = tensor.strides[axis] * (dtype_.bits / 8);
  }
}

void* Array::stream() const {
  void* stream = nullptr;
  if (!device_.is_cpu() && has_stream() &&
      kind_.exchange->current_stream(device_.type, device_.number, &stream) != 0)
    throw nb::python_error();
  return stream;
}

void Array::wrong_dtype(const char* wanted) const {
  const std::string dtype = nb::str(nb::getattr(object_, "dtype", nb::str("unknown"))).c_str();
  throw nb::type_error((name_ + (" has dtype " + dtype) + "; it must be " + wanted).c_str());
}

kva_buffer Array::buffer() const {
  return {device_.is_cpu() ? KVA_MEMORY_HOST : KVA_MEMORY_DEVICE, data_, 0};
}

kva_tensor Array::rows(kva_format format, int64_t size) const {
  const bool is_empty = extents_[0] * extents_[1] * extents_[2] == 0;
  if (!is_empty && extents_[3] > 1 && strides_[3] != dtype_.bits / 8)
    wrong_value(name_, "has gaps along its last axis; pass a contiguous copy");
  return {buffer(), format,      extents_[0], extents_[1], extents_[2],
          size,     strides_[0], strides_[1], strides_[2]};
}

kva_tensor Array::floats() const {
  if (dtype_ == scalar(dtype_code::Float, 32)) return rows(KVA_FORMAT_F32, extents_[3]);
  if (dtype_ == scalar(dtype_code::Float, 16)) return rows(KVA_FORMAT_F16, extents_[3]);
  if (dtype_ == scalar(dtype_code::Bfloat, 16)) return rows(KVA_FORMAT_BF16, extents_[3]);
  if (dtype_ == scalar(dtype_code::Float8_E4M3FN, 8)) return rows(KVA_FORMAT_F8_E4M3, extents_[3]);
  wrong_dtype("float32, float16 or bfloat16");
}

kva_tensor Array::blocks(kva_format format) const {
  if (dtype_ != scalar(dtype_code::UInt, 8)) wrong_dtype("uint8");
  const kva_format_info info = kva::describe(format);
  if (info.header_bytes == 0 && extents_[3] % info.block_bytes != 0) {
    wrong_value(name_, "has rows of " + std::to_string(extents_[3]) + " bytes, but " + info.name +
                           " stores blocks of " + std::to_string(info.block_bytes));
  }
  return rows(format, extents_[3] / info.block_bytes * info.block_values);
}

kva_indices Array::indices() const {
  const bool is_wide = dtype_ == scalar(dtype_code::Int, 64);
  if (!is_wide && dtype_ != scalar(dtype_code::Int, 32)) wrong_dtype("int32 or int64");
  int64_t count = 1;
  for (int axis = kAxes - 1; axis >= 0; count *= extents_[axis--]) {
    if (count != 0 && extents_[axis] > 1 && strides_[axis] != count * (dtype_.bits / 8))
      wrong_value(name_, "has gaps; pass a contiguous copy");
  }
  return {buffer(), is_wide ? KVA_INDEX_I64 : KVA_INDEX_I32, count};
}

}  // namespace kvattn::python
