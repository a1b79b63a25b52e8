// The function constants, in the order of Constants in ../tiling.h, which says what they mean.

KVATTN_CONSTANT(kRowWaves, 0);
KVATTN_CONSTANT(kDimWaves, 1);
KVATTN_CONSTANT(kKeySize, 2);
KVATTN_CONSTANT(kValueSize, 3);
KVATTN_CONSTANT(kKeyBlocks, 4);
KVATTN_CONSTANT(kValueBlocks, 5);
KVATTN_CONSTANT(kHalfKeys, 6);
KVATTN_CONSTANT(kFloatKeys, 7);
KVATTN_CONSTANT(kMaskFormat, 8);
KVATTN_CONSTANT(kHasCap, 9);
KVATTN_CONSTANT(kHasAlibi, 10);
KVATTN_CONSTANT(kTermsAt, 11);
KVATTN_CONSTANT(kReferenceAt, 12);
KVATTN_CONSTANT(kExchangeAt, 13);
KVATTN_CONSTANT(kTileAt, 14);

// Declares a format's constants, and a function that gathers them.
#define KVATTN_FORMAT(function, side, first)                      \
  KVATTN_CONSTANT(side##Id, (first) + 0);                         \
  KVATTN_CONSTANT(side##Encoding, (first) + 1);                   \
  KVATTN_CONSTANT(side##BlockValues, (first) + 2);                \
  KVATTN_CONSTANT(side##BlockBytes, (first) + 3);                 \
  KVATTN_CONSTANT(side##MinimumOffset, (first) + 4);              \
  KVATTN_CONSTANT(side##Zero, (first) + 5);                       \
  KVATTN_CONSTANT(side##LevelCount, (first) + 6);                 \
  KVATTN_CONSTANT(side##LowOffset, (first) + 7);                  \
  KVATTN_CONSTANT(side##LowBits, (first) + 8);                    \
  KVATTN_CONSTANT(side##LowSplit, (first) + 9);                   \
  KVATTN_CONSTANT(side##HighOffset, (first) + 10);                \
  KVATTN_CONSTANT(side##HighBits, (first) + 11);                  \
  KVATTN_CONSTANT(side##HighSplit, (first) + 12);                 \
  METAL_FUNC msl::Format function() {                             \
    return {side##Id,                                             \
            side##Encoding,                                       \
            side##BlockValues,                                    \
            side##BlockBytes,                                     \
            side##MinimumOffset,                                  \
            side##Zero,                                           \
            side##LevelCount,                                     \
            {side##LowOffset, side##LowBits, side##LowSplit},     \
            {side##HighOffset, side##HighBits, side##HighSplit}}; \
  }

KVATTN_FORMAT(key_format, kKey, 15)
KVATTN_FORMAT(value_format, kValue, 28)
