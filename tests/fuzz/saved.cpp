// The reader of saved caches. Changed files get right checksums, or it would never look further.
#include "fuzz.h"
#include "tests/cache_subject.h"

namespace kvattn::fuzz {
namespace {

using namespace testing::caches;

uint32_t crc32(uint32_t earlier, std::span<const char> bytes) {
  uint32_t remainder = ~earlier;
  for (const char byte : bytes) {
    remainder ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1) * 0xEDB88320;
  }
  return ~remainder;
}

// Without their checksums. A cache writes one at a time.
std::vector<Bytes> records_of(const kva::Cache& cache) {
  std::vector<Bytes> records;
  auto stream = kva::make<kva_stream>();
  stream.user = &records;
  stream.write = [](void* user, const void* data, int64_t count) {
    const auto* first = static_cast<const char*>(data);
    static_cast<std::vector<Bytes>*>(user)->emplace_back(first, first + count - 4);
    return count;
  };
  cache.save(KVA_ALL_SEQUENCES, stream);
  return records;
}

void change(Input& input, Bytes& record) {
  const int64_t words = std::ssize(record) / 8;
  char* at =
      &record[8 * input.between(0, input.one_in(4) ? words - 1 : std::min<int64_t>(words - 1, 7))];
  int64_t number = 0;
  std::memcpy(&number, at, 8);
  number = input.one_in(2)
               ? static_cast<int64_t>(static_cast<uint64_t>(number) + input.between(-130, 130))
               : input.any_of<int64_t>({0, 1, 2, -1, 128, 1024, 65536, int64_t{1} << 20,
                                        int64_t{1} << 40, INT64_MAX, INT64_MIN});
  std::memcpy(at, &number, 8);
}

Bytes joined(const std::vector<Bytes>& records) {
  Bytes bytes;
  uint32_t checksum = 0;
  for (const Bytes& record : records) {
    checksum = crc32(checksum, record);
    bytes.insert(bytes.end(), record.begin(), record.end());
    for (int i = 0; i < 4; ++i) bytes.push_back(static_cast<char>(checksum >> 8 * i));
  }
  return bytes;
}

// Whatever was loaded must be fit for use.
void use(const kva::Cache& cache) {
  const kva_cache_layer layer = cache.layer(0);
  const Array keys(KVA_FORMAT_F32, {1, layer.heads, 140, layer.key_size});
  const Array values(KVA_FORMAT_F32, {1, layer.heads, 140, layer.value_size});
  for (int64_t i = 0; i < cache.info().sequences; ++i) {
    const Selection own = Selection::even({i}, 140);
    cache.append(own.batch(), keys.tensor(), values.tensor());
    cache.attend(own.batch(), kva::attention(token_range(keys.tensor(), 0, 1), {}, {},
                                             token_range(values.tensor(), 0, 1)));
  }
}

}  // namespace

void saved_cache(Input& input) {
  const kva::Context& context = input.context();
  Subject subject(context, layer_of(input.any_cache_format(), 16, 0, input.any_of({0, 0, 50})));
  subject.append(one(input.any_of({360, 5, 230})));
  subject.answer(one(3));
  subject.reorder({0, 0});
  subject.append(one(input.between(1, 3)));
  if (subject.cache.dropped() == 0) subject.truncate(1, input.between(0, 330));

  std::vector<Bytes> records = records_of(subject.cache);
  expect(joined(records) == saved(subject.cache), "the checksums are zlib's");
  for (int64_t left = input.between(1, 3); left > 0; --left)
    change(input, records[input.between(0, std::ssize(records) - 1)]);
  const Bytes bytes = joined(records);
  try {
    const kva::Cache loaded(context, kva::buffer_stream(bytes.data(), std::ssize(bytes)), nullptr);
    expect(loaded.saved_bytes() <= std::ssize(bytes), "a loaded cache is no larger than its file");
    use(loaded);
  } catch (const kva::Error& error) {
    expect(error.status() != KVA_INTERNAL_ERROR && error.status() != KVA_OUT_OF_MEMORY,
           "a plain refusal");
  }
}

}  // namespace kvattn::fuzz
