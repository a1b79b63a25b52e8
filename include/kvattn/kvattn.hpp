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

// Those, and the ones that only a cache has.
inline std::vector<kva_format> cache_formats() {
  std::vector<kva_format> all = formats();
  for (kva_format format = KVA_FORMAT_KV2; format <= KVA_FORMAT_KV5; ++format)
    all.push_back(format);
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

inline std::vector<kva_device_info> devices(kva_backend backend) {
  int32_t count = 0;
  check(kva_device_count(backend, &count));
  std::vector<kva_device_info> all(count, make<kva_device_info>());
  for (int32_t index = 0; index < count; ++index)
    check(kva_device_describe(backend, index, &all[index]));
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

  void copy(const kva_buffer& from, const kva_buffer& to, int64_t bytes,
            void* queue = nullptr) const {
    check(kva_copy(get(), &from, &to, bytes, queue));
  }

  void synchronize(void* queue = nullptr) const { check(kva_synchronize(get(), queue)); }

 private:
  struct Destroy {
    void operator()(kva_context* context) const { kva_context_destroy(context); }
  };
  std::unique_ptr<kva_context, Destroy> handle_;
};

// Memory of a context's kind. The context must outlive it.
class Buffer {
 public:
  Buffer(const Context& context, int64_t bytes) : context_(context.get()) {
    check(kva_allocate(context_, bytes, &buffer_));
  }
  // Imports host memory, which must outlive it too.
  Buffer(const Context& context, void* host, int64_t bytes) : context_(context.get()) {
    check(kva_import(context_, host, bytes, &buffer_));
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { kva_release(context_, &buffer_); }

  [[nodiscard]] kva_buffer at(int64_t offset = 0) const {
    return {buffer_.memory, buffer_.handle, buffer_.offset + offset};
  }

 private:
  kva_context* context_;
  kva_buffer buffer_{};
};

// The context must outlive it.
class Queue {
 public:
  explicit Queue(const Context& context) : context_(context.get()) {
    check(kva_queue_create(context_, &queue_));
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue() { kva_queue_destroy(context_, queue_); }

  [[nodiscard]] void* get() const { return queue_; }
  void wait(void* event) const { check(kva_queue_wait(context_, queue_, event)); }
  void signal(void* event) const { check(kva_queue_signal(context_, queue_, event)); }

 private:
  kva_context* context_;
  void* queue_ = nullptr;
};

inline kva_cache_batch in_layer(int64_t layer) { return {sizeof(kva_cache_batch), layer}; }

inline kva_stream buffer_stream(const void* data, int64_t bytes) {
  auto stream = make<kva_stream>();
  stream.data = const_cast<void*>(data);
  stream.bytes = bytes;
  return stream;
}

// The context must outlive it.
class Cache {
 public:
  explicit Cache(const Context& context,
                 const kva_cache_options& options = make<kva_cache_options>()) {
    kva_cache* created = nullptr;
    check(kva_cache_create(context.get(), &options, &created));
    handle_.reset(created);
  }

  // Loads one that was saved.
  Cache(const Context& context, const kva_stream& stream, const kva_launch* launch) {
    kva_cache* created = nullptr;
    check(kva_cache_load(context.get(), &stream, launch, &created));
    handle_.reset(created);
  }

  [[nodiscard]] kva_cache* get() const { return handle_.get(); }

  [[nodiscard]] kva_cache_info info() const {
    auto result = make<kva_cache_info>();
    check(kva_cache_describe(get(), &result));
    return result;
  }

  [[nodiscard]] kva_cache_layer layer(int64_t number) const {
    auto result = make<kva_cache_layer>();
    check(kva_cache_describe_layer(get(), number, &result));
    return result;
  }

  [[nodiscard]] int64_t length(int64_t layer = 0, int64_t sequence = 0) const {
    int64_t result = 0;
    check(kva_cache_length(get(), layer, sequence, &result));
    return result;
  }

  [[nodiscard]] int64_t dropped(int64_t layer = 0, int64_t sequence = 0) const {
    int64_t result = 0;
    check(kva_cache_dropped(get(), layer, sequence, &result));
    return result;
  }

  // NOLINTNEXTLINE(modernize-use-nodiscard): most callers count the layers themselves
  int64_t add_layer(const kva_cache_layer& layer) const {
    int64_t number = 0;
    check(kva_cache_add_layer(get(), &layer, &number));
    return number;
  }
  void set_window(int64_t layer, int64_t window) const {
    check(kva_cache_set_window(get(), layer, window));
  }
  void reserve(int64_t length) const { check(kva_cache_reserve(get(), length)); }

  void append(const kva_cache_batch& batch, const kva_tensor& keys, const kva_tensor& values,
              const kva_launch* launch = nullptr) const {
    check(kva_cache_append(get(), &batch, &keys, &values, launch));
  }
  // To a latent layer.
  void append(const kva_cache_batch& batch, const kva_tensor& keys,
              const kva_launch* launch = nullptr) const {
    check(kva_cache_append(get(), &batch, &keys, nullptr, launch));
  }

  [[nodiscard]] kva_plan plan(const kva_cache_batch& batch, const kva_attention& attention) const {
    auto result = make<kva_plan>();
    check(kva_cache_plan(get(), &batch, &attention, &result));
    return result;
  }

  void attend(const kva_cache_batch& batch, const kva_attention& attention,
              const kva_launch* launch = nullptr) const {
    check(kva_cache_attend(get(), &batch, &attention, launch));
  }

  void prepare(const kva_cache_batch& batch, const kva_tensor* keys, const kva_attention* attention,
               const kva_launch* launch = nullptr) const {
    check(kva_cache_prepare(get(), &batch, keys, attention, launch));
  }

  void truncate(int64_t sequence, int64_t length) const {
    check(kva_cache_truncate(get(), sequence, length));
  }
  void copy(int64_t from, int64_t to) const { check(kva_cache_copy(get(), from, to)); }
  void reorder(const kva_indices& sources) const { check(kva_cache_reorder(get(), &sources)); }
  void seal(int64_t sequence = KVA_ALL_SEQUENCES, const kva_launch* launch = nullptr) const {
    check(kva_cache_seal(get(), sequence, launch));
  }

  void read(int64_t layer, int64_t sequence, int64_t first, const kva_tensor* keys,
            const kva_tensor* values, const kva_launch* launch = nullptr) const {
    check(kva_cache_read(get(), layer, sequence, first, keys, values, launch));
  }

  [[nodiscard]] int64_t saved_bytes(int64_t sequence = KVA_ALL_SEQUENCES) const {
    int64_t bytes = 0;
    check(kva_cache_save(get(), sequence, nullptr, nullptr, &bytes));
    return bytes;
  }
  void save(int64_t sequence, const kva_stream& stream, const kva_launch* launch = nullptr) const {
    check(kva_cache_save(get(), sequence, &stream, launch, nullptr));
  }
  void restore(int64_t sequence, const kva_stream& stream,
               const kva_launch* launch = nullptr) const {
    check(kva_cache_restore(get(), sequence, &stream, launch));
  }

 private:
  struct Destroy {
    void operator()(kva_cache* cache) const { kva_cache_destroy(cache); }
  };
  std::unique_ptr<kva_cache, Destroy> handle_;
};

}  // namespace kva
