// IEEE 754 arithmetic, for encoders whose bytes must be the reference's. Vulkan may flush
// subnormals, and rounds neither quotients nor roots correctly, so those cases run in integers.

// Finite, and with the top bit of `digits` at 2^23 unless it is zero.
struct Number {
  uint sign, digits;
  int exponent;  // of the last place
};

Number number_of(float value) {
  const uint magnitude = magnitude_bits(value);
  const int biased = int(magnitude >> 23);
  const uint digits = magnitude & 0x7FFFFFu | (biased != 0 ? 0x800000u : 0);
  const int shift = 23 - findMSB(digits);
  return Number(floatBitsToUint(value) & 0x80000000u, digits << shift,
                max(biased, 1) - 150 - shift);
}

// digits * 2^exponent to the nearest f32. Digits that were lost must have left their last bit set.
float rounded(uint sign, uint64_t digits, int exponent) {
  if (digits == 0) return uintBitsToFloat(sign);
  const uvec2 halves = unpackUint2x32(digits);
  const int top = halves.y != 0 ? 32 + findMSB(halves.y) : findMSB(halves.x);
  const int last_place = max(exponent + top - 23, -149);
  const int dropped = min(last_place - exponent, 62);
  if (dropped > 0) {
    digits = digits + (1ul << dropped - 1) - 1 + (digits >> dropped & 1) >> dropped;
  } else {
    digits <<= -dropped;
  }
  const uint magnitude = (uint(min(last_place + 149, 254)) << 23) + uint(digits);
  return uintBitsToFloat(sign | min(magnitude, 0x7F800000u));
}

bool is_zero(float value) { return magnitude_bits(value) == 0; }
bool is_below(float value, int exponent) {
  return !is_zero(value) && exponent_of(magnitude_bits(value)) < exponent;
}

// Integers in the order of the values, with both zeros as one.
int rank_of(float value) {
  return floatBitsToInt(value) < 0 ? -int(magnitude_bits(value)) : floatBitsToInt(value);
}

float times(float a, float b) {
  precise float product = a * b;
  if (!(is_below(a, -62) || is_below(b, -62)) || !is_finite(a) || !is_finite(b)) return product;
  const Number x = number_of(a), y = number_of(b);
  return rounded(x.sign ^ y.sign, uint64_t(x.digits) * y.digits, x.exponent + y.exponent);
}

float plus(float a, float b) {
  precise float sum = a + b;
  // Beside a value of 2^-64, a subnormal is lost in rounding.
  const uint greater = max(magnitude_bits(a), magnitude_bits(b));
  if (greater == 0 || exponent_of(greater) >= -64) return sum;
  // Scaled up, both are normal. A sum that is subnormal is exact.
  const Number x = number_of(a), y = number_of(b);
  precise float scaled =
      uintBitsToFloat(x.sign | (x.digits == 0 ? 0 : (x.exponent + 213 << 23) + x.digits)) +
      uintBitsToFloat(y.sign | (y.digits == 0 ? 0 : (y.exponent + 213 << 23) + y.digits));
  const Number whole = number_of(scaled);
  return rounded(whole.sign, whole.digits, whole.exponent - 64);
}

float minus(float a, float b) { return plus(a, uintBitsToFloat(floatBitsToUint(b) ^ 0x80000000u)); }

float over(float a, float b) {
  if (is_zero(b) || !is_finite(a) || !is_finite(b)) return a / b;
  const Number x = number_of(a), y = number_of(b);
  const uint64_t dividend = uint64_t(x.digits) << 27;
  const uint64_t quotient = dividend / y.digits;
  const uint lost = quotient * y.digits != dividend ? 1 : 0;
  return rounded(x.sign ^ y.sign, quotient | lost, x.exponent - y.exponent - 27);
}

// Of a value that is not negative.
float root_of(float value) {
  if (is_zero(value) || !is_finite(value)) return value;
  const Number x = number_of(value);
  const int shift = 28 + (x.exponent & 1);
  const uint64_t square = uint64_t(x.digits) << shift;
  uint root = 0;
  [[dont_unroll]] for (uint bit = 1u << 26; bit != 0; bit >>= 1) {
    if (uint64_t(root | bit) * (root | bit) <= square) root |= bit;
  }
  return rounded(0, root | (uint64_t(root) * root != square ? 1 : 0), (x.exponent - shift) / 2);
}
