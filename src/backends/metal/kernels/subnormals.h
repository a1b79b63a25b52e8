// Arithmetic that keeps f32 subnormals, for encoders whose bytes must be the reference's. Metal may
// flush them, so tiny values are worked on at 2^64 times their size.

namespace msl {

constant constexpr float kRaise = 65536.0F * 65536 * 65536 * 65536;
constant constexpr float kLeastRaised = 1 / kRaise / (1 << 21);  // from 2^-149

METAL_FUNC bool is_tiny(float value) { return fabs(value) < 1 / kRaise; }

METAL_FUNC float raised(float value) {
  const uint bits = as_type<uint>(value);
  if ((bits & 0x7F800000) != 0) return value * kRaise;
  return as_type<float>(as_type<uint>(float(bits & 0x7FFFFF) * kLeastRaised) | (bits & 0x80000000));
}

// `lost` has the sign of what rounding took off `value`, and settles a tie.
METAL_FUNC float lowered(float value, float lost) {
  const float steps = fabs(value) * (1 / kLeastRaised);
  if (!(steps < 1 << 23)) return value * (1 / kRaise);
  const uint whole = uint(steps);
  const float rest = steps - float(whole);
  const bool tie_goes_up = lost == 0 ? (whole & 1) != 0 : (lost < 0) == (value < 0);
  const bool goes_up = rest > 0.5F || (rest == 0.5F && tie_goes_up);
  return as_type<float>((goes_up ? whole + 1 : whole) | (as_type<uint>(value) & 0x80000000));
}

METAL_FUNC float plus(float a, float b) {
  return is_tiny(a) && is_tiny(b) ? lowered(raised(a) + raised(b), 0) : a + b;
}
METAL_FUNC float minus(float a, float b) {
  return is_tiny(a) && is_tiny(b) ? lowered(raised(a) - raised(b), 0) : a - b;
}

// In these two, `b` must not be tiny, unless it is a factor of 0.
METAL_FUNC float times(float a, float b) {
  if (!is_tiny(a)) return a * b;
  const float product = raised(a) * b;
  return lowered(product, fma(raised(a), b, -product));
}
METAL_FUNC float over(float a, float b) {
  if (!is_tiny(a)) return a / b;
  const float quotient = raised(a) / b;
  return lowered(quotient, fma(-quotient, b, raised(a)) * b);
}

// 0 gives 0.
METAL_FUNC float inverse_of(float value) {
  if (!is_tiny(value)) return 1 / value;
  return raised(value) == 0 ? 0 : kRaise / raised(value);
}

}  // namespace msl
