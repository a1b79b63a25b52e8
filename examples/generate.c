/* A prompt, a draft that is partly rejected, and one more token, through a quantized cache. */
#include <kvattn/kvattn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { HEADS = 8, KV_HEADS = 2, SIZE = 64, PROMPT = 300 };

static float q[PROMPT][HEADS][SIZE], output[PROMPT][HEADS][SIZE];
static float k[PROMPT][KV_HEADS][SIZE], v[PROMPT][KV_HEADS][SIZE];

static void check(kva_status status) {
  if (status == KVA_OK) return;
  fprintf(stderr, "%s: %s\n", kva_status_name(status), kva_last_error());
  exit(1);
}

static kva_tensor rows(const void* data, int heads, int tokens) {
  kva_tensor tensor;
  check(kva_tensor_init(&tensor, data, KVA_FORMAT_F32, KVA_TOKEN_MAJOR, 1, heads, tokens, SIZE));
  return tensor;
}

/* What one layer of a model does with some new tokens. Every value in their V is `value`. */
static void step(kva_cache* cache, int tokens, float value) {
  for (int token = 0; token < tokens; ++token) {
    for (int i = 0; i < KV_HEADS * SIZE; ++i) v[token][i / SIZE][i % SIZE] = value;
  }
  const kva_cache_batch batch = {.struct_size = sizeof batch, .layer = 0};
  const kva_tensor keys = rows(k, KV_HEADS, tokens);
  const kva_tensor values = rows(v, KV_HEADS, tokens);
  check(kva_cache_append(cache, &batch, &keys, &values, NULL));

  const kva_attention attention = {.struct_size = sizeof attention,
                                   .q = rows(q, HEADS, tokens),
                                   .output = rows(output, HEADS, tokens),
                                   .scale = kva_usual_scale(SIZE),
                                   .window = KVA_WINDOW_CAUSAL};
  check(kva_cache_attend(cache, &batch, &attention, NULL));
}

int main(void) {
  kva_context* context = NULL;
  kva_cache* cache = NULL;
  check(kva_context_create(NULL, &context));
  check(kva_cache_create(context, NULL, &cache));
  const kva_cache_layer layer = {.struct_size = sizeof layer,
                                 .heads = KV_HEADS,
                                 .key_size = SIZE,
                                 .value_size = SIZE,
                                 .key_format = KVA_FORMAT_Q8_0,
                                 .value_format = KVA_FORMAT_Q8_0};
  check(kva_cache_add_layer(cache, &layer, NULL));

  step(cache, PROMPT, 1);
  step(cache, 4, 100);
  check(kva_cache_truncate(cache, 0, PROMPT + 1)); /* one of the four was right */
  step(cache, 1, 1);

  /* Q is zero, so the output is the mean of the values that remain. */
  const float expected = (PROMPT + 100 + 1) / (PROMPT + 2.0F);
  kva_cache_info info = {.struct_size = sizeof info};
  check(kva_cache_describe(cache, &info));
  printf("%.3f, against %.3f; %d bytes per token\n", output[0][0][0], expected,
         (int)info.token_bytes);

  kva_cache_destroy(cache);
  kva_context_destroy(context);
  return fabsf(output[0][0][0] - expected) < 0.02F ? 0 : 1;
}
