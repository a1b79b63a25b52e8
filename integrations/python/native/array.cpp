#include "array.h"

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

const Array::Exchange* Array::exchange_of(nb::handle object) {
  // A failed look-up is slow, so the last type is remembered. The GIL guards these.
  static nb::handle known_type;
  static const Exchange* known = nullptr;
  if (object.type().is(known_type)) return known;

  const nb::object capsule = nb::getattr(object.type(), "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kLabel = "dlpack_exchange_api";
  const auto* table = PyCapsule_IsValid(capsule.ptr(), kLabel) != 0
                          ? static_cast<Exchange*>(PyCapsule_GetPointer(capsule.ptr(), kLabel))
                          : nullptr;
  const Exchange* found = table;
  while (found != nullptr && found->major != 1) found = found->older;
  known_type.dec_ref();
  known_type = object.type().inc_ref();
  return known = found != nullptr && found->borrow != nullptr ? found : nullptr;
}

nb::dlpack::dltensor Array::borrow(nb::handle object, Access access) {
  nb::dlpack::dltensor tensor;
  if (exchange_ != nullptr) {
    refuse_gradients(name_, object);
    if (exchange_->borrow(object.ptr(), &tensor) == 0) return tensor;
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
    : name_(name), object_(object), exchange_(exchange_of(object)) {
  const nb::dlpack::dltensor tensor = borrow(object, access);
  if (tensor.ndim > kAxes) {
    wrong_value(name, "has " + std::to_string(tensor.ndim) +
                          " axes; the most is 4: batch, head, token and size");
  }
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
      exchange_->current_stream(device_.type, device_.number, &stream) != 0)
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
  if (extents_[3] % info.block_bytes != 0) {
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
