// Which copies are kept after a call: each sequence's first tokens, and its latest.
//
// A graph names neither sequences nor positions, so both are read from the mask. A query's own
// token is the newest that it sees. That is one of a sequence's first if the query sees few keys,
// and a sequence's last if no query of a later token sees it.
#pragma once

#include "copied_keys.h"

namespace kvattn::ggml {

class Retention {
 public:
  static constexpr int64_t kFirstTokens = 4;

  explicit Retention(int64_t latest_tokens) : latest_tokens_(latest_tokens) {}

  [[nodiscard]] int64_t latest_tokens() const { return latest_tokens_; }
  void apply(LayerCopies& copies, const CopiedKeys& keys);

 private:
  struct Query {
    int64_t batch, number;
    int32_t own_copy;
  };

  // Sequences that a call leaves out. All keep their first tokens, and the recent their latest too.
  struct Waiting {
    Sequences all, recent;
  };

  void find_last_queries(std::span<Copy> copies, const CopiedKeys& keys);
  [[nodiscard]] Waiting waiting_sequences(std::span<const Copy> copies) const;
  void hold(std::span<Copy> copies, const CopiedKeys& keys, const Query& last, int sequence) const;

  int64_t latest_tokens_;
  // A sequence that has been removed looks like one that waits for its turn, until its cells are
  // used again. So only this many count as recent, or as many as a call or a cache has had.
  size_t most_waiting_ = 8;
  std::vector<Query> last_queries_;
};

}  // namespace kvattn::ggml
