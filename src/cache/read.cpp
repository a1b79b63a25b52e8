#include "cache/read.h"

#include "cache/segments.h"
#include "core/error.h"
#include "core/float_mode.h"
#include "formats/codec.h"

namespace kvattn::cache {
namespace {

// `cells` of a page go to the tokens of `to` from `first` on. `means` may be absent.
void decode_cells(const View& rows, const View& means, int rotation, Range cells, const View& to,
                  int64_t first) {
  std::array<float, kMaxHeadSize> values{};
  std::array<float, kMaxHeadSize> mean{};
  for (int64_t head = 0; to && head < rows.heads; ++head) {
    if (means) decode_row(*means.format, means.row({0, head, 0}), means.size, mean.data());
    for (int64_t cell = cells.begin; cell < cells.end; ++cell) {
      decode_row(*rows.format, rows.row({0, head, cell}), rows.size, values.data());
      for (int64_t i = 0; i < means.size; ++i) values[i] += mean[i];
      rotate_runs(values.data(), rows.size, rotation, Direction::inverse);
      encode_row(*to.format, values.data(), to.size, to.row({0, head, first + cell - cells.begin}));
    }
  }
}

}  // namespace

void read_tokens(Cache& cache, int64_t layer_number, int64_t sequence, int64_t first,
                 const kva_tensor* keys, const kva_tensor* values, const RowLaunch& how) {
  const History& history = cache.history(layer_number, sequence);
  const Layer& layer = cache.layer_at(layer_number);
  const View k = keys == nullptr ? View{} : view_of("keys", *keys, {});
  const View v = values == nullptr ? View{} : view_of("values", *values, {});
  const int64_t count = (k ? k : v).tokens;
  require_shape(k, {1, layer.heads, count, layer.open.keys.size});
  require_shape(v, {1, layer.heads, count, layer.open.values.size});
  for (const View* view : {&k, &v}) {
    require_float(*view);
    require_writable(*view);
  }
  require_apart(k, {&v});
  require(first >= history.held().begin && first <= history.length - count, count, " tokens from ",
          first, " on were asked for, but sequence ", sequence, " of layer ", layer_number,
          " holds those from ", history.held().begin, " up to ", history.length);

  const FloatMode mode(Subnormals::keep);
  HostPage& page = cache.scratch().exact;
  for (const Segment segment : {kBeforeFirst, kFirst, kSealed, kOpen}) {
    const PageLayout& layout = layout_of(layer, segment);
    const SegmentKeys own = keys_of(history, segment, 0);
    const Range wanted = own.tokens.within({first, first + count});
    if (wanted.empty()) continue;
    for (int64_t start = own.base + round_down(wanted.begin - own.base, kPageTokens);
         start < wanted.end; start += kPageTokens) {
      if (how.cancellation.requested()) fail_as_cancelled();
      page.look_at(layout, page_of(history, segment, start), how.queue);
      const Range cells = cells_of(wanted, start);
      const View means = &layout == &layer.sealed ? page.statistics() : View{};
      const int64_t to = start + cells.begin - first;
      decode_cells(page.keys(), means, layout.keys.rotation, cells, k, to);
      decode_cells(page.values(), {}, layout.values.rotation, cells, v, to);
    }
  }
}

}  // namespace kvattn::cache
