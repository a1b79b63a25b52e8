// Any series of calls on a cache, beside a plain record of what it should hold.
#include <fmt/format.h>

#include "fuzz.h"
#include "tests/cache_subject.h"

namespace kvattn::fuzz {
namespace {

using namespace testing::caches;

class Series {
 public:
  Series(Input& input, const kva_cache_layer& layer)
      : in_(input),
        subject_(input.context(), layer, input.between(1, 4), input.any_of({0, 0, 200, 700})) {}

  void run() {
    for (int step = 0; step < 24 && !in_.is_spent(); ++step) {
      const int64_t used = subject_.cache.info().used_bytes;
      try {
        (this->*in_.any_of({&Series::append, &Series::append, &Series::append, &Series::attend,
                            &Series::truncate, &Series::copy, &Series::reorder, &Series::reserve,
                            &Series::reload}))();
      } catch (const kva::Error& error) {
        expect(error.status() != KVA_INTERNAL_ERROR, "a plain refusal");
        expect(subject_.cache.info().used_bytes == used, "a refusal takes no pages");
      }
      expect(subject_.cache.info().sequences == count(), "the number of sequences");
      for (int64_t i = 0; i < count(); ++i)
        expect(subject_.cache.length(0, i) == subject_.recorded_length(i), "each length");
    }
    for (int64_t i = 0; i < count(); ++i) judge(Selection::even({i}, 1), {});
    subject_.cache.truncate(KVA_ALL_SEQUENCES, 0);
    expect(subject_.cache.info().used_bytes == 0, "all pages come back");
  }

 private:
  [[nodiscard]] int64_t count() const { return std::ssize(subject_.records); }
  int64_t sequence() { return in_.mostly(in_.between(0, count() - 1)); }

  Selection selection(int64_t most_tokens) {
    Numbers sequences(in_.between(1, count()));
    for (int64_t& number : sequences) number = sequence();
    const auto tokens = [&] { return in_.between(0, in_.one_in(3) ? most_tokens : 4); };
    if (!in_.one_in(3)) return Selection::even(sequences, tokens());
    Numbers starts{in_.between(0, 2)};
    while (starts.size() <= sequences.size()) starts.push_back(starts.back() + tokens());
    return Selection::ragged(sequences, starts);
  }

  void append() {
    const float fault = in_.one_in(8) ? in_.any_of<float>({NAN, INFINITY}) : 0;
    const int64_t token = in_.between(0, 3);
    // V is shifted, so that no output is small by chance.
    const Generator shift = [=](const Index& at) { return 4 + (at.token == token ? fault : 0); };
    const bool is_latent = (subject_.layer.flags & KVA_CACHE_LATENT) != 0;
    subject_.append(selection(260), is_latent ? shift : nullptr, shift);
  }

  void attend() { judge(selection(12), {.softcap = in_.any_of({0.0F, 3.0F})}); }

  void judge(const Selection& chosen, kva_attention options) {
    options.precision = KVA_PRECISION_EXACT;
    subject_.trusts_cache = true;
    expect(subject_.errors(chosen, options, true).share_of(1e-10) <= 1,
           "attention to what is held");
    subject_.trusts_cache = false;
    const Errors errors = subject_.errors(chosen, options, true);
    const kva_format widest_loss = std::max(subject_.layer.key_format, subject_.layer.value_format);
    const double bound = widest_loss == KVA_FORMAT_F32    ? 1e-10
                         : widest_loss <= KVA_FORMAT_Q8_0 ? 1e-4
                                                          : 0.5;
    expect(errors.share_of(bound) <= 1,
           fmt::format("errors {}, {} and {} are within {}", errors.mean, errors.worst,
                       errors.log_sum_exp, bound));
  }

  void truncate() {
    const int64_t chosen = in_.between(0, count() - 1);
    subject_.truncate(chosen, in_.mostly(subject_.recorded_length(chosen) - in_.between(0, 200)));
  }

  void copy() {
    const int64_t from = sequence();
    subject_.copy(from, sequence());
  }

  void reorder() {
    Numbers sources(in_.between(0, 5));
    for (int64_t& source : sources) source = in_.one_in(5) ? -1 : sequence();
    subject_.reorder(sources);
  }

  void reserve() { subject_.cache.reserve(in_.any_of<int64_t>({300, 0, 2000, -1, INT64_MAX})); }

  void reload() {
    const Bytes bytes = saved(subject_.cache);
    subject_.cache = {subject_.context, kva::buffer_stream(bytes.data(), std::ssize(bytes)),
                      nullptr};
    expect(saved(subject_.cache) == bytes, "a loaded cache is saved as it was");
  }

  Input& in_;
  Subject subject_;
};

}  // namespace

void cache(Input& input) {
  const bool is_lossless = !input.one_in(2);
  kva_cache_layer layer{.key_size = input.between(8, 72),
                        .value_size = input.between(8, 72),
                        .key_format = is_lossless ? KVA_FORMAT_F32 : input.any_cache_format(),
                        .value_format = is_lossless ? KVA_FORMAT_F32 : input.any_cache_format(),
                        .window = input.any_of({0, 0, 1, 50, 128, 129}),
                        .flags = static_cast<uint32_t>(input.between(0, 3)),
                        .exact_tokens = input.any_of({0, 1, -1, 130})};
  if (input.one_in(4)) {
    layer.flags |= KVA_CACHE_LATENT;
    layer.value_size = std::min(layer.value_size, layer.key_size);
    layer.value_format = layer.key_format;
  }
  Series(input, layer).run();
}

}  // namespace kvattn::fuzz
