// Q.K in packed integer dot products, for a K whose blocks of 32 have whole levels.

// OpSDot on four signed bytes. Older compilers lack GL_EXT_integer_dot_product.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019],
                  id = 4450)
int dot_bytes(uint a, uint b, spirv_literal int packed_format);

shared uvec2 key_levels[kKeys * kPaddedUnits];  // signed bytes
shared vec2 key_headers[kKeys * kSlices];

// A slice of Q is step * (256 * high + low). One byte would miss the bound with outlier channels.
struct Query {
  uint high[8], low[8];
  float step, sum;
};
Query queries[kBlockRows];

uint packed(ivec4 bytes) {
  const uvec4 placed = (uvec4(bytes) & 0xFFu) << uvec4(0, 8, 16, 24);
  return placed.x | placed.y | placed.z | placed.w;
}

void hold_query(int i) {
  Unit units[4];
  float peak = 1e-30;
  queries[i].sum = 0;
  [[unroll]] for (int unit = 0; unit < 4; ++unit) {
    units[unit] = query_unit(i, unit);
    peak = max(peak, peak_of(units[unit]));
    queries[i].sum += sum_of(units[unit][0] + units[unit][1]);
  }
  const float kMost = 127 * 257;
  queries[i].step = isnan(queries[i].sum) ? kNan : peak / kMost;
  [[unroll]] for (int quad = 0; quad < 8; ++quad) {
    const ivec4 whole = ivec4(roundEven(units[quad / 2][quad % 2] * (kMost / peak)));
    queries[i].high[quad] = packed(whole + 128 >> 8);
    queries[i].low[quad] = packed(whole);
  }
}

void put_keys(Raw raw, int key, int unit) {
  const Format format = key_format();
  uvec2 codes = codes_of(format, raw, unit);
  if (format.level_count != 0) {
    codes =
        uvec2(packed(ivec4(levels_of(keys(), codes.x))), packed(ivec4(levels_of(keys(), codes.y))));
  } else if (format.zero != 0) {
    codes = (codes | 0x80808080u) - format.zero * 0x01010101u ^ 0x80808080u;
  }
  key_levels[key * kPaddedUnits + unit] = codes;
  if (unit % 4 == 0) key_headers[key * kSlices + unit / 4] = scale_and_minimum(raw);
}

vec4 scores[kBlockRows];

void score(int first_key) {
  [[unroll]] for (int j = 0; j < 4; ++j) {
    const int block = (first_key + j) * kSlices + slice();
    const vec2 header = key_headers[block];
    uvec2 codes[4];
    [[unroll]] for (int unit = 0; unit < 4; ++unit) codes[unit] = key_levels[4 * block + unit];
    [[unroll]] for (int i = 0; i < kBlockRows; ++i) {
      int sum = 0;
      [[unroll]] for (int quad = 0; quad < 8; ++quad)
        sum += dot_bytes(queries[i].high[quad], codes[quad / 2][quad % 2], 0);
      sum *= 256;
      [[unroll]] for (int quad = 0; quad < 8; ++quad)
        sum += dot_bytes(queries[i].low[quad], codes[quad / 2][quad % 2], 0);
      scores[i][j] = float(sum) * header.x * queries[i].step;
      if (key_formatMinimumOffset != 0) scores[i][j] += header.y * queries[i].sum;
    }
  }
}
