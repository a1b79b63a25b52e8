#include "core/view.h"

#include "core/device.h"
#include "core/error.h"

namespace kvattn {
namespace {

// Far beyond any address space, and small enough that sums of a few such numbers cannot overflow.
constexpr int64_t kMaxMagnitude = int64_t{1} << 59;

struct Axis {
  const char* name;
  int64_t extent, stride;
};

std::array<Axis, 3> axes_of(const View& view) {
  return {{{"batch_stride", view.batches, view.batch_stride},
           {"head_stride", view.heads, view.head_stride},
           {"token_stride", view.tokens, view.token_stride}}};
}

std::array<Axis, 3> axes_by_stride(const View& view) {
  auto axes = axes_of(view);
  std::ranges::sort(axes, {}, [](const Axis& axis) { return std::abs(axis.stride); });
  return axes;
}

// The bytes around the first row that have no gap, relative to it.
Range solid_part(const View& view) {
  Range solid{0, view.row_bytes()};
  for (const Axis& axis : axes_by_stride(view)) {
    if (std::abs(axis.stride) > solid.size()) break;
    (axis.stride < 0 ? solid.begin : solid.end) += (axis.extent - 1) * axis.stride;
  }
  return solid;
}

// From the lowest byte to the highest, relative to the first row.
Range span_of(const View& view) {
  Range span{0, view.row_bytes()};
  for (const Axis& axis : axes_of(view))
    (axis.stride < 0 ? span.begin : span.end) += (axis.extent - 1) * axis.stride;
  return span;
}

// Whether the first row of `other` starts within `view`, at a byte that surely belongs to it.
bool covers_start(const View& view, const View& other) {
  const Range sure = solid_part(view);
  const auto distance = static_cast<int64_t>(reinterpret_cast<uintptr_t>(other.data) -
                                             reinterpret_cast<uintptr_t>(view.data));
  return sure.begin <= distance && distance < sure.end;
}

bool has_bytes(const View& view) { return view.data != nullptr && view.rows() * view.size > 0; }

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  return stream << "(batches " << shape.batches << ", heads " << shape.heads << ", tokens "
                << shape.tokens << ", size " << shape.size << ")";
}

const Format& cache_format_of(const char* name, kva_format number) {
  if (number >= KVA_FORMAT_KV2 && number <= KVA_FORMAT_KV5)
    return *kFormats[kTensorFormats + number - KVA_FORMAT_KV2];
  require_known(number, 1, kTensorFormats, name, " has unknown format ", number,
                "; formats are numbered from 1 to ", kTensorFormats);
  return *kFormats[number - 1];
}

const Format& format_of(const char* name, kva_format number) {
  const Format& format = cache_format_of(name, number);
  require(!format.is_uniform(), name, " has format ", format.name,
          ", which only kvattn's own cache can hold; for a tensor, q4_0 comes close");
  return format;
}

int64_t checked_product(const char* name, int64_t a, int64_t b) {
  int64_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product) && product <= kMaxMagnitude &&
              product >= -kMaxMagnitude,
          name, " overflows: ", a, " times ", b, " is beyond 2^59");
  return product;
}

int64_t checked_row_bytes(const char* name, const Format& format, int64_t values) {
  require(values >= 0, name, " has size ", values, ", which is negative");
  const int64_t bytes = checked_product(name, values / format.block_values, format.block_bytes());
  require(values % format.block_values == 0, name, " has size ", values, ", but ", format.name,
          " stores blocks of ", format.block_values, "; pad it to ",
          round_up(values, format.block_values), " or use f16");
  return format.header_bytes() + bytes;
}

std::byte* address_of(const char* name, const kva_buffer& buffer, Handles handles) {
  const bool absent = buffer.handle == nullptr;
  if (buffer.memory != handles.memory &&
      !(buffer.memory == KVA_MEMORY_HOST && (handles.host_too || absent))) {
    fail(KVA_UNSUPPORTED, name, " has memory kind ", buffer.memory, ", but this context takes ",
         std::array{"KVA_MEMORY_HOST", "KVA_MEMORY_DEVICE", "KVA_MEMORY_VULKAN",
                    "KVA_MEMORY_METAL"}[handles.memory]);
  }
  require(buffer.offset >= 0 && buffer.offset <= kMaxMagnitude, name, " has offset ", buffer.offset,
          "; it must be from 0 to 2^59");
  if (absent) return nullptr;
  return (buffer.memory == KVA_MEMORY_HOST ? static_cast<std::byte*>(buffer.handle)
                                           : handles.device->address(buffer.handle)) +
         buffer.offset;
}

void require_within(const char* name, const kva_buffer& buffer, Range bytes, Handles handles) {
  if (buffer.memory == KVA_MEMORY_HOST || buffer.handle == nullptr || bytes.empty()) return;
  const Range used = bytes.within({INT64_MIN, INT64_MAX - buffer.offset}).shifted(buffer.offset);
  const Range whole = handles.device->extent(buffer.handle);
  require(used.within(whole) == used, name, " runs from byte ", used.begin, " to ", used.end,
          " of its buffer, which runs from ", whole.begin, " to ", whole.end);
}

View view_of(const char* name, const kva_tensor& tensor, Handles handles) {
  const View view{
      {tensor.batches, tensor.heads, tensor.tokens, tensor.size},
      name,
      &(handles.takes_uniform_formats ? cache_format_of : format_of)(name, tensor.format),
      address_of(name, tensor.data, handles),
      tensor.batch_stride,
      tensor.head_stride,
      tensor.token_stride,
      tensor.data.handle};
  require(view.batches >= 0 && view.heads >= 0 && view.tokens >= 0, name, " has shape ",
          view.shape(), "; extents cannot be negative");
  int64_t elements = std::max({checked_row_bytes(name, *view.format, view.size), int64_t{1}});
  for (const Axis& axis : axes_of(view)) {
    elements = checked_product(name, elements, std::max<int64_t>(axis.extent, 1));
    checked_product(name, std::max<int64_t>(axis.extent, 1), axis.stride);
  }
  require(view.data != nullptr || !handles.required || view.rows() * view.size == 0, name,
          " has shape ", view.shape(), ", but its handle is null");
  if (has_bytes(view)) require_within(name, tensor.data, span_of(view), handles);
  return view;
}

View optional_view_of(const char* name, const kva_tensor& tensor, Handles handles) {
  const Shape shape{tensor.batches, tensor.heads, tensor.tokens, tensor.size};
  if (tensor.data.handle == nullptr && tensor.format == 0 && shape == Shape{}) return {};
  return view_of(name, tensor, handles);
}

IndexView optional_view_of(const char* name, const kva_indices& indices, Handles handles) {
  if (indices.data.handle == nullptr && indices.type == 0 && indices.count == 0) return {};
  require_known(indices.type, KVA_INDEX_I32, KVA_INDEX_I64, name, " has unknown type ",
                indices.type, "; use KVA_INDEX_I32 or KVA_INDEX_I64");
  require(indices.count >= 0, name, " has count ", indices.count, ", which is negative");
  const IndexView view{name, address_of(name, indices.data, handles),
                       indices.type == KVA_INDEX_I32 ? 4 : 8, indices.count, indices.data.handle};
  require_within(name, indices.data, {0, checked_product(name, view.count, view.width)}, handles);
  require(view.data != nullptr || !handles.required || view.count == 0, name, " has count ",
          view.count, ", but its handle is null");
  return view;
}

View view_of_bytes(const char* name, const std::byte* data, int64_t bytes) {
  return {{1, 1, 1, std::min(bytes, kMaxMagnitude) / 2},
          name,
          &formats::f16,
          const_cast<std::byte*>(data)};
}

void require_shape(const View& view, const Shape& shape) {
  require(!view || view.shape() == shape, view.name, " has shape ", view.shape(),
          ", but must have ", shape);
}

void require_float(const View& view) {
  if (!view) return;
  require(view.format->is_float() && !view.format->is_minifloat(), view.name, " has format ",
          view.format->name, ", but must be f32, f16 or bf16");
}

void require_scalars(const View& view, const Shape& rows) {
  if (!view) return;
  require(view.format == &formats::f32, view.name, " has format ", view.format->name,
          ", but must be f32");
  require_shape(view, {rows.batches, rows.heads, rows.tokens, 1});
}

void require_writable(const View& view) {
  if (!view || view.rows() == 0) return;
  int64_t covered = view.row_bytes();
  for (const Axis& axis : axes_by_stride(view)) {
    require(axis.extent == 1 || std::abs(axis.stride) >= covered, view.name, " has ", axis.name,
            " ", axis.stride, ", so its rows overlap; it must be at least ", covered);
    covered += (axis.extent - 1) * std::abs(axis.stride);
  }
}

void require_apart(const View& output, std::initializer_list<const View*> others) {
  for (const View* other : others) {
    if (!has_bytes(output) || !has_bytes(*other)) continue;
    require(!covers_start(output, *other) && !covers_start(*other, output), output.name,
            " overlaps ", other->name, "; it needs memory of its own");
  }
}

void require_same_or_apart(const View& output, const View& input) {
  const auto same_step = [](const Axis& a, const Axis& b) {
    return a.extent == 1 || a.stride == b.stride;
  };
  if (output.data == input.data && output.format == input.format &&
      std::ranges::equal(axes_of(output), axes_of(input), same_step)) {
    return;
  }
  require_apart(output, {&input});
}

}  // namespace kvattn
