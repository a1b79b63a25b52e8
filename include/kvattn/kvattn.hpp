// A thin C++ wrapper over kvattn.h: owning handles, return values, and exceptions for statuses.
#pragma once

#include <kvattn/kvattn.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace kva {

class Error : public std::runtime_error {
 public:
  Error(kva_status status, const char* message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] kva_status status() const { return status_; }

 private:
  kva_status status_;
};

inline void check(kva_status status) {
  if (status != KVA_OK) throw Error(status, kva_last_error());
}

// A zeroed struct that knows its size.
template <class Struct>
Struct make() {
  Struct value{};
  value.struct_size = sizeof(Struct);
  return value;
}

inline kva_format_info describe(kva_format format) {
  auto info = make<kva_format_info>();
  check(kva_format_describe(format, &info));
  return info;
}

inline std::vector<kva_format> formats() {
  std::vector<kva_format> all;
  for (kva_format format = 1; format <= kva_format_count(); ++format) all.push_back(format);
  return all;
}

inline kva_format format_named(const std::string& name) {
  kva_format format = 0;
  check(kva_format_from_name(name.c_str(), &format));
  return format;
}

inline int64_t row_bytes(kva_format format, int64_t values) {
  int64_t bytes = 0;
  check(kva_row_bytes(format, values, &bytes));
  return bytes;
}

inline std::vector<kva_target_info> targets() {
  std::vector<kva_target_info> all;
  for (int32_t index = 0; index < kva_target_count(); ++index) {
    all.push_back(make<kva_target_info>());
    check(kva_target_describe(index, &all.back()));
  }
  return all;
}

struct Shape {
  int64_t batches = 1, heads = 1, tokens = 1, size = 1;
};

inline kva_tensor tensor(const void* data, kva_format format, const Shape& shape,
                         kva_layout layout = KVA_TOKEN_MAJOR) {
  kva_tensor result{};
  check(kva_tensor_init(&result, data, format, layout, shape.batches, shape.heads, shape.tokens,
                        shape.size));
  return result;
}

inline kva_indices indices(const int32_t* data, int64_t count) {
  return {{KVA_MEMORY_HOST, const_cast<int32_t*>(data), 0}, KVA_INDEX_I32, count};
}

inline kva_indices indices(const int64_t* data, int64_t count) {
  return {{KVA_MEMORY_HOST, const_cast<int64_t*>(data), 0}, KVA_INDEX_I64, count};
}

// Every query sees every key, with the usual scale.
inline kva_attention attention(const kva_tensor& q, const kva_tensor& k, const kva_tensor& v,
                               const kva_tensor& output) {
  auto result = make<kva_attention>();
  result.q = q;
  result.k = k;
  result.v = v;
  result.output = output;
  result.scale = kva_usual_scale(q.size);
  return result;
}

class Context {
 public:
  explicit Context(const kva_context_options& options = make<kva_context_options>()) {
    kva_context* created = nullptr;
    check(kva_context_create(&options, &created));
    handle_.reset(created);
  }

  [[nodiscard]] kva_context* get() const { return handle_.get(); }

  [[nodiscard]] kva_context_info info() const {
    auto result = make<kva_context_info>();
    check(kva_context_describe(get(), &result));
    return result;
  }

  void set_threads(int32_t threads) const { check(kva_context_set_threads(get(), threads)); }

  [[nodiscard]] kva_plan plan(const kva_attention& attention) const {
    auto result = make<kva_plan>();
    check(kva_plan_attention(get(), &attention, &result));
    return result;
  }

  void prepare(const kva_attention& attention, const kva_launch* launch = nullptr) const {
    check(kva_prepare_attention(get(), &attention, launch));
  }

  void attend(const kva_attention& attention, const kva_launch* launch = nullptr) const {
    check(kva_attend(get(), &attention, launch));
  }

  void merge(const kva_partials& partials, const kva_launch* launch = nullptr) const {
    check(kva_merge(get(), &partials, launch));
  }

  void encode(const kva_tensor& values, const kva_tensor& cache,
              const kva_launch* launch = nullptr) const {
    check(kva_encode(get(), &values, &cache, launch));
  }

  void decode(const kva_tensor& cache, const kva_tensor& values,
              const kva_launch* launch = nullptr) const {
    check(kva_decode(get(), &cache, &values, launch));
  }

  void rotate(kva_rotation rotation, const kva_tensor& from, const kva_tensor& to,
              const kva_launch* launch = nullptr) const {
    check(kva_rotate(get(), rotation, &from, &to, launch));
  }

  void synchronize(void* queue = nullptr) const { check(kva_synchronize(get(), queue)); }

 private:
  struct Destroy {
    void operator()(kva_context* context) const { kva_context_destroy(context); }
  };
  std::unique_ptr<kva_context, Destroy> handle_;
};

}  // namespace kva
