#include "retention.h"

namespace kvattn::ggml {

void Retention::apply(LayerCopies& copies, const CopiedKeys& keys) {
  find_last_queries(copies.all, keys);
  most_waiting_ = std::max(
      {most_waiting_, last_queries_.size(), static_cast<size_t>(copies.cache.sides()[0].streams)});
  const Waiting waiting = waiting_sequences(copies.all);
  for (Copy& copy : copies.all) copy.holders &= copy.is_first ? waiting.all : waiting.recent;
  for (int sequence = 0; const Query& last : last_queries_) {
    while (waiting.all[sequence]) ++sequence;
    hold(copies.all, keys, last, sequence++);
  }
  copies.drop_if([](const Copy& copy) { return !copy.is_usable || copy.holders.none(); });
}

// Also marks the first tokens.
void Retention::find_last_queries(std::span<Copy> copies, const CopiedKeys& keys) {
  last_queries_.clear();
  for (int64_t batch = 0; batch < keys.batches(); ++batch) {
    const std::span<const CopiedKeys::Key> own = keys.of(batch);
    for (int64_t query = 0; query < keys.queries(); ++query) {
      size_t end = own.size();
      while (end > 0 && !keys.sees(batch, query, end - 1)) --end;
      if (end == 0) continue;
      int64_t seen = 1;
      for (size_t key = 0; key < end - 1; ++key) {
        if (!keys.sees(batch, query, key)) continue;
        copies[own[key].copy].is_followed = true;
        ++seen;
      }
      last_queries_.push_back({batch, query, own[end - 1].copy});
      if (seen <= kFirstTokens && !keys.sees_more_than(batch, query, kFirstTokens))
        copies[own[end - 1].copy].is_first = true;
    }
  }
  // Without a causal mask many queries end at one token, and the first stands for them all.
  size_t count = 0;
  for (const Query& query : last_queries_) {
    if (!std::exchange(copies[query.own_copy].is_followed, true) && count < kMostSequences)
      last_queries_[count++] = query;
  }
  last_queries_.resize(count);
}

// Those that the call does not continue, since it does not see their newest copy.
Retention::Waiting Retention::waiting_sequences(std::span<const Copy> copies) const {
  const size_t most = kMostSequences - last_queries_.size();
  Sequences met;
  Waiting waiting;
  for (size_t number = copies.size(); number-- > 0;) {
    const Copy& copy = copies[number];
    const Sequences ending_here = copy.holders & ~met;
    if (!copy.is_usable || ending_here.none()) continue;
    met |= ending_here;
    if (copy.is_seen || waiting.all.count() == most) continue;
    // Sequences that end at one token have nothing to tell them apart, so one stands for all.
    int sequence = 0;
    while (!ending_here[sequence]) ++sequence;
    waiting.recent[sequence] = waiting.all.count() < most_waiting_;
    waiting.all.set(sequence);
  }
  return waiting;
}

void Retention::hold(std::span<Copy> copies, const CopiedKeys& keys, const Query& last,
                     int sequence) const {
  const std::span<const CopiedKeys::Key> own = keys.of(last.batch);
  int64_t latest = latest_tokens_;
  int64_t first = kFirstTokens;
  for (size_t key = own.size(); key-- > 0;) {
    Copy& copy = copies[own[key].copy];
    if (keys.sees(last.batch, last.number, key) && (latest-- > 0 || (copy.is_first && first-- > 0)))
      copy.holders.set(sequence);
  }
}

}  // namespace kvattn::ggml
