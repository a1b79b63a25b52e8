/* Fills a q8_0 and q4_0 cache, attends to it in place, and finds the one key that matches. */
#include <kvattn/kvattn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { HEADS = 8, KV_HEADS = 2, TOKENS = 1000, SIZE = 64, NEEDLE = 617 };

static void check(kva_status status) {
  if (status == KVA_OK) return;
  fprintf(stderr, "%s: %s\n", kva_status_name(status), kva_last_error());
  exit(1);
}

static kva_tensor allocate(kva_format format, int64_t heads, int64_t tokens) {
  kva_tensor tensor;
  check(kva_tensor_init(&tensor, NULL, format, KVA_TOKEN_MAJOR, 1, heads, tokens, SIZE));
  tensor.data.handle = calloc(1, (size_t)tensor.batch_stride);
  if (tensor.data.handle == NULL) exit(1);
  return tensor;
}

/* Encodes one token into the cache, with `value` in all its places. */
static void store(kva_context* context, kva_tensor cache, int64_t token, float value) {
  float values[KV_HEADS * SIZE];
  kva_tensor from;
  for (int i = 0; i < KV_HEADS * SIZE; ++i) values[i] = value;
  check(kva_tensor_init(&from, values, KVA_FORMAT_F32, KVA_TOKEN_MAJOR, 1, KV_HEADS, 1, SIZE));
  cache.data.offset = token * cache.token_stride;
  cache.tokens = 1;
  check(kva_encode(context, &from, &cache, NULL));
}

int main(void) {
  kva_context* context = NULL;
  check(kva_context_create(NULL, &context));

  const kva_attention attention = {
      .struct_size = sizeof attention,
      .q = allocate(KVA_FORMAT_F32, HEADS, 1),
      .k = allocate(KVA_FORMAT_Q8_0, KV_HEADS, TOKENS),
      .v = allocate(KVA_FORMAT_Q4_0, KV_HEADS, TOKENS),
      .output = allocate(KVA_FORMAT_F32, HEADS, 1),
      .scale = kva_usual_scale(SIZE),
      .window = KVA_WINDOW_CAUSAL,
  };
  for (int token = 0; token < TOKENS; ++token) {
    store(context, attention.k, token, token == NEEDLE ? 1 : -1);
    store(context, attention.v, token, (float)token);
  }
  float* query = attention.q.data.handle;
  for (int i = 0; i < HEADS * SIZE; ++i) query[i] = 2;

  kva_plan plan = {.struct_size = sizeof plan};
  check(kva_plan_attention(context, &attention, &plan));
  check(kva_attend(context, &attention, NULL));
  const float found = *(const float*)attention.output.data.handle;
  printf("%s, in %lld bytes of workspace, found token %.0f\n", plan.kernel,
         (long long)plan.workspace_bytes, found);

  free(attention.q.data.handle);
  free(attention.k.data.handle);
  free(attention.v.data.handle);
  free(attention.output.data.handle);
  kva_context_destroy(context);
  return fabsf(found - NEEDLE) < 0.5F ? 0 : 1;
}
