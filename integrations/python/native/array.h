// An array of any library, borrowed through DLPack.
#pragma once

#include <nanobind/ndarray.h>

#include <array>

#include "arguments.h"

namespace kvattn::python {

// As DLPack numbers it.
struct Device {
  int32_t type = nb::device::cpu::value;
  int32_t number = 0;

  [[nodiscard]] bool is_cpu() const { return type == nb::device::cpu::value; }
  [[nodiscard]] std::string name() const;
  auto operator<=>(const Device&) const = default;
};

enum class Access : uint8_t { read, write };

// The object must outlive it. Axes that it lacks are taken as leading ones of extent 1.
class Array {
 public:
  Array(const char* name, nb::handle object, Access access);

  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] Device device() const { return device_; }
  // Whether its library says which stream it works on. If not, it has handed over to the default.
  [[nodiscard]] bool has_stream() const { return kind_.exchange != nullptr; }
  [[nodiscard]] void* stream() const;

  [[nodiscard]] kva_tensor floats() const;
  [[nodiscard]] kva_tensor blocks(kva_format format) const;
  [[nodiscard]] kva_indices indices() const;

 private:
  struct Exchange;
  static constexpr int kAxes = 4;

  // What follows from an object's type.
  struct Kind {
    const Exchange* exchange = nullptr;
    bool is_tensor = false;  // PyTorch's
    bool is_masked = false;  // NumPy's MaskedArray
  };

  static const Exchange* exchange_of(nb::handle type);
  static Kind kind_of(nb::handle object);
  [[nodiscard]] nb::handle with_plain_values(nb::handle object, Access access);
  [[nodiscard]] nb::dlpack::dltensor borrow(nb::handle object, Access access);
  [[nodiscard]] kva_buffer buffer() const;
  [[nodiscard]] kva_tensor rows(kva_format format, int64_t size) const;
  [[noreturn]] void wrong_dtype(const char* wanted) const;

  const char* name_;
  nb::handle object_;
  Kind kind_;
  nb::object copy_;              // of a negated view
  nb::ndarray<nb::ro> capsule_;  // keeps what `__dlpack__` gave
  void* data_ = nullptr;
  Device device_;
  nb::dlpack::dtype dtype_;
  std::array<int64_t, kAxes> extents_{1, 1, 1, 1};
  std::array<int64_t, kAxes> strides_{};  // in bytes
};

}  // namespace kvattn::python
