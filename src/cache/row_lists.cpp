#include "cache/row_lists.h"

#include "cache/segments.h"
#include "core/error.h"

namespace kvattn::cache {

IndexView RowLists::view_of(const kva_attention& attention, Handles handles) {
  if (attention.key_rows.type == 0 && attention.key_rows.data.handle == nullptr) return {};
  if (handles.memory != KVA_MEMORY_HOST) {
    fail(KVA_UNSUPPORTED,
         "key_rows is given, but the cache is on a GPU, which takes no row lists; hide the other "
         "tokens with a mask");
  }
  const auto refuse = [](const auto&... what) {
    fail(KVA_UNSUPPORTED, what..., ", but with key_rows a cache's keys have no positions; ",
         "list only what the queries see, or give a mask");
  };
  if (attention.window != KVA_WINDOW_ALL)
    refuse("window is ", attention.window, " and not KVA_WINDOW_ALL");
  if (attention.alibi_max_bias > 0) refuse("alibi_max_bias is ", attention.alibi_max_bias);
  if (attention.query_positions.type != 0) refuse("query_positions is given");
  return optional_view_of("key_rows", attention.key_rows, handles);
}

void RowLists::check_entries(const Problem& call) const {
  for (int64_t i = 0; i < batch_.count; ++i) {
    const Range held = batch_.history(i).held();
    for (int64_t key = 0; key < call.list_length; ++key) {
      const int64_t token = call.key_rows[call.list_start(i) + key];
      if (token < 0 || (token >= held.begin && token < held.end)) continue;
      fail(KVA_INVALID_ARGUMENT, "key_rows names token ", token, " in entry ", key, " of list ", i,
           ", but sequence ", batch_.sequence(i), " of layer ", batch_.layer_number,
           " holds those from ", held.begin, " up to ", held.end,
           token < held.begin ? "; its ring has dropped the others" : "");
    }
  }
}

void RowLists::describe(Range sequences, Problem& problem) const {
  const PageLayout& sealed = batch_.layer.sealed;
  problem.k = {{1, sealed.heads, problem.k.tokens, sealed.keys.padded}, "k", &formats::f32};
  problem.v = {{1, sealed.heads, problem.v.tokens, sealed.values.padded}, "v", &formats::f32};
  IndexView& lists = problem.key_rows;
  if (lists.data != nullptr) lists.data += problem.list_start(sequences.begin) * lists.width;
  lists.count = sequences.size() * problem.list_length;
  problem.listed_rows = this;
}

StoredRow RowLists::find(bool is_keys, const RowIndex& at) const {
  const Layer& layer = batch_.layer;
  const History& history = batch_.history(first_ + at.batch);
  const Range first = history.sealed.first;
  const Segment segment = at.token >= history.sealed.end                    ? kOpen
                          : at.token >= first.begin && at.token < first.end ? kFirst
                                                                            : kSealed;
  const PageLayout& layout = layout_of(layer, segment);
  const Side& side = is_keys ? layout.keys : layout.values;
  std::byte* page = page_of(history, segment, at.token).address;
  const int64_t cell = segment == kFirst ? at.token - first.begin : at.token % kPageTokens;

  StoredRow row{side.format, side.padded};
  int64_t number = cell * layout.heads + at.head;
  if (const PageOrder* order = layout.order_of(side, backend_)) {
    row.place_in_block = cell % order->block_tokens;
    number = (cell - row.place_in_block) * layout.heads + at.head * order->block_tokens;
  }
  row.data = page + side.offset + number * side.row_bytes();
  if (is_keys && segment == kSealed) {
    if (const View means = layout.statistics(page)) row.mean = means.row({0, at.head, 0});
  }
  if (side.rotation == 0)
    row.rotation = (is_keys ? layer.sealed.keys : layer.sealed.values).rotation;
  return row;
}

}  // namespace kvattn::cache
