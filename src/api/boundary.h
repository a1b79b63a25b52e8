// The edge of the library: exceptions become statuses, and sized structs cross versions.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "core/error.h"

namespace kvattn {

// Records the exception being handled for kva_last_error, and gives its status.
kva_status report_exception() noexcept;

template <class Body>
kva_status guarded(Body body) noexcept {
  try {
    body();
    return KVA_OK;
  } catch (...) {
    return report_exception();
  }
}

template <class T>
T& non_null(const char* name, T* pointer) {
  if (pointer == nullptr) fail(KVA_INVALID_ARGUMENT, name, " is null");
  return *pointer;
}

// The least size that a caller may give: up to the struct's last field when it was first released.
template <class Struct>
extern const size_t kFirstSize;

// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-sizeof-expression): it makes a declaration, and
// some of the fields are pointers.
#define KVATTN_FIRST_ENDED_WITH(Struct, field) \
  template <>                                  \
  inline constexpr size_t kFirstSize<Struct> = \
      offsetof(Struct, field) + sizeof(decltype(Struct::field))
KVATTN_FIRST_ENDED_WITH(kva_format_info, rotation_values);
KVATTN_FIRST_ENDED_WITH(kva_target_info, unavailable);
KVATTN_FIRST_ENDED_WITH(kva_device_info, reserved);
KVATTN_FIRST_ENDED_WITH(kva_vulkan_device, features);
KVATTN_FIRST_ENDED_WITH(kva_context_options, vulkan);
KVATTN_FIRST_ENDED_WITH(kva_context_info, reads_host_memory);
KVATTN_FIRST_ENDED_WITH(kva_launch, cancelled_user);
KVATTN_FIRST_ENDED_WITH(kva_attention, max_queries);
KVATTN_FIRST_ENDED_WITH(kva_plan, key_splits);
KVATTN_FIRST_ENDED_WITH(kva_partials, log_sum_exp);
KVATTN_FIRST_ENDED_WITH(kva_cache_options, capacity);
KVATTN_FIRST_ENDED_WITH(kva_cache_layer, flags);
KVATTN_FIRST_ENDED_WITH(kva_cache_batch, starts);
KVATTN_FIRST_ENDED_WITH(kva_cache_info, allocated_bytes);
KVATTN_FIRST_ENDED_WITH(kva_stream, user);
// NOLINTEND(bugprone-macro-parentheses, bugprone-sizeof-expression)
#undef KVATTN_FIRST_ENDED_WITH

template <class Struct>
size_t checked_size(const char* name, const Struct* given) {
  constexpr size_t kMaxSize = 16384;  // anything larger was never set
  const size_t size = non_null(name, given).struct_size;
  require(size >= kFirstSize<Struct> && size <= kMaxSize, name, " has struct_size ", size,
          "; set it to the struct's sizeof, ", sizeof(Struct));
  return size;
}

// Fields that the caller's version lacks are zero. Fields that ours lacks must be.
template <class Struct>
Struct read_sized(const char* name, const Struct* given) {
  const size_t size = checked_size(name, given);
  const size_t shared = std::min(size, sizeof(Struct));
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (std::any_of(bytes + shared, bytes + size, [](char byte) { return byte != 0; })) {
    fail(KVA_UNSUPPORTED, name, " has struct_size ", size, " and sets fields that kvattn ",
         kva_version(), " does not know");
  }
  Struct known{};
  std::memcpy(&known, given, shared);
  return known;
}

template <class Struct>
Struct read_optional(const char* name, const Struct* given) {
  return given == nullptr ? Struct{} : read_sized(name, given);
}

// Writes the fields that both versions have.
template <class Struct>
void write_sized(const char* name, Struct* to, Struct value) {
  value.struct_size = checked_size(name, to);
  std::memcpy(to, &value, std::min(value.struct_size, sizeof(Struct)));
}

}  // namespace kvattn
