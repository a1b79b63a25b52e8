#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <numeric>

#include "module.h"
#include "query.h"

namespace kvattn::python {
namespace {

// An optional list of integers, in host memory.
class HostIndices {
 public:
  HostIndices(const char* name, nb::handle given) {
    if (given.is_none()) return;
    entries_ = integers(name, given);
    indices_ = kva::indices(entries_.data(), std::ssize(entries_));
  }
  HostIndices(const HostIndices&) = delete;
  HostIndices& operator=(const HostIndices&) = delete;

  [[nodiscard]] const kva_indices& get() const { return indices_; }

 private:
  std::vector<int64_t> entries_;
  kva_indices indices_{};
};

struct Batch {
  Batch(nb::handle layer, nb::handle given_sequences, nb::handle given_starts)
      : sequences("sequences", given_sequences),
        starts("starts", given_starts),
        batch{sizeof(kva_cache_batch), integer("layer", layer), sequences.get(), starts.get()} {}

  HostIndices sequences, starts;
  kva_cache_batch batch;
};

// Passes a saved cache through a file's `readinto` or `write`.
class FileStream {
 public:
  FileStream(nb::handle method, int64_t bytes) : method_(method), bytes_(bytes) {}

  [[nodiscard]] kva_stream get() {
    return {.struct_size = sizeof(kva_stream),
            .bytes = bytes_,
            .read = [](void* user, void* data,
                       int64_t count) { return transfer(user, data, count, PyBUF_WRITE); },
            .write =
                [](void* user, const void* data, int64_t count) {
                  return transfer(user, const_cast<void*>(data), count, PyBUF_READ);
                },
            .user = this};
  }

 private:
  // An exception stays set in the thread's state, for without_gil to raise.
  static int64_t transfer(void* user, void* data, int64_t count, int access) noexcept {
    const nb::gil_scoped_acquire gil;
    const nb::object view =
        nb::steal(PyMemoryView_FromMemory(static_cast<char*>(data), count, access));
    if (!view || PyErr_CheckSignals() != 0) return -1;
    const nb::object moved = nb::steal(PyObject_CallFunctionObjArgs(
        static_cast<FileStream*>(user)->method_.ptr(), view.ptr(), nullptr));
    return moved ? PyLong_AsLongLong(moved.ptr()) : -1;
  }

  nb::handle method_;
  int64_t bytes_;
};

int64_t chosen_sequence(nb::handle sequence) {
  if (sequence.is_none()) return KVA_ALL_SEQUENCES;
  const int64_t chosen = integer("sequence", sequence);
  if (chosen < 0) wrong_value("sequence", "is negative");
  return chosen;
}

class Cache {
  // Another thread may be in a long call on this cache. The wait for it is here and not in the
  // library, so that it holds no GIL and can be interrupted.
  template <class Work>
  auto unlocked(Work&& work) const {
    return without_gil([&](ReleasedGil& released) {
      const auto turn = released.lock(turns_);
      return work();
    });
  }

 public:
  Cache(std::pair<int32_t, int32_t> device, nb::handle sequences, nb::handle capacity)
      : device_{device.first, device.second},
        context_(create_context(device_)),
        cache_(context_, {sizeof(kva_cache_options), integer("sequences", sequences),
                          integer("capacity", capacity)}) {}

  // Loads one that was saved.
  Cache(std::pair<int32_t, int32_t> device, nb::handle read_into, int64_t bytes, bool /*is_saved*/)
      : device_{device.first, device.second},
        context_(create_context(device_)),
        cache_(without_gil([&](ReleasedGil& /*released*/) {
          return kva::Cache(context_, FileStream(read_into, bytes).get(), nullptr);
        })) {}

  [[nodiscard]] int64_t add_layer(nb::handle heads, nb::handle key_size, nb::handle value_size,
                                  nb::handle key_format, nb::handle value_format, nb::handle window,
                                  bool rotate, bool key_mean, nb::handle exact_tokens,
                                  bool latent) const {
    const int64_t exact = integer("exact_tokens", exact_tokens);
    if (exact < 0) wrong_value("exact_tokens", "is negative");
    const kva_cache_layer layer{.struct_size = sizeof(kva_cache_layer),
                                .heads = integer("heads", heads),
                                .key_size = integer("head_size", key_size),
                                .value_size = integer("value_size", value_size),
                                .key_format = format("K's format", key_format),
                                .value_format = format("V's format", value_format),
                                .window = integer("window", window),
                                .flags = (rotate ? 0 : uint32_t{KVA_CACHE_NO_ROTATION}) |
                                         (key_mean ? 0 : uint32_t{KVA_CACHE_NO_KEY_MEAN}) |
                                         (latent ? uint32_t{KVA_CACHE_LATENT} : 0),
                                .exact_tokens = exact == 0 ? KVA_NO_EXACT_TOKENS : exact};
    return unlocked([&] { return cache_.add_layer(layer); });
  }

  [[nodiscard]] nb::dict describe() const {
    const kva_cache_info info = unlocked([&] { return cache_.info(); });
    nb::dict fields;
    fields["layers"] = info.layers;
    fields["sequences"] = info.sequences;
    fields["page_tokens"] = info.page_tokens;
    fields["token_bytes"] = info.token_bytes;
    fields["used_bytes"] = info.used_bytes;
    fields["allocated_bytes"] = info.allocated_bytes;
    return fields;
  }

  [[nodiscard]] nb::dict describe_layer(nb::handle layer) const {
    const int64_t number = integer("layer", layer);
    const kva_cache_layer own = unlocked([&] { return cache_.layer(number); });
    nb::dict fields;
    fields["heads"] = own.heads;
    fields["head_size"] = own.key_size;
    fields["value_size"] = own.value_size;
    fields["formats"] = nb::str("{}/{}").format(kva::describe(own.key_format).name,
                                                kva::describe(own.value_format).name);
    fields["latent"] = (own.flags & KVA_CACHE_LATENT) != 0;
    fields["window"] = own.window == 0 ? nb::none() : nb::cast(own.window);
    fields["rotate"] = (own.flags & KVA_CACHE_NO_ROTATION) == 0;
    fields["key_mean"] = (own.flags & KVA_CACHE_NO_KEY_MEAN) == 0;
    fields["exact_tokens"] = std::max<int64_t>(own.exact_tokens, 0);
    return fields;
  }

  [[nodiscard]] int64_t length(nb::handle layer, nb::handle sequence) const {
    const std::pair at{integer("layer", layer), integer("sequence", sequence)};
    return unlocked([&] { return cache_.length(at.first, at.second); });
  }

  // Of the sequences named, or else of the first `count`.
  [[nodiscard]] std::vector<int64_t> lengths(nb::handle layer, nb::handle sequences,
                                             size_t count) const {
    const int64_t number = integer("layer", layer);
    std::vector<int64_t> entries(count);
    std::iota(entries.begin(), entries.end(), 0);
    if (!sequences.is_none()) entries = integers("sequences", sequences);
    unlocked([&] {
      for (int64_t& entry : entries) entry = cache_.length(number, entry);
    });
    return entries;
  }

  [[nodiscard]] int64_t dropped(nb::handle layer, nb::handle sequence) const {
    const std::pair at{integer("layer", layer), integer("sequence", sequence)};
    return unlocked([&] { return cache_.dropped(at.first, at.second); });
  }

  void set_window(nb::handle layer, nb::handle window) const {
    const std::pair given{integer("layer", layer), integer("window", window)};
    unlocked([&] { cache_.set_window(given.first, given.second); });
  }

  void reserve(nb::handle length) const {
    const int64_t tokens = integer("length", length);
    unlocked([&] { cache_.reserve(tokens); });
  }

  void append(nb::handle layer, nb::handle sequences, nb::handle starts, nb::handle key,
              nb::handle value) {
    const Batch chosen(layer, sequences, starts);
    Call call("the cache", device_);
    const kva_tensor keys = call.input("key", key);
    const kva_tensor values = call.optional_input("value", value);
    const kva_tensor* given = value.is_none() ? nullptr : &values;
    call.expect_faults();
    run(call, [&](auto* launch) {
      kva::check(kva_cache_append(cache_.get(), &chosen.batch, &keys, given, launch));
    });
  }

  void attend(nb::handle layer, nb::handle sequences, nb::handle starts, const nb::tuple& query,
              nb::handle query_positions, nb::handle key_rows) {
    const Batch chosen(layer, sequences, starts);
    const HostIndices positions("query_positions", query_positions);
    Call call("the cache", device_);
    kva_attention attention = read_query(call, query, !starts.is_none());
    attention.query_positions = positions.get();
    attention.key_rows = call.optional_indices("key_rows", key_rows);
    run(call, [&](auto* launch) { cache_.attend(chosen.batch, attention, launch); });
  }

  void truncate(nb::handle length, nb::handle sequence) const {
    const int64_t tokens = integer("length", length);
    const int64_t chosen = chosen_sequence(sequence);
    unlocked([&] { cache_.truncate(chosen, tokens); });
  }

  void copy(nb::handle source, nb::handle target) const {
    const std::pair ends{integer("source", source), integer("target", target)};
    unlocked([&] { cache_.copy(ends.first, ends.second); });
  }

  void reorder(nb::handle sources) const {
    const std::vector<int64_t> order = integers("sources", sources);
    unlocked([&] { cache_.reorder(kva::indices(order.data(), std::ssize(order))); });
  }

  void seal(nb::handle sequence) {
    const int64_t chosen = chosen_sequence(sequence);
    run(Call("the cache", device_), [&](auto* launch) { cache_.seal(chosen, launch); });
  }

  void read(nb::handle layer, nb::handle sequence, nb::handle first, nb::handle key,
            nb::handle value) {
    const std::array at{integer("layer", layer), integer("sequence", sequence),
                        integer("start", first)};
    Call on_host;
    const kva_tensor keys = on_host.output("key", key);
    const kva_tensor values = on_host.output("value", value);
    run(Call("the cache", device_),
        [&](auto* launch) { cache_.read(at[0], at[1], at[2], &keys, &values, launch); });
  }

  void save(nb::handle sequence, nb::handle write) {
    const int64_t chosen = chosen_sequence(sequence);
    FileStream file(write, 0);
    run(Call("the cache", device_), [&](auto* launch) { cache_.save(chosen, file.get(), launch); });
  }

  void restore(nb::handle sequence, nb::handle read_into, int64_t bytes) {
    const int64_t chosen = chosen_sequence(sequence);
    FileStream file(read_into, bytes);
    run(Call("the cache", device_),
        [&](auto* launch) { cache_.restore(chosen, file.get(), launch); });
  }

 private:
  template <class Work>
  void run(const Call& call, Work&& work) {
    without_gil([&](ReleasedGil& released) {
      const auto turn = released.lock(turns_);
      call.run(released, context_, [&](const kva::Context& context, const kva_launch* launch) {
        // The last call may still be using the cache's scratch on its own stream.
        void* last = std::exchange(stream_, launch->queue);
        if (last != launch->queue) context.synchronize(last);
        work(launch);
      });
    });
  }

  Device device_;
  kva::Context context_;
  kva::Cache cache_;
  // Recursive, since a signal handler may use the cache. The library refuses what is unsafe then.
  mutable std::recursive_timed_mutex turns_;
  void* stream_ = nullptr;
};

}  // namespace

void add_cache(nb::module_& module) {
  nb::class_<Cache>(module, "Cache")
      .def(nb::init<std::pair<int32_t, int32_t>, nb::handle, nb::handle>(), any(), any(), any())
      .def(nb::init<std::pair<int32_t, int32_t>, nb::handle, int64_t, bool>())
      .def("add_layer", &Cache::add_layer, any(), any(), any(), any(), any(), any(), any(), any(),
           any(), any())
      .def("describe_layer", &Cache::describe_layer, any())
      .def("describe", &Cache::describe)
      .def("length", &Cache::length, any(), any())
      .def("lengths", &Cache::lengths, any(), any(), any())
      .def("dropped", &Cache::dropped, any(), any())
      .def("set_window", &Cache::set_window, any(), any())
      .def("reserve", &Cache::reserve, any())
      .def("append", &Cache::append, any(), any(), any(), any(), any())
      .def("attend", &Cache::attend, any(), any(), any(), any(), any(), any())
      .def("truncate", &Cache::truncate, any(), any())
      .def("copy", &Cache::copy, any(), any())
      .def("reorder", &Cache::reorder, any())
      .def("seal", &Cache::seal, any())
      .def("read", &Cache::read, any(), any(), any(), any(), any())
      .def("save", &Cache::save, any(), any())
      .def("restore", &Cache::restore, any(), any(), any());
}

}  // namespace kvattn::python
