#include "cache/records.h"

#include <array>

#include "formats/scalars.h"

namespace kvattn::cache {
namespace {

// Entry [n][byte] is what a byte followed by n zeros adds to zlib's CRC-32.
constexpr auto kChecksumTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1) * 0xEDB88320;
      table[byte] = remainder;
    }
  }
  return tables;
}();

uint32_t extend_checksum(uint32_t checksum, std::span<const std::byte> bytes) {
  uint32_t remainder = ~checksum;
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    const uint64_t eight = kvattn::read<uint64_t>(bytes.data()) ^ remainder;
    remainder = 0;
    for (int i = 0; i < 8; ++i) remainder ^= kChecksumTables[7 - i][eight >> 8 * i & 0xFF];
  }
  for (const std::byte byte : bytes)
    remainder =
        remainder >> 8 ^ kChecksumTables[0][(remainder ^ std::to_integer<uint32_t>(byte)) & 0xFF];
  return ~remainder;
}

void check_stream(const kva_stream& stream, const char* name, bool has_callback) {
  require(stream.bytes >= 0, "stream has ", stream.bytes, " bytes, which is negative");
  require(stream.data == nullptr || !has_callback, "stream has both data and ", name, "; give one");
  require(stream.data != nullptr || has_callback, "stream has neither data nor ", name);
}

void check_transfer(const char* name, int64_t moved, int64_t count) {
  if (moved < 0) fail(KVA_CANCELLED, "the stream's ", name, " has failed");
  require(moved <= count, "the stream's ", name, " returned ", moved, " when given ", count,
          " bytes");
}

}  // namespace

RecordWriter::RecordWriter(const kva_stream* stream, const Cancellation& cancellation)
    : stream_(stream), cancellation_(cancellation) {
  if (stream != nullptr) check_stream(*stream, "write", stream->write != nullptr);
}

void RecordWriter::add(const void* data, int64_t count) {
  bytes_ += count;
  if (is_counting()) return;
  const auto* first = static_cast<const std::byte*>(data);
  record_.insert(record_.end(), first, first + count);
}

void RecordWriter::end_record() {
  checksum_ = extend_checksum(checksum_, record_);
  add(&checksum_, sizeof checksum_);
  if (is_counting()) return;
  if (cancellation_.requested()) fail_as_cancelled();
  if (stream_->data != nullptr)
    std::ranges::copy(record_, static_cast<std::byte*>(stream_->data) + bytes_ - record_.size());
  for (std::span left(record_); stream_->data == nullptr && !left.empty();) {
    const int64_t moved = stream_->write(stream_->user, left.data(), std::ssize(left));
    check_transfer("write", moved, std::ssize(left));
    require(moved != 0, "the stream has no more room after ", bytes_ - std::ssize(left), " bytes");
    left = left.subspan(moved);
  }
  record_.clear();
}

RecordReader::RecordReader(const kva_stream& stream, const Cancellation& cancellation)
    : stream_(stream), cancellation_(cancellation) {
  check_stream(stream, "read", stream.read != nullptr);
}

void RecordReader::set_size(int64_t bytes) {
  expect(bytes >= position_, "its size");
  size_ = bytes;
  const bool is_known = stream_.data != nullptr || stream_.bytes != 0;
  require(!is_known || stream_.bytes >= bytes, "the saved cache is cut short: it has ",
          stream_.bytes, " of its ", bytes, " bytes");
}

int64_t RecordReader::transfer(std::byte* to, int64_t count) {
  expect(count <= size_ - position_, "its size");
  int64_t done = 0;
  if (stream_.data != nullptr) {
    done = std::min(count, stream_.bytes - position_);
    std::copy_n(static_cast<const std::byte*>(stream_.data) + position_, done, to);
  }
  for (int64_t moved = 1; stream_.data == nullptr && done < count && moved != 0; done += moved) {
    moved = stream_.read(stream_.user, to + done, count - done);
    check_transfer("read", moved, count - done);
  }
  position_ += done;
  return done;
}

void RecordReader::require_whole(bool is_whole) const {
  require(is_whole, "the saved cache is cut short: it ends after ", position_, " bytes");
}

std::span<const std::byte> RecordReader::read_some(int64_t count) {
  constexpr int64_t kFirstPiece = 1 << 20;
  int64_t done = 0;
  for (bool has_more = true; has_more && done < count;) {
    const int64_t piece = std::min(count - done, std::max(done, kFirstPiece));
    if (std::ssize(buffer_) < done + piece) buffer_.resize(done + piece);
    const int64_t moved = transfer(&buffer_[done], piece);
    has_more = moved == piece;
    done += moved;
  }
  const auto bytes = std::span<const std::byte>(buffer_).first(done);
  checksum_ = extend_checksum(checksum_, bytes);
  return bytes;
}

std::span<const std::byte> RecordReader::read(int64_t count) {
  const std::span bytes = read_some(count);
  require_whole(std::ssize(bytes) == count);
  return bytes;
}

int64_t RecordReader::read_number() { return kvattn::read<int64_t>(read(8).data()); }

void RecordReader::end_record() {
  std::array<std::byte, sizeof checksum_> stored{};
  require_whole(transfer(stored.data(), stored.size()) == stored.size());
  expect(kvattn::read<uint32_t>(stored.data()) == checksum_, "a checksum");
  if (cancellation_.requested()) fail_as_cancelled();
}

void RecordReader::expect(bool holds, const char* what) const {
  require(holds, "the saved cache is damaged: ", what, " is wrong, before byte ", position_);
}

}  // namespace kvattn::cache
