// Small pieces that all kernels use.

namespace msl {

constant constexpr int kLanes = 32;
constant constexpr int kUtilityThreads = 128;
constant constexpr float kHidden = -INFINITY;
constant constexpr float kLog2E = 1.44269504F;
constant constexpr float kLn2 = 0.693147181F;

template <typename T>
METAL_FUNC T least(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
METAL_FUNC T greatest(T a, T b) {
  return b > a ? b : a;
}
template <typename T>
METAL_FUNC T clamped(T value, T low, T high) {
  return least(greatest(value, low), high);
}

METAL_FUNC float exponential(float x) { return fast::exp2(x * kLog2E); }
METAL_FUNC float from_half_bits(uint bits) { return float(as_type<half>(ushort(bits))); }

// The language leaves a NaN's bits open, and these give the CPU's.
METAL_FUNC ushort to_half_bits(float value) {
  return isnan(value) ? ushort((as_type<uint>(value) >> 16 & 0x8000) | 0x7E00)
                      : as_type<ushort>(half(value));
}

METAL_FUNC ushort to_brain_bits(float value) {
  const uint bits = as_type<uint>(value);
  return ushort(isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// These two are as Minifloat in formats/scalars.h, which explains them.
METAL_FUNC float from_minifloat(Format format, uint code) {
  const uint magnitude = code & 0x7F;
  const uint bits = magnitude == 0x7F ? 0x7E00 : magnitude << (10 - format.low.bits);
  return from_half_bits((code & 0x80) << 8 | bits) * float(1 << (15 - format.zero));
}

METAL_FUNC uchar to_minifloat(Format format, float value) {
  const uint least_normal = 128 - format.zero;
  const uint magnitude = as_type<uint>(value) & 0x7FFFFFFF;
  const uint exponent = least(magnitude >> 23, least_normal);
  const uint rebiased = magnitude - ((exponent - 1) << 23);
  const uint shift = least(least_normal + 23 - format.low.bits - exponent, 31U);
  const uint rounded = (rebiased + (1U << (shift - 1)) - 1 + (rebiased >> shift & 1)) >> shift;
  if (magnitude > 0x7F800000) return 0x7F;
  return uchar(least(rounded, 0x7EU) | (as_type<uint>(value) >> 24 & 0x80));
}

METAL_FUNC void barrier() { threadgroup_barrier(mem_flags::mem_threadgroup); }

// ---- Device memory. Rows start at even addresses, so wider values travel as packed shorts. ----

template <typename T>
METAL_FUNC T load(const device uchar* from) {
  KVATTN_READS(T, from);
  return *reinterpret_cast<const device T*>(from);
}
template <typename T>
METAL_FUNC void store(device uchar* to, T value) {
  KVATTN_WRITES(T, to);
  *reinterpret_cast<device T*>(to) = value;
}

METAL_FUNC uint load_word(const device uchar* from) {
  return as_type<uint>(ushort2(load<packed_ushort2>(from)));
}
METAL_FUNC uint2 load_two_words(const device uchar* from) {
  return as_type<uint2>(ushort4(load<packed_ushort4>(from)));
}

METAL_FUNC float load_float(int format, const device uchar* row, long index) {
  if (format == kF32) return as_type<float>(load_word(row + 4 * index));
  const uint bits = load<ushort>(row + 2 * index);
  return format == kF16 ? from_half_bits(bits) : as_type<float>(bits << 16);
}

METAL_FUNC void store_float(int format, device uchar* row, long index, float value) {
  if (format == kF32) {
    store(row + 4 * index, packed_ushort2(as_type<ushort2>(value)));
  } else {
    store(row + 2 * index, format == kF16 ? to_half_bits(value) : to_brain_bits(value));
  }
}

METAL_FUNC long load_index(constant Indices& indices, long at) {
  return indices.width == 4 ? long(load<int>(indices.data + 4 * at))
                            : load<long>(indices.data + 8 * at);
}

// ---- Rows ----

struct RowIndex {
  long batch, head, token;
};

METAL_FUNC long offset_of(constant Operand& operand, RowIndex at) {
  return at.batch * operand.batch_stride + at.head * operand.head_stride +
         at.token * operand.token_stride;
}
METAL_FUNC device uchar* row_of(constant Operand& operand, RowIndex at) {
  return operand.data + offset_of(operand, at);
}
METAL_FUNC float load_scalar(constant Operand& scalars, RowIndex at) {
  return load_float(kF32, row_of(scalars, at), 0);
}

METAL_FUNC RowIndex row_at(constant RowRange& rows, int index) {
  const long row = rows.first + index;
  return {row / rows.heads / rows.tokens, row % rows.heads, row / rows.heads % rows.tokens};
}

// ---- Faults ----

METAL_FUNC bool is_refused(const device uchar* refusal) {
  return refusal != nullptr && load<int>(refusal) != 0;
}

// Refuses the call. True for the first fault since the last synchronisation, whose other fields
// the thread then fills in.
METAL_FUNC bool report(device Fault* fault, device uchar* refusal, int kind, RowIndex at) {
  store(refusal, 1);
  int before = kNoFault;
  while (!atomic_compare_exchange_weak_explicit(&fault->kind, &before, kind, memory_order_relaxed,
                                                memory_order_relaxed)) {
    if (before != kNoFault) return false;
  }
  fault->batch = at.batch;
  fault->head = at.head;
  fault->token = at.token;
  return true;
}

}  // namespace msl
