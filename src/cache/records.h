// A saved cache is a series of records. Each is followed by the CRC-32 of all records so far.
#pragma once

#include <span>
#include <vector>

#include "core/cancellation.h"

namespace kvattn::cache {

class RecordWriter {
 public:
  // Without a stream, it only counts.
  RecordWriter(const kva_stream* stream, const Cancellation& cancellation);

  [[nodiscard]] bool is_counting() const { return stream_ == nullptr; }
  [[nodiscard]] int64_t bytes() const { return bytes_; }

  // `data` may be null while counting.
  void add(const void* data, int64_t count);
  void add(std::initializer_list<int64_t> numbers) {
    add(numbers.begin(), 8 * std::ssize(numbers));
  }
  void end_record();

 private:
  const kva_stream* stream_;
  Cancellation cancellation_;
  std::vector<std::byte> record_;
  int64_t bytes_ = 0;
  uint32_t checksum_ = 0;
};

// Its memory grows only as bytes arrive. What it gives is unchecked until end_record().
class RecordReader {
 public:
  RecordReader(const kva_stream& stream, const Cancellation& cancellation);

  [[nodiscard]] int64_t position() const { return position_; }
  // Nothing beyond so many bytes will be read. Throws if the stream is known to have fewer.
  void set_size(int64_t bytes);

  // Up to `count` bytes. Each result lasts until the next read.
  std::span<const std::byte> read_some(int64_t count);
  std::span<const std::byte> read(int64_t count);
  int64_t read_number();
  void end_record();

  // Throws unless the file `holds` to what it says of itself.
  void expect(bool holds, const char* what) const;

 private:
  int64_t transfer(std::byte* to, int64_t count);
  void require_whole(bool is_whole) const;

  const kva_stream& stream_;
  Cancellation cancellation_;
  std::vector<std::byte> buffer_;
  int64_t position_ = 0, size_ = INT64_MAX;
  uint32_t checksum_ = 0;
};

}  // namespace kvattn::cache
