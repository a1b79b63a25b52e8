// A KV cache whose answers can be judged, for the tests and the fuzzer.
#pragma once

#include <random>
#include <utility>

#include "harness/accuracy.h"

namespace kvattn::testing::caches {

using namespace harness;

inline constexpr int64_t kHeads = 2;
inline constexpr int64_t kQueryHeads = 4;

using Numbers = std::vector<int64_t>;

using Bytes = std::vector<char>;

inline kva_indices indices_of(const Numbers& numbers) {
  return numbers.empty() ? kva_indices{} : kva::indices(numbers.data(), std::ssize(numbers));
}

// Which sequences a call is about, and how many tokens each has in it.
struct Selection {
  Numbers sequences, starts;
  int64_t tokens = 0;

  static Selection even(Numbers sequences, int64_t tokens) {
    return {std::move(sequences), {}, tokens};
  }
  static Selection ragged(Numbers sequences, Numbers starts) {
    const int64_t tokens = starts.back() + 1;
    return {std::move(sequences), std::move(starts), tokens};
  }

  [[nodiscard]] int64_t batches() const { return starts.empty() ? std::ssize(sequences) : 1; }
  [[nodiscard]] kva_cache_batch batch() const {
    return {sizeof(kva_cache_batch), 0, indices_of(sequences), indices_of(starts)};
  }
  [[nodiscard]] kva_tensor part(kva_tensor tensor, int64_t i) const {
    if (!starts.empty()) return token_range(tensor, starts[i], starts[i + 1] - starts[i]);
    tensor.data.offset += offset_of(tensor, {.batch = i});
    tensor.batches = 1;
    return tensor;
  }
};

// A cache of one layer, beside a plain record of what it should hold.
class Subject {
 public:
  struct Record {
    std::vector<float> keys, values;  // [token][head][size]
  };

  Subject(const kva::Context& given, kva_cache_layer description, int64_t sequences = 1,
          int64_t capacity = 0)
      : context(given),
        layer(description),
        cache(given, {sizeof(kva_cache_options), sequences, capacity}),
        records(sequences) {
    layer.struct_size = sizeof layer;
    layer.heads = kHeads;
    cache.add_layer(layer);
  }

  Array random(const Selection& chosen, int64_t heads, int64_t size,
               const Generator& add = nullptr) {
    Array array(KVA_FORMAT_F32, {chosen.batches(), heads, chosen.tokens, size}, KVA_HEAD_MAJOR);
    fill(array.tensor(), [&](const Index& at) { return normal_(engine_) + (add ? add(at) : 0); });
    return array;
  }

  void append(const Selection& chosen, const Generator& key_bias = nullptr,
              const Generator& value_bias = nullptr) {
    const Array keys = random(chosen, kHeads, layer.key_size, key_bias);
    const bool is_latent = (layer.flags & KVA_CACHE_LATENT) != 0;
    const Array own = is_latent ? Array() : random(chosen, kHeads, layer.value_size, value_bias);
    kva_tensor values = (is_latent ? keys : own).tensor();
    values.size = layer.value_size;
    DeviceCopies copies(context);
    if (is_latent) {
      cache.append(chosen.batch(), copies.of(keys.tensor()));
    } else {
      cache.append(chosen.batch(), copies.of(keys.tensor()), copies.of(values));
    }
    context.synchronize();
    for (size_t i = 0; i < chosen.sequences.size(); ++i) {
      note(chosen.part(keys.tensor(), i), records[chosen.sequences[i]].keys);
      note(chosen.part(values, i), records[chosen.sequences[i]].values);
    }
  }

  void truncate(int64_t sequence, int64_t length) {
    cache.truncate(sequence, length);
    length = std::min(length, recorded_length(sequence));
    records[sequence].keys.resize(length * kHeads * layer.key_size);
    records[sequence].values.resize(length * kHeads * layer.value_size);
  }

  void copy(int64_t from, int64_t to) {
    cache.copy(from, to);
    records[to] = records[from];
  }

  void reorder(const Numbers& sources) {
    cache.reorder(indices_of(sources));
    const std::vector<Record> before = std::exchange(records, {});
    for (const int64_t source : sources) records.push_back(source < 0 ? Record{} : before[source]);
  }

  [[nodiscard]] int64_t recorded_length(int64_t sequence) const {
    return std::ssize(records[sequence].keys) / kHeads / layer.key_size;
  }

  // What the cache says that it holds. Tokens that a ring has dropped are zeros.
  [[nodiscard]] Record held(int64_t sequence) const {
    const int64_t length = cache.length(0, sequence);
    const int64_t first = cache.dropped(0, sequence);
    Record record{std::vector<float>(length * kHeads * layer.key_size),
                  std::vector<float>(length * kHeads * layer.value_size)};
    const auto rows = [&](std::vector<float>& all, int64_t size) {
      return kva::tensor(all.data() + first * kHeads * size, KVA_FORMAT_F32,
                         {1, kHeads, length - first, size});
    };
    const kva_tensor keys = rows(record.keys, layer.key_size);
    const kva_tensor values = rows(record.values, layer.value_size);
    cache.read(0, sequence, first, &keys, &values);
    return record;
  }

  // Attends with new queries. `options` has no operands but a mask, sinks and key_rows.
  std::vector<float> answer(const Selection& chosen, kva_attention options = {}) {
    attend(chosen, options, false);
    return values_of(output_.tensor());
  }

  // The same, for the greatest errors of any sequence.
  Errors errors(const Selection& chosen, kva_attention options = {},
                bool wants_log_sum_exp = false) {
    attend(chosen, options, wants_log_sum_exp);
    Errors worst;
    for (size_t i = 0; i < chosen.sequences.size(); ++i) {
      const Answer expected = expect(options, chosen, i);
      const Errors own =
          compare({values_of(chosen.part(output_.tensor(), i)),
                   wants_log_sum_exp ? values_of(chosen.part(log_sum_exp_.tensor(), i))
                                     : expected.log_sum_exp,
                   expected.size},
                  expected);
      worst = {std::max(worst.mean, own.mean), std::max(worst.worst, own.worst),
               std::max(worst.log_sum_exp, own.log_sum_exp)};
    }
    return worst;
  }

  const kva::Context& context;
  kva_cache_layer layer;
  kva::Cache cache;
  std::vector<Record> records;
  int64_t query_heads = kQueryHeads;
  Generator query_bias;
  bool trusts_cache = false;  // and so judges by what it holds, not by what was appended

 private:
  // Completes the options.
  void attend(const Selection& chosen, kva_attention& options, bool wants_log_sum_exp) {
    q_ = random(chosen, query_heads, layer.key_size, query_bias);
    output_ =
        Array(KVA_FORMAT_F32, {chosen.batches(), query_heads, chosen.tokens, layer.value_size});
    log_sum_exp_ = Array(KVA_FORMAT_F32, {chosen.batches(), query_heads, chosen.tokens, 1});
    options.struct_size = sizeof options;
    options.scale = kva_usual_scale(layer.key_size);
    if (options.key_rows.type == 0) options.window = KVA_WINDOW_CAUSAL;
    options.q = q_.tensor();
    options.output = output_.tensor();
    if (wants_log_sum_exp) options.log_sum_exp = log_sum_exp_.tensor();
    DeviceCopies copies(context);
    kva_attention call = copies.of(options);
    call.query_positions = options.query_positions;
    cache.attend(chosen.batch(), call);
    copies.fetch(options.output);
    copies.fetch(options.log_sum_exp);
  }

  static void note(const kva_tensor& rows, std::vector<float>& record) {
    const size_t before = record.size();
    record.resize(before + rows.tokens * rows.heads * rows.size);
    reference().decode(rows, kva::tensor(record.data() + before, KVA_FORMAT_F32, shape_of(rows)));
  }

  Answer expect(kva_attention plain, const Selection& chosen, int64_t i) const {
    const Record record = trusts_cache ? held(chosen.sequences[i]) : records[chosen.sequences[i]];
    const int64_t length = recorded_length(chosen.sequences[i]);
    plain.q = chosen.part(plain.q, i);
    plain.k = kva::tensor(record.keys.data(), KVA_FORMAT_F32, {1, kHeads, length, layer.key_size});
    plain.v =
        kva::tensor(record.values.data(), KVA_FORMAT_F32, {1, kHeads, length, layer.value_size});
    if (plain.query_positions.count != 0)
      plain.query_positions = {
          {.handle = plain.query_positions.data.handle, .offset = 8 * i}, KVA_INDEX_I64, 1};
    if (plain.mask.batches > 1) {
      plain.mask.data.offset += offset_of(plain.mask, {.batch = i % plain.mask.batches});
      plain.mask.batches = 1;
    }
    if (kva_indices& lists = plain.key_rows; lists.type != 0) {
      lists.count /= std::ssize(chosen.sequences);
      lists.data.offset += i * lists.count * (lists.type == KVA_INDEX_I32 ? 4 : 8);
    } else if (layer.window != 0) {
      plain.window = KVA_WINDOW_SLIDING;
      plain.window_left = layer.window - 1;
    }
    return solve(reference(), plain);
  }

  Array q_, output_, log_sum_exp_;
  std::mt19937 engine_;
  std::normal_distribution<float> normal_;
};

inline kva_cache_layer layer_of(kva_format format, int64_t size = 32, uint32_t flags = 0,
                                int64_t window = 0) {
  return {.key_size = size,
          .value_size = size,
          .key_format = format,
          .value_format = format,
          .window = window,
          .flags = flags};
}

inline kva_cache_layer latent_of(kva_format format, int64_t key_size, int64_t value_size) {
  return {.key_size = key_size,
          .value_size = value_size,
          .key_format = format,
          .flags = KVA_CACHE_LATENT};
}

inline Bytes saved(const kva::Cache& cache, int64_t sequence = KVA_ALL_SEQUENCES) {
  Bytes bytes(cache.saved_bytes(sequence));
  cache.save(sequence, kva::buffer_stream(bytes.data(), std::ssize(bytes)));
  return bytes;
}

inline Selection one(int64_t tokens) { return Selection::even({0}, tokens); }

}  // namespace kvattn::testing::caches
