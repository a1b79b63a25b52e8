/* kvattn: flash attention that reads any KV cache format in place.
 *
 * Conventions
 *   - A function that can fail returns a kva_status and leaves a message for kva_last_error().
 *     When it refuses its arguments, it has written nothing.
 *   - A struct that begins with struct_size may grow at its end. Zero it and set struct_size to
 *     its sizeof; a field that a later version adds will then keep today's behaviour.
 *     kva_buffer, kva_tensor and kva_indices are embedded in those structs and never change.
 *   - Extents count elements and strides count bytes. Enum values are fixed.
 *   - A field, flag or enum value that only a later version knows gives KVA_UNSUPPORTED.
 */
#ifndef KVATTN_KVATTN_H
#define KVATTN_KVATTN_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define KVA_API __attribute__((visibility("default")))
#else
#define KVA_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define KVA_VERSION_MAJOR 0
#define KVA_VERSION_MINOR 1
#define KVA_VERSION_PATCH 0

/* The version of the library that is running, as "major.minor.patch". */
KVA_API const char* kva_version(void);

/* ---- Statuses ------------------------------------------------------------------------------ */

typedef int32_t kva_status;
enum {
  KVA_OK = 0,
  KVA_INVALID_ARGUMENT = 1,
  KVA_UNSUPPORTED = 2, /* well formed, but beyond this build, backend or machine */
  KVA_WORKSPACE_TOO_SMALL = 3,
  KVA_OUT_OF_MEMORY = 4,
  KVA_CANCELLED = 5, /* outputs may be partly written */
  KVA_INTERNAL_ERROR = 6,
  KVA_DEVICE_ERROR = 7, /* from a GPU's runtime; after a lost device, create a new context */
  KVA_CACHE_FULL = 8
};

KVA_API const char* kva_status_name(kva_status status);

/* Why the latest failed call on this thread failed. Valid until the thread's next failure. */
KVA_API const char* kva_last_error(void);

/* ---- Formats ------------------------------------------------------------------------------- */

typedef int32_t kva_format;
enum {
  KVA_FORMAT_F32 = 1,
  KVA_FORMAT_F16 = 2,
  KVA_FORMAT_BF16 = 3,
  KVA_FORMAT_Q8_0 = 4,
  KVA_FORMAT_Q5_1 = 5,
  KVA_FORMAT_Q5_0 = 6,
  KVA_FORMAT_Q4_1 = 7,
  KVA_FORMAT_Q4_0 = 8,
  KVA_FORMAT_IQ4_NL = 9,
  KVA_FORMAT_TURBO2 = 10,
  KVA_FORMAT_TURBO3 = 11,  /* revision B */
  KVA_FORMAT_TURBO4 = 12,  /* revision B */
  KVA_FORMAT_TURBO3A = 13, /* revision A */
  KVA_FORMAT_TURBO4A = 14, /* revision A */
  KVA_FORMAT_F8_E4M3 = 15  /* OCP's; only for K and V */
};
/* Only for the layers of a kva_cache, which encodes them a page at a time. */
enum { KVA_FORMAT_KV2 = 102, KVA_FORMAT_KV3 = 103, KVA_FORMAT_KV4 = 104, KVA_FORMAT_KV5 = 105 };

typedef struct kva_format_info {
  size_t struct_size;
  const char* name;
  int64_t block_values; /* a row is a whole number of blocks */
  int64_t block_bytes;
  int64_t rotation_values; /* nonzero if the encoder rotates runs of this many values */
  int64_t header_bytes;    /* that a row has ahead of its blocks */
} kva_format_info;

/* The formats of tensors are numbered from 1 to this count. */
KVA_API int32_t kva_format_count(void);
KVA_API kva_status kva_format_describe(kva_format format, kva_format_info* info);
/* Ignores letter case. */
KVA_API kva_status kva_format_from_name(const char* name, kva_format* format);
KVA_API kva_status kva_row_bytes(kva_format format, int64_t values, int64_t* bytes);

/* ---- Operands ------------------------------------------------------------------------------ */

/* On Vulkan, a buffer needs SHADER_DEVICE_ADDRESS usage, and transfer usage for kva_copy. Shaders
 * read whole words, so its size must be a multiple of 4; and an f8_e4m3 row of odd size needs the
 * byte after it to exist, and to be left alone during a call. A buffer is limited by the device's
 * maxMemoryAllocationSize, not by maxStorageBufferRange.
 *
 * On Metal, a buffer may be shared or private. One whose hazards are untracked, as MLX's are, is
 * refused, and so is an operand that leaves its buffer. A command buffer does not retain buffers,
 * so keep them and the context until it has completed. */
typedef int32_t kva_memory;
enum {
  KVA_MEMORY_HOST = 0,   /* the handle is an address in this process */
  KVA_MEMORY_DEVICE = 1, /* the handle is a CUDA or HIP pointer, on the context's device */
  KVA_MEMORY_VULKAN = 2, /* the handle is a VkBuffer with a device address, on that device */
  KVA_MEMORY_METAL = 3   /* the handle is an id<MTLBuffer> whose hazards Metal tracks */
};

typedef struct kva_buffer {
  kva_memory memory;
  void* handle;
  int64_t offset; /* in bytes */
} kva_buffer;

/* Rows of `size` packed values, indexed by batch, head and token. Strides may be in any order,
 * negative or, for an input, zero. On the CPU, rows need no alignment; on a GPU they start at even
 * addresses. An optional tensor is absent when it is zeroed. */
typedef struct kva_tensor {
  kva_buffer data;
  kva_format format;
  int64_t batches, heads, tokens, size;
  int64_t batch_stride, head_stride, token_stride;
} kva_tensor;

typedef int32_t kva_index_type;
enum { KVA_INDEX_I32 = 1, KVA_INDEX_I64 = 2 };

/* A packed array of integers, which on a GPU must be aligned to their size. Absent when zeroed. */
typedef struct kva_indices {
  kva_buffer data;
  kva_index_type type;
  int64_t count;
} kva_indices;

typedef int32_t kva_layout;
enum {
  KVA_TOKEN_MAJOR = 0, /* [batch][token][head][size], as in llama.cpp's cache */
  KVA_HEAD_MAJOR = 1   /* [batch][head][token][size] */
};

/* Describes host memory that has no gaps. `data` may be null and filled in later. */
KVA_API kva_status kva_tensor_init(kva_tensor* tensor, const void* data, kva_format format,
                                   kva_layout layout, int64_t batches, int64_t heads,
                                   int64_t tokens, int64_t size);

/* ---- Contexts ------------------------------------------------------------------------------ */

typedef int32_t kva_backend;
enum {
  KVA_BACKEND_CPU = 0,
  KVA_BACKEND_REFERENCE = 1, /* float64, one thread: for checking answers */
  KVA_BACKEND_CUDA = 2,
  KVA_BACKEND_HIP = 3,
  KVA_BACKEND_VULKAN = 4,
  KVA_BACKEND_METAL = 5
};

/* A way to run: a backend and one of its variants. */
typedef struct kva_target_info {
  size_t struct_size;
  kva_backend backend;
  int32_t device; /* the first that can run it; never a software driver */
  const char* backend_name;
  const char* variant;     /* the instruction set, or a GPU's matrix instruction */
  const char* unavailable; /* why it cannot run on this machine; null if it can */
} kva_target_info;

/* Targets are numbered from 0. Each backend's variants come best first. Describing a GPU's
 * target loads its module and starts its driver. */
KVA_API int32_t kva_target_count(void);
KVA_API kva_status kva_target_describe(int32_t index, kva_target_info* info);

typedef struct kva_device_info {
  size_t struct_size;
  const char* name;
  const char* unavailable; /* why kvattn cannot use it; null if it can */
  int32_t is_software;     /* nonzero for a driver that imitates a GPU on the processor */
  int32_t reserved;
} kva_device_info;

/* A backend's devices are numbered from 0. Vulkan's come discrete first and software last. */
KVA_API kva_status kva_device_count(kva_backend backend, int32_t* count);
KVA_API kva_status kva_device_describe(kva_backend backend, int32_t index, kva_device_info* info);

/* Optional features that an engine has enabled on its Vulkan device. */
enum {
  /* VK_KHR_cooperative_matrix with cooperativeMatrix, shaderFloat16 and vulkanMemoryModel */
  KVA_VULKAN_COOPERATIVE_MATRIX = 1,
  KVA_VULKAN_INTEGER_DOT = 2, /* shaderIntegerDotProduct */
  KVA_VULKAN_HOST_IMPORT = 4  /* VK_EXT_external_memory_host */
};

/* An engine's own Vulkan 1.3 device, which must outlive the context. It has enabled shaderInt64,
 * storageBuffer16BitAccess, uniformBufferStandardLayout, bufferDeviceAddress, subgroupSizeControl,
 * computeFullSubgroups and maintenance4; and with vulkanMemoryModel, also its DeviceScope.
 *
 * A call that is given a command buffer records into it, outside any render pass. It replaces the
 * bound compute pipeline and descriptor sets, and puts barriers against compute and transfer work
 * on both sides. The recording may be submitted any number of times while the context lives, but
 * only to `queue`: use a context for each queue. After submitting it, kva_synchronize waits for it
 * and reports faults in its data. */
typedef struct kva_vulkan_device {
  size_t struct_size;
  void (*get_instance_proc_addr)(void); /* vkGetInstanceProcAddr, cast; null: the system's */
  void* instance;                       /* VkInstance */
  void* physical_device;                /* VkPhysicalDevice */
  void* device;                         /* VkDevice */
  /* A VkQueue that can compute. Nothing else may use it during a call on the context, unless that
   * call is given a command buffer and, if it is attention, has been prepared. */
  void* queue;
  uint32_t queue_family;
  uint32_t features; /* KVA_VULKAN_* */
} kva_vulkan_device;

/* Must call task(argument, i) once for each i in [0, count), on any threads and in any order,
 * and return when all have finished. No callback may throw. */
typedef void (*kva_parallel_for)(void* user, int32_t count, void (*task)(void*, int32_t),
                                 void* argument);

typedef struct kva_context_options {
  size_t struct_size;
  kva_backend backend;
  int32_t device;                /* which of the backend's devices; the CPU has one */
  const char* variant;           /* null: $KVATTN_ISA on the CPU, or else the best available */
  int32_t threads;               /* 0: the library's default */
  kva_parallel_for parallel_for; /* null: the library's threads */
  void* parallel_for_user;
  int32_t allow_software;          /* nonzero if `device` may be a software driver */
  const kva_vulkan_device* vulkan; /* takes the place of `device`; null: kvattn opens its own */
} kva_context_options;

typedef struct kva_context_info {
  size_t struct_size;
  kva_backend backend;
  const char* backend_name;
  const char* variant;
  const char* device_name; /* lives as long as the context */
  int32_t threads;
  int32_t disabled_kernels;  /* that gave a wrong answer to their check on this device */
  int64_t workspace_bytes;   /* what the context has allocated so far */
  kva_memory memory;         /* the kind that operands lie in */
  int32_t reads_host_memory; /* nonzero if they may also lie in KVA_MEMORY_HOST */
} kva_context_info;

/* A device, its threads and a workspace. Threads may share a context: calls that use its
 * workspace take turns, and calls that bring their own run at once. On a GPU, calls that use
 * its workspace must also be on one queue, or on queues that the caller has put in order; that
 * workspace has 16 MiB and never moves. Calls may come from inside an OpenMP parallel region. */
typedef struct kva_context kva_context;

/* `options` may be null. */
KVA_API kva_status kva_context_create(const kva_context_options* options, kva_context** context);
KVA_API void kva_context_destroy(kva_context* context);
KVA_API kva_status kva_context_describe(kva_context* context, kva_context_info* info);
KVA_API kva_status kva_context_set_threads(kva_context* context, int32_t threads);

enum {
  /* For kva_encode, kva_decode and kva_rotate: refuse NaN, infinity and values beyond the range of
   * a float format that is written, as a block format always does. */
  KVA_LAUNCH_REQUIRE_FINITE = 1
};

/* Where and how one call runs. Every function that takes one also takes null. */
typedef struct kva_launch {
  size_t struct_size;
  /* A cudaStream_t or hipStream_t; an id<MTLCommandBuffer> with no encoder open, to encode into;
   * or, with kva_vulkan_device, a VkCommandBuffer to record into. Null is the default queue. */
  void* queue;
  kva_buffer workspace; /* zeroed: the context's own, which grows on demand */
  int64_t workspace_bytes;
  /* Polled by one thread at a time: the caller's, unless there is a parallel_for. Nonzero ends the
   * call with KVA_CANCELLED, and leaves a cache as it was. On a GPU, only attention polls it. */
  int32_t (*cancelled)(void* user);
  void* cancelled_user;
  uint64_t flags; /* KVA_LAUNCH_* */
} kva_launch;

/* CPU calls finish before they return. GPU calls only add to a queue, though on kvattn's own Vulkan
 * queue they wait while 16 submissions are in flight.
 *
 * This waits for the work on `queue`, and reports the first fault that the context's kernels have
 * found in their data since it was last called. A call with such a fault has written nothing; see
 * kva_cache_append for what a cache then holds. On Vulkan and Metal, `queue` is null here and in
 * kva_copy. It stands for all that has been submitted to the Vulkan queue; wait for Metal command
 * buffers of your own first. */
KVA_API kva_status kva_synchronize(kva_context* context, void* queue);

/* ---- Memory and queues, for programs that do not use a GPU's runtime themselves ------------ */

/* Memory of the context's kind. Release it before destroying the context. */
KVA_API kva_status kva_allocate(kva_context* context, int64_t bytes, kva_buffer* buffer);
/* On Vulkan and Metal, gives host memory to the device without a copy. It must stay allocated until
 * the buffer is released. `host` lies at the buffer's offset, which need not be 0, so add to that.
 * On Metal it should lie in one region from mmap or vm_allocate. KVA_UNSUPPORTED if the device
 * cannot take it. */
KVA_API kva_status kva_import(kva_context* context, void* host, int64_t bytes, kva_buffer* buffer);
/* Zeroes `buffer`. */
KVA_API kva_status kva_release(kva_context* context, kva_buffer* buffer);
/* Between separate ranges of host memory or the context's kind. It comes after the work on
 * `queue`, and has finished when it returns. */
KVA_API kva_status kva_copy(kva_context* context, const kva_buffer* from, const kva_buffer* to,
                            int64_t bytes, void* queue);

/* On the CPU, Vulkan and Metal, gives null. */
KVA_API kva_status kva_queue_create(kva_context* context, void** queue);
KVA_API kva_status kva_queue_destroy(kva_context* context, void* queue);
typedef struct kva_metal_event {
  void* event;    /* id<MTLEvent> or id<MTLSharedEvent> */
  uint64_t value; /* to wait for, or to signal */
} kva_metal_event;
/* Order a queue against another one's work, through a cudaEvent_t, a hipEvent_t or a pointer to a
 * kva_metal_event. The first holds the queue's later work until the event, and the second makes its
 * work so far the event. */
KVA_API kva_status kva_queue_wait(kva_context* context, void* queue, void* event);
KVA_API kva_status kva_queue_signal(kva_context* context, void* queue, void* event);

/* ---- Attention ----------------------------------------------------------------------------- */

typedef int32_t kva_precision;
enum {
  KVA_PRECISION_DEFAULT = 0, /* integer arithmetic where it meets the stated accuracy */
  KVA_PRECISION_EXACT = 1    /* f32 arithmetic throughout */
};

/* Which key positions a query at position p sees, in addition to any mask. */
typedef int32_t kva_window;
enum {
  KVA_WINDOW_ALL = 0,
  KVA_WINDOW_CAUSAL = 1, /* up to p */
  KVA_WINDOW_SLIDING = 2 /* from p - window_left to p + window_right, both included */
};
#define KVA_UNLIMITED INT64_MAX

/* For each batch, head h and query, over the keys j that the query sees:
 *
 *   a[j]   = scale * dot(Q, K[j]) + logit_offset
 *   a[j]   = softcap * tanh(a[j] / softcap)        if softcap is not 0
 *   s[j]   = a[j] + slope(h) * mask[j]
 *   Z      = sum(exp(s[j])) + exp(sinks[h])        the last term if there are sinks
 *   output = sum(exp(s[j]) * V[j]) / Z             zeros if the query sees no key
 *
 * Shapes are (batches, heads, tokens, size). Outputs may not overlap any other operand. */
typedef struct kva_attention {
  size_t struct_size;

  kva_tensor q;      /* (B, H, Nq, Dk) in f32, f16 or bf16 */
  kva_tensor k;      /* (B, a divisor of H, Nkv, Dk); consecutive query heads share a head */
  kva_tensor v;      /* (B, a divisor of H, Nkv, Dv); may lie inside K */
  kva_tensor output; /* (B, H, Nq, Dv) in f32, f16 or bf16 */

  /* Optional. */
  kva_tensor log_sum_exp;   /* (B, H, Nq, 1) in f32: receives ln Z, or -infinity if Z is 0 */
  kva_tensor mask;          /* (a divisor of B, a divisor of H, Nq or more, Nkv or more) in f32,
                               f16 or bf16, repeated over batches and heads; -infinity hides */
  kva_tensor sinks;         /* (1, H, 1, 1) in f32 */
  kva_tensor logit_offsets; /* (B, H, Nq, 1) in f32 */

  /* Optional, with one entry per sequence. */
  kva_indices key_lengths;     /* default: all Nkv keys */
  kva_indices query_positions; /* of the first query; default: the last query is at the last key */
  kva_indices key_positions;   /* of the first key; default: 0. Needs query_positions. */

  /* Optional: B rows of page numbers. K and V are then pools of shape (pages, heads, tokens per
   * page, size), and Nkv is the number of tokens that one row of the table spans. */
  kva_indices block_table;

  float scale; /* taken as given, even 0 */
  float softcap;
  /* If positive, sets ALiBi's slope(h); otherwise slope(h) is 1. With ALiBi and no mask tensor,
   * mask[j] is minus the distance between the positions of the query and the key. */
  float alibi_max_bias;
  kva_precision precision;
  kva_window window;
  int64_t window_left, window_right; /* for KVA_WINDOW_SLIDING; either may be KVA_UNLIMITED */

  /* Optional: B + 1 token numbers, none below the one before, for a ragged batch. q, output,
   * log_sum_exp and logit_offsets then have one batch, in which sequence b has the tokens from
   * query_starts[b] up to query_starts[b + 1]; other tokens are left alone. A mask's rows still
   * count from each sequence's first query. */
  kva_indices query_starts;
  int64_t max_queries; /* of any one sequence; 0: all of q's tokens. A tight bound is faster. */

  /* Optional: B lists of Nkv token numbers, in place of a block table. Key j of sequence b is then
   * token key_rows[b][j] of K and V, which may have any number of tokens, and one batch for all
   * sequences. A negative entry is padding, which no query sees. Masks and positions count entries;
   * without key_lengths, the last key is the last entry that is not padding. */
  kva_indices key_rows;
} kva_attention;

/* 1 / sqrt(head_size): the scale that most models use. */
KVA_API float kva_usual_scale(int64_t head_size);

typedef struct kva_plan {
  size_t struct_size;
  char kernel[128];        /* such as "cpu avx2 decode K=q8_0:int16 V=f16:f32" */
  int64_t workspace_bytes; /* does not depend on the number of keys */
  int64_t work_items;      /* pieces that can run side by side */
  int64_t key_splits;      /* partial results that are merged for each row */
} kva_plan;

/* Says what kva_attend would do. Reads no operand, so handles may be null. On a GPU, the first
 * plan for a kernel and a format checks that kernel, so it must not be made during a capture. */
KVA_API kva_status kva_plan_attention(kva_context* context, const kva_attention* attention,
                                      kva_plan* plan);

/* Does ahead of time what a first kva_attend would do beside its work: growing the context's
 * workspace, and starting its threads or loading and checking its kernel. Reads no operand. After
 * this, a GPU call neither allocates nor waits, so it can be captured in a graph. That holds for
 * any number of keys. On Vulkan and Metal, the other extents must stay as they were. So must, on
 * Vulkan, whether the rows of K and V start at multiples of 16 bytes, which a null handle counts as
 * doing.
 *
 * On those two backends, kva_encode, kva_decode, kva_rotate and kva_merge cannot be prepared, and
 * build a pipeline on first use. */
KVA_API kva_status kva_prepare_attention(kva_context* context, const kva_attention* attention,
                                         const kva_launch* launch);

KVA_API kva_status kva_attend(kva_context* context, const kva_attention* attention,
                              const kva_launch* launch);

/* Joins results over disjoint sets of keys into the result over all of them. Give the sinks
 * either here or to exactly one of the parts. */
typedef struct kva_partials {
  size_t struct_size;
  int64_t count;
  const kva_tensor* outputs;      /* count of (B, H, Nq, Dv) in f32, f16 or bf16 */
  const kva_tensor* log_sum_exps; /* count of (B, H, Nq, 1) in f32 */
  kva_tensor sinks;               /* optional */
  kva_tensor output;              /* may be one of `outputs` */
  kva_tensor log_sum_exp;         /* optional; may be one of `log_sum_exps` */
} kva_partials;

KVA_API kva_status kva_merge(kva_context* context, const kva_partials* partials,
                             const kva_launch* launch);

/* ---- Filling and reading caches ------------------------------------------------------------ */

/* Encodes `values` (f32, f16 or bf16) into `cache`, which has the same shape. A block format
 * refuses NaN, infinity and values that overflow its scale, and so does a float format with
 * KVA_LAUNCH_REQUIRE_FINITE. Without that, f16 and bf16 overflow to infinity, and f8_e4m3 saturates
 * at 448. Turbo formats store rotated values. */
KVA_API kva_status kva_encode(kva_context* context, const kva_tensor* values,
                              const kva_tensor* cache, const kva_launch* launch);

/* Gives the values that attention sees. It does not undo a turbo format's rotation. */
KVA_API kva_status kva_decode(kva_context* context, const kva_tensor* cache,
                              const kva_tensor* values, const kva_launch* launch);

typedef int32_t kva_rotation;
enum {
  KVA_ROTATE_TURBO = 1,        /* for Q, when K is in a turbo format */
  KVA_ROTATE_TURBO_INVERSE = 2 /* for the output, when V is in a turbo format */
};

/* Rotates each run of 128 values (f32, f16 or bf16). `to` may be `from`. */
KVA_API kva_status kva_rotate(kva_context* context, kva_rotation rotation, const kva_tensor* from,
                              const kva_tensor* to, const kva_launch* launch);

/* ---- A KV cache ---------------------------------------------------------------------------- */

/* Layers of K and V for some sequences, in a context's memory. Callers pass plain Q, K and V: the
 * cache pads, rotates and encodes them. It grows a page at a time.
 *
 * In a layer with a block format, a sequence's first 4 tokens and its latest ones are exact: they
 * are held in f16. A page is sealed, that is encoded, once exact_tokens newer tokens come before
 * the first query of a call, or before the sequence's last token when it is next appended to in any
 * layer. So queries see their own append exact, and one layer at most holds a long prompt in f16.
 *
 * Calls on one cache take turns. One that is refused changes nothing; one that runs out of memory
 * or is cancelled may only have sealed pages and noted its queries. A cache takes up to 65,536
 * heads in a layer, and 2^20 sequences of 2^40 tokens.
 *
 * On a GPU, keep a cache to one queue, and call kva_synchronize before destroying that yourself.
 * Appends and attention only add to it. They wait for it when they seal or free memory, and
 * otherwise once in page_tokens tokens. Calls that truncate, copy, reorder, seal, read, save or
 * restore wait for earlier appends.
 *
 * A launch's callback may call kva_cache_describe, _describe_layer, _length and _dropped on the
 * cache that is busy.
 *
 * A layer that runs out of pages grows by an eighth. Queries and partial results need scratch in
 * f32, for at most 256 queries of each sequence (1,024 on a GPU). */
typedef struct kva_cache kva_cache;

enum {
  /* For K and V in block formats. Neither changes what attention means, only its error. */
  KVA_CACHE_NO_ROTATION = 1, /* no Hadamard rotation ahead of encoding; turbo keeps its own */
  KVA_CACHE_NO_KEY_MEAN = 2, /* do not subtract each sealed page's mean key */
  /* For MLA: the layer stores only K, and V is the first value_size values of each row. Its
   * value_format is its key_format, or 0. This sets KVA_CACHE_NO_KEY_MEAN too. */
  KVA_CACHE_LATENT = 4
};
#define KVA_NO_EXACT_TOKENS INT64_C(-1)

typedef struct kva_cache_options {
  size_t struct_size;
  int64_t sequences; /* 0: 1 */
  int64_t capacity;  /* the greatest length of a sequence; 0: no limit but memory */
} kva_cache_options;

typedef struct kva_cache_layer {
  size_t struct_size;
  int64_t heads, key_size, value_size; /* sizes need not be whole blocks */
  kva_format key_format, value_format;
  /* If not 0, the layer is a ring: a query sees at most this many keys up to its own, and pages
   * that have left the window are used again. */
  int64_t window;
  uint64_t flags; /* KVA_CACHE_* */
  /* The least number of latest tokens that stay exact; 0: 96. With KVA_NO_EXACT_TOKENS, tokens are
   * encoded as they come, with no key mean; but the kv formats wait for a page to fill. */
  int64_t exact_tokens;
} kva_cache_layer;

/* The layer and the sequences that a call is about. These arrays are in host memory. */
typedef struct kva_cache_batch {
  size_t struct_size;
  int64_t layer;
  kva_indices sequences; /* optional: one for each batch; default: 0, 1, 2 ... */
  kva_indices starts;    /* optional: makes the batch ragged, as query_starts does */
} kva_cache_batch;

typedef struct kva_cache_info {
  size_t struct_size;
  int64_t layers, sequences;
  int64_t page_tokens;
  int64_t token_bytes;     /* for one sealed token of one sequence, in all layers */
  int64_t used_bytes;      /* in pages, exact tokens and statistics; what is shared counts once */
  int64_t allocated_bytes; /* those, spare pages, scratch, and the tables in host memory */
} kva_cache_info;

/* `options` may be null. The context must outlive the cache. */
KVA_API kva_status kva_cache_create(kva_context* context, const kva_cache_options* options,
                                    kva_cache** cache);
KVA_API void kva_cache_destroy(kva_cache* cache);
/* Layers are numbered from 0; `number` may be null. A new one is empty, and takes no pages yet. */
KVA_API kva_status kva_cache_add_layer(kva_cache* cache, const kva_cache_layer* layer,
                                       int64_t* number);
/* Changes a layer's window. With 0, it drops nothing more. What it has dropped stays lost, and a
 * call whose window reaches that far is refused. */
KVA_API kva_status kva_cache_set_window(kva_cache* cache, int64_t layer, int64_t window);
/* Allocates now the pages that every sequence needs to reach this length in every layer, a few
 * tokens at a time. It takes them in pieces of up to 1 GiB, which matters where a driver allows
 * only 4,096 allocations. */
KVA_API kva_status kva_cache_reserve(kva_cache* cache, int64_t length);
KVA_API kva_status kva_cache_describe(kva_cache* cache, kva_cache_info* info);
KVA_API kva_status kva_cache_describe_layer(kva_cache* cache, int64_t layer,
                                            kva_cache_layer* description);
/* Counts the tokens that a ring has dropped, too. */
KVA_API kva_status kva_cache_length(kva_cache* cache, int64_t layer, int64_t sequence,
                                    int64_t* length);
/* How many of a sequence's first tokens a ring has dropped. */
KVA_API kva_status kva_cache_dropped(kva_cache* cache, int64_t layer, int64_t sequence,
                                     int64_t* dropped);

/* `keys` and `values` are (B, heads, tokens, size) in f32, f16 or bf16. It refuses NaN, infinity
 * and values that overflow the format or, as exact tokens, f16; and gives KVA_CACHE_FULL beyond the
 * capacity. `values` is null for a latent layer, and only for that.
 *
 * On a GPU, the tokens count at once, and a kernel finds such a value later. That append and all
 * the cache's later appends and attention, in any layer, then write nothing. The fault is reported
 * once: by kva_synchronize on the cache's queue, or by a call on the cache that waits before that,
 * and which then does nothing else. The report undoes those appends, so every layer and sequence is
 * as long as before the faulty one, and holds what it held. The cache then works as usual. (After a
 * row that fits f16 but could not be sealed, attention is right until the report.) So synchronise
 * before trusting an output. An append from KVA_MEMORY_HOST waits, and reports its own fault. */
KVA_API kva_status kva_cache_append(kva_cache* cache, const kva_cache_batch* batch,
                                    const kva_tensor* keys, const kva_tensor* values,
                                    const kva_launch* launch);

/* As kva_plan_attention and kva_attend. The cache supplies k, v, key_lengths, key_positions,
 * block_table, logit_offsets and query_starts, so leave those zeroed. query_positions is in host
 * memory. Positions and a mask's columns count from a sequence's first token, even in a ring.
 *
 * With key_rows, all queries of a sequence see just the tokens in its list, in a ring too, and time
 * follows the list's length. Each entry is a token that the sequence holds, or negative for
 * padding. A mask's columns then count entries, and mark no token as padding. A window, ALiBi and
 * query_positions give KVA_UNSUPPORTED with key_rows, and so does a GPU.
 *
 * The first call that reaches a token also informs its sealing. If the mask hides the token from
 * its own query, or from the first if the call lacks that one, it is padding: it counts neither
 * among the first 4 nor towards a mean. On the host, its query guides the rounding of later keys in
 * the kv formats. */
KVA_API kva_status kva_cache_plan(kva_cache* cache, const kva_cache_batch* batch,
                                  const kva_attention* attention, kva_plan* plan);
KVA_API kva_status kva_cache_attend(kva_cache* cache, const kva_cache_batch* batch,
                                    const kva_attention* attention, const kva_launch* launch);

/* Readies one layer for a step that is captured in a CUDA or HIP graph, or recorded into a command
 * buffer. It does what an append of such `keys`, and then this attention, would do beside their
 * work: sealing, allocating and checking kernels. Either may be null. It reads no operand and
 * changes no length. It waits only where those calls would, or if the step before was not captured.
 * Its launch has the step's workspace, and the queue that the graph will run on: null on Vulkan and
 * Metal.
 *
 * Prepare all layers ahead of every step. Then capture one kva_cache_append and kva_cache_attend
 * for each. They neither wait nor allocate: sealing is put off, and a call that lacks memory is
 * refused and changes nothing. The tokens count from the moment of the capture. On Vulkan and
 * Metal, the first step still builds a few pipelines.
 *
 * The step holds its positions and pages. So a replay does not advance the cache: it stores the
 * same tokens again, from what the operands then hold, and attends to the same keys. For the next
 * tokens, prepare and capture again.
 *
 * Run the step once or more, and on Metal wait for it, before the cache's next call; only
 * kva_cache_describe, _describe_layer, _length and _dropped may come between. After that call, or
 * the report of a fault, it must not be run. An append that has not been run by then is a fault,
 * which is reported and undone as a bad value is, though attention meanwhile reads its unwritten
 * cells. To abandon a step, call kva_cache_seal, which reports that fault at once. */
KVA_API kva_status kva_cache_prepare(kva_cache* cache, const kva_cache_batch* batch,
                                     const kva_tensor* keys, const kva_attention* attention,
                                     const kva_launch* launch);

/* These work on all layers. A copy shares its pages, and the last is copied when it is written. */
#define KVA_ALL_SEQUENCES INT64_C(-1)
/* Drops the tokens from `length` on, if there are any. A ring can go back to 0, or to
 * page_tokens before the furthest position at which an append has begun. */
KVA_API kva_status kva_cache_truncate(kva_cache* cache, int64_t sequence, int64_t length);
KVA_API kva_status kva_cache_copy(kva_cache* cache, int64_t from, int64_t to);
/* Sequence i becomes what sources[i] was, or empty for -1. The array is in host memory, and its
 * count becomes the number of sequences. */
KVA_API kva_status kva_cache_reorder(kva_cache* cache, const kva_indices* sources);
/* Seals now what the sequence's next append would. */
KVA_API kva_status kva_cache_seal(kva_cache* cache, int64_t sequence, const kva_launch* launch);

/* Gives the tokens from `first` on as attention sees them, with no rotation or mean left in them.
 * `keys` and `values` are (1, heads, tokens, size) in f32, f16 or bf16. They are in host memory on
 * every backend, and either may be null. */
KVA_API kva_status kva_cache_read(kva_cache* cache, int64_t layer, int64_t sequence, int64_t first,
                                  const kva_tensor* keys, const kva_tensor* values,
                                  const kva_launch* launch);

/* Where a saved cache goes, or comes from: a buffer in host memory, or else a callback. */
typedef struct kva_stream {
  size_t struct_size;
  void* data;
  /* The buffer's size. With `read`, how many bytes are left if that is known, or else 0: a cache
   * that was cut short is then refused at once. */
  int64_t bytes;
  /* Each returns how many of `count` bytes it has moved: 0 at the end, and -1 for a failure, which
   * gives KVA_CANCELLED. Loading reads nothing beyond the cache's last byte. */
  int64_t (*read)(void* user, void* data, int64_t count);
  int64_t (*write)(void* user, const void* data, int64_t count);
  void* user;
} kva_stream;

/* Saves one sequence or all, in a format that every backend and every later version loads. With a
 * null `stream` it only counts. `bytes` receives the size, and may be null. */
KVA_API kva_status kva_cache_save(kva_cache* cache, int64_t sequence, const kva_stream* stream,
                                  const kva_launch* launch, int64_t* bytes);
/* Creates a cache as it was saved. What is cut short or damaged gives KVA_INVALID_ARGUMENT, and a
 * later version's format KVA_UNSUPPORTED. */
KVA_API kva_status kva_cache_load(kva_context* context, const kva_stream* stream,
                                  const kva_launch* launch, kva_cache** cache);
/* Replaces one sequence by the only one that was saved, or all by all. The layers must be alike. */
KVA_API kva_status kva_cache_restore(kva_cache* cache, int64_t sequence, const kva_stream* stream,
                                     const kva_launch* launch);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
