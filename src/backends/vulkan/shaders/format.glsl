// A format as gpu/shader_blocks.h hands it over, from the description in formats/format.h.
const int kMagnitude = 3, kPeak = 4, kRange = 5, kFitted = 6, kRotated = 7;  // Encoding

struct Plane {
  int offset, bits, split_halves;
};

struct Format {
  int id, encoding, block_values, block_bytes, minimum_offset, zero, level_count;
  Plane low, high;
};

bool is_float(Format format) { return format.block_values == 1; }

// Declares `name` as a format whose fields are the 13 specialization constants from `first` on.
#define CONSTANT_FORMAT(name, first)                                                       \
  layout(constant_id = first) const int name##Id = 1;                                      \
  layout(constant_id = first + 1) const int name##Encoding = 0;                            \
  layout(constant_id = first + 2) const int name##BlockValues = 1;                         \
  layout(constant_id = first + 3) const int name##BlockBytes = 4;                          \
  layout(constant_id = first + 4) const int name##MinimumOffset = 0;                       \
  layout(constant_id = first + 5) const int name##Zero = 0;                                \
  layout(constant_id = first + 6) const int name##LevelCount = 0;                          \
  layout(constant_id = first + 7) const int name##LowOffset = 0;                           \
  layout(constant_id = first + 8) const int name##LowBits = 0;                             \
  layout(constant_id = first + 9) const int name##LowSplit = 0;                            \
  layout(constant_id = first + 10) const int name##HighOffset = 0;                         \
  layout(constant_id = first + 11) const int name##HighBits = 0;                           \
  layout(constant_id = first + 12) const int name##HighSplit = 0;                          \
  Format name() {                                                                          \
    return Format(name##Id, name##Encoding, name##BlockValues, name##BlockBytes,           \
                  name##MinimumOffset, name##Zero, name##LevelCount,                       \
                  Plane(name##LowOffset, name##LowBits, name##LowSplit),                   \
                  Plane(name##HighOffset, name##HighBits, name##HighSplit));               \
  }
