#include "backends/cpu/sealer.h"

#include <optional>

#include "backends/cpu/arena.h"
#include "backends/cpu/encoder.h"
#include "core/float_mode.h"
#include "formats/codec.h"

namespace kvattn::cpu {
namespace {

// Encodes K or V of one head at a time.
class HeadSealer {
 public:
  HeadSealer(const Sealing& page, const Kernels& kernels, Arena& arena)
      : page_(page),
        kernels_(kernels),
        stride_(padded_size(std::max(page.keys.rows.size, page.values.rows.size))),
        rows_(arena.take<float>(kPageTokens * stride_)),
        mean_(arena.take<float>(stride_)),
        other_(arena.take<float>(stride_)),
        spare_row_(arena.take<std::byte>(formats::f32.row_bytes(stride_))),
        scratch_(arena.take<float>(is_uniform(page.keys) || is_uniform(page.values)
                                       ? 3 * 4 * kernels.lanes * stride_
                                       : 0)),
        factors_(arena.take<float>(page.moments != nullptr ? kMomentBlock * stride_ : 0)) {}

  void seal(bool is_keys, int64_t head) {
    side_ = is_keys ? &page_.keys : &page_.values;
    head_ = head;
    size_ = static_cast<int>(side_->rows.size);
    first_ = page_.kept;
    const bool has_feedback = is_keys && page_.moments != nullptr;
    if (has_feedback) prepare_feedback();
    std::fill_n(rows_, kPageTokens * stride_, 0.0F);
    for (int64_t token = first_; token < kPageTokens; ++token) {
      load(side_->exact, token, row(token));
      kernels_.rotate(row(token), size_, side_->rotation, Direction::forward);
    }
    if (is_keys && page_.means) take_off_mean();
    if (!is_uniform(*side_)) return encode_rows();
    std::array<std::byte*, kPageTokens> out;
    for (int64_t token = 0; token < kPageTokens; ++token)
      out[token] = token < first_ ? spare_row_ : side_->rows.row({0, head, token});
    kernels_.encode_uniform({format().low.bits, rows_, size_, stride_,
                             has_feedback ? factors_ : nullptr, scratch_, out.data()});
  }

 private:
  static bool is_uniform(const Sealing::Side& side) {
    return side.rows && side.rows.format->is_uniform();
  }
  [[nodiscard]] const Format& format() const { return *side_->rows.format; }
  [[nodiscard]] float* row(int64_t token) const { return rows_ + token * stride_; }

  void load(const View& view, int64_t token, float* to) const {
    kernels_.of(*view.format)
        .to_floats(view.row({0, head_, token}), static_cast<int>(view.size), to);
  }

  void prepare_feedback() {
    std::fill_n(rows_, kPageTokens * stride_, 0.0F);
    int count = 0;
    for (int64_t token = 0; token < kPageTokens; ++token) {
      if (!page_.has_query[token]) continue;
      load(page_.queries, token, row(count));
      count += std::isfinite(kernels_.greatest_magnitude(row(count), stride_)) ? 1 : 0;
    }
    for (int64_t first = 0; first < size_; first += kMomentBlock) {
      const int64_t at = head_ * moment_floats(size_) + moment_floats(first);
      kernels_.prepare_feedback(
          {static_cast<int>(std::min(kMomentBlock, size_ - first)), side_->rotation, rows_ + first,
           count, stride_, page_.earlier_moments == nullptr ? nullptr : page_.earlier_moments + at,
           page_.moments + at, factors_ + first * kMomentBlock});
    }
  }

  // If no new key counts, all of them do.
  template <class Visit>
  void for_each_counted(Visit visit) const {
    const PageBits fresh = PageBits().set() << page_.kept;
    const PageBits counted = (page_.counted & fresh).any() ? page_.counted & fresh : fresh;
    for (int64_t token = page_.kept; token < kPageTokens; ++token) {
      if (counted[token]) visit(row(token), 1 / static_cast<float>(counted.count()));
    }
  }

  [[nodiscard]] float squared_distance(const float* a, const float* b) const {
    float sum = 0;
    for (int i = 0; i < size_; ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
    return sum;
  }

  // Encoding the kept keys again adds to their error, and would each time that a sequence went back
  // to them. So their mean stays if it at most doubles the new keys' error, or those are few.
  [[nodiscard]] bool suits_new_keys(const float* kept_mean) const {
    float spread = 0;
    for_each_counted(
        [&](const float* key, float share) { spread += share * squared_distance(key, mean_); });
    return page_.kept >= kPageTokens * 3 / 4 || squared_distance(kept_mean, mean_) <= spread;
  }

  // Whether every key stays finite with this taken off.
  [[nodiscard]] bool can_take_off(const float* mean) const {
    const float offset = kernels_.greatest_magnitude(mean, stride_);
    if (!std::isfinite(offset)) return false;
    for (int64_t token = first_; token < kPageTokens; ++token) {
      if (kernels_.greatest_magnitude(row(token), stride_) + offset <= kAlwaysSealable) continue;
      std::array<float, kMaxHeadSize> rest;
      for (int i = 0; i < size_; ++i) rest[i] = row(token)[i] - mean[i];
      undo_own_rotation(rest.data());
      if (!stays_finite(format(), rest.data(), size_)) return false;
    }
    return true;
  }

  void take_off_mean() {
    std::fill_n(mean_, stride_, 0.0F);
    std::fill_n(other_, stride_, 0.0F);
    for_each_counted([&](const float* key, float share) {
      for (int i = 0; i < size_; ++i) mean_[i] += share * key[i];
    });
    if (page_.kept != 0) load(page_.means, 0, other_);
    if (page_.kept == 0 || !suits_new_keys(other_) || !can_take_off(other_)) {
      for (first_ = page_.kept; first_ > 0;) {
        float* key = row(--first_);
        decode_row(format(), side_->rows.row({0, head_, first_}), size_, key);
        for (int i = 0; i < size_; ++i) key[i] += other_[i];
      }
      std::byte* stored = page_.means.row({0, head_, 0});
      encode_row(formats::f16, mean_, size_, stored);
      load(page_.means, 0, other_);
      if (!can_take_off(other_)) {
        std::fill_n(stored, page_.means.row_bytes(), std::byte{0});
        return;
      }
    }
    for (int64_t token = first_; token < kPageTokens; ++token) {
      for (int i = 0; i < size_; ++i) row(token)[i] -= other_[i];
    }
  }

  // A turbo format's encoder will rotate again.
  void undo_own_rotation(float* values) const {
    if (format().encoding == Encoding::rotated)
      kernels_.rotate(values, size_, side_->rotation, Direction::inverse);
  }

  void encode_rows() const {
    RowEncoder encoder(format(), kernels_);
    for (int64_t token = first_; token < kPageTokens; ++token) {
      undo_own_rotation(row(token));
      encoder.add(row(token), size_, side_->rows.row({0, head_, token}));
    }
    encoder.flush();
  }

  const Sealing& page_;
  const Kernels& kernels_;
  int stride_;
  float* rows_;  // [token][stride], rotated
  float* mean_;
  float* other_;
  std::byte* spare_row_;
  float* scratch_;
  float* factors_;

  const Sealing::Side* side_ = nullptr;
  int64_t head_ = 0;
  int size_ = 0;
  int64_t first_ = 0;  // of the rows to encode
};

}  // namespace

void PageSealer::seal(const Sealing& page, int threads, std::vector<std::byte>& scratch,
                      const Cancellation& cancellation) const {
  const int64_t sides = page.values.rows ? 2 : 1;
  const Plan plan{.threads = threads, .items = sides * page.keys.rows.heads};
  Arena one;
  const HeadSealer measured(page, kernels_, one);
  const int64_t bytes = Arena().skip(std::min<int64_t>(threads, plan.items) * one.used()).needed();
  if (std::ssize(scratch) < bytes) scratch.resize(bytes);

  std::atomic<int64_t> workers{0};
  const Outcome outcome = Team(parallel_for_, plan, cancellation).run([&](Team::Member member) {
    const FloatMode mode(Subnormals::keep);
    std::optional<HeadSealer> sealer;
    for (int64_t item = member.claim(); item != Team::kNoItem; item = member.claim()) {
      if (!sealer) {
        Arena arena = Arena(scratch.data()).skip(workers++ * one.used());
        sealer.emplace(page, kernels_, arena);
      }
      sealer->seal(item % sides == 0, item / sides);
    }
  });
  if (outcome == Outcome::cancelled) fail_as_cancelled();
}

}  // namespace kvattn::cpu
