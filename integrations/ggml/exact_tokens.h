// Exact tokens beside the host's quantized cache. Rows are copied in 16 bits as the host stores
// them. Attention then reads the copies and the other cells apart, and merges the two results.
#pragma once

#include <map>
#include <string>

#include "retention.h"

namespace kvattn::ggml {

// One for each of the host's backends.
class ExactTokens {
 public:
  // Where a graph stores its batch, for each side of a layer. Empty if it does not.
  struct Writes {
    std::array<int, 2> nodes{};
    size_t count = 0;
  };

  ExactTokens(const Host& host, const kva::Context& context, int64_t latest_tokens);

  // Lets go of the layers that have long been unused, since their cache may have been freed.
  void forget_old_layers() noexcept;
  // For the attention node at `index`, whose layer's nodes start at `begin`. The copies are null if
  // its cache has none.
  std::pair<LayerCopies*, Writes> prepare(Graph* graph, int begin, int index);
  // Empty if no layer has copies.
  [[nodiscard]] std::string description() const;

  // Just after each of a layer's writes, while their rows are still there.
  void copy(LayerCopies& copies, size_t side, const Tensor& write, HostThreads& threads) noexcept;
  // As kva_attend. After the `last` node that reads them, only some of a batch's copies are kept.
  kva_status attend(LayerCopies& copies, const kva_attention& call, const kva_launch& launch,
                    bool last, HostThreads& threads);

 private:
  struct Layer {
    Layer(const CacheLayer& cache, SlotPool& pool) : copies(cache, pool) {}

    LayerCopies copies;
    int64_t last_use = 0;
  };

  // The copies that have been added for a batch, and do not have all their sides yet.
  struct Unfinished {
    LayerCopies* copies = nullptr;
    size_t count = 0;
    size_t side = 0;  // the one that they have
  };

  void drop_unfinished() noexcept;
  // Nothing if some copies were stale. Those are then unusable, so a second try succeeds.
  std::optional<kva_status> attend_in_parts(LayerCopies& copies, const kva_attention& call,
                                            const kva_launch& launch, HostThreads& threads);

  const Host& host_;
  const kva::Context& context_;
  kva::Context one_thread_;
  std::map<int64_t, SlotPool> pools_;  // by the size of their slots
  std::map<CacheLayer, Layer> layers_;
  int64_t nodes_prepared_ = 0;
  Unfinished unfinished_;
  CopiedKeys keys_;
  Retention retention_;
  std::vector<float> results_;  // the copies' output, and both parts' log-sum-exps
};

}  // namespace kvattn::ggml
