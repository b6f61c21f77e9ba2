/* The entry points: one linear layer, and a whole stack. `stack.py` mirrors these structures. */
#include <stdlib.h>
#include <sys/mman.h>

#include "attention.h"
#include "flash.h"
#include "linear.h"

/* The keys from which flash_attend is the quicker: with as many queries, and with the few of a decoder's pass.
 * The choice rests on a row's own keys alone, so that its block and its batch cannot change a result. */
#define FLASH_SELF 32
#define FLASH_CROSS 1025

enum { RELU, GELU, GELU_TANH, SILU };

typedef struct {
    const float *gain, *shift; /* no shift: an RMS norm */
} Norm;

typedef struct {
    Norm norm;
    Linear input, output;
} Sublayer;

typedef struct {
    const Sublayer *sublayers; /* for each layer: attention, cross-attention if there is one, feed-forward */
    Norm last;                 /* pre-norm only */
    const float *relative;     /* (heads, 2 x reach + 1), or NULL */
    int64_t reach, depth, width, heads, head_size, cross, causal, pre_norm, activation, gated;
    double epsilon, attention_scale;
} Stack;

typedef struct {
    float *states; /* (layers, 2, rows, heads, positions, head size), or NULL */
    const int64_t *lengths;
    int64_t strides[5];
} KVCache;

typedef struct {
    float *x;                /* (rows, tokens, width), changed in place */
    const float *each_layer; /* of the same shape, or NULL */
    const int64_t *lengths;  /* of a stack that is not causal */
    KVCache kv_cache, cross_kv_cache;
    const int64_t *first_rows; /* (sources + 1): the rows from one to the next read the same source */
    int64_t sources, rows, tokens, most_keys, threads;
} Pass;

typedef struct {
    Staged staged;
    float *projected, *mixed; /* shared by the team */
    float *row, *scores, *keys; /* this thread's own */
} Scratch;

static void normalise(const Stack *stack, Norm norm, const float *x, float *out) {
    int64_t n = stack->width;
    vec sums = {0}, squares = {0};
    for (int64_t i = 0; norm.shift && i < n; i += LANES) sums += load_some(x + i, n - i);
    float mean = sum_of(sums) / n;
    int64_t whole = n / LANES * LANES;
    for (int64_t i = 0; i < whole; i += LANES) squares = fused(load(x + i) - mean, load(x + i) - mean, squares);
    float total = sum_of(squares);
    for (int64_t i = whole; i < n; i++) total += (x[i] - mean) * (x[i] - mean);
    float scale = 1 / sqrtf(total / n + (float)stack->epsilon);
    for (int64_t i = 0; i < n; i += LANES) {
        vec y = (load_some(x + i, n - i) - mean) * scale * load_some(norm.gain + i, n - i);
        store_some(out + i, norm.shift ? y + load_some(norm.shift + i, n - i) : y, n - i);
    }
}

INLINE vec activate(vec x, int64_t kind) {
    if (kind == RELU) return greater(splat(0), x);
    if (kind == GELU) return greater(splat(0), x) - 0.5f * magnitude(x) * erf_tail(magnitude(x) * 0.70710678f);
    vec logit = kind == SILU ? x : 1.59576912f * (x + 0.044715f * x * x * x); /* (1 + tanh u) / 2 is sigmoid 2u */
    return x / (1.0f + exponential(-logit));
}

INLINE float *head_of(const KVCache *cache, int64_t layer, int64_t row, int64_t head) {
    return cache->states + layer * cache->strides[0] + row * cache->strides[2] + head * cache->strides[3];
}

static void self_attention(const Stack *stack, const Pass *pass, const Scratch *scratch, int64_t layer) {
    int64_t size = stack->head_size, inner = stack->heads * size, tokens = pass->tokens;
#pragma omp for schedule(static, 1)
    for (int64_t task = 0; task < pass->rows * stack->heads; task++) {
        int64_t row = task / stack->heads, index = task % stack->heads;
        const KVCache *cache = pass->kv_cache.states ? &pass->kv_cache : NULL;
        int64_t start = cache ? cache->lengths[row] : 0, stride = cache ? cache->strides[4] : size;
        float *keys = cache ? head_of(cache, layer, row, index) : scratch->keys;
        float *values = keys + (cache ? cache->strides[1] : tokens * size);
        const float *queries = scratch->projected + row * tokens * 3 * inner + index * size;
        for (int64_t token = 0; token < tokens; token++) {
            memcpy(keys + (start + token) * stride, queries + (3 * token + 1) * inner, size * sizeof(float));
            memcpy(values + (start + token) * stride, queries + (3 * token + 2) * inner, size * sizeof(float));
        }
        Head head = {keys, values, stride, stack->causal ? start + tokens : pass->lengths[row], size, stack->causal,
                     start, stack->relative ? stack->relative + index * (2 * stack->reach + 1) : NULL, stack->reach,
                     stack->attention_scale};
        int flash = !head.causal && !head.relative && head.length >= FLASH_SELF;
        (flash ? flash_attend : attend)(&head, queries, 3 * inner, tokens,
                                        scratch->mixed + row * tokens * inner + index * size, inner, scratch->scores);
    }
}

static void cross_attention(const Stack *stack, const Pass *pass, const Scratch *scratch, int64_t layer) {
    int64_t size = stack->head_size, inner = stack->heads * size;
    const KVCache *cache = &pass->cross_kv_cache;
#pragma omp for schedule(static, 1)
    for (int64_t task = 0; task < pass->sources * stack->heads; task++) {
        int64_t source = task / stack->heads, index = task % stack->heads;
        const float *keys = head_of(cache, layer, source, index);
        Head head = {keys, keys + cache->strides[1], cache->strides[4], cache->lengths[source], size,
                     .scale = stack->attention_scale};
        int64_t queries = (pass->first_rows[source + 1] - pass->first_rows[source]) * pass->tokens;
        int64_t first = pass->first_rows[source] * pass->tokens * inner + index * size;
        /* One query pays for a whole vector of them. Whisper's keys take longer than that to read; T5's may not. */
        int flash = !stack->relative && head.length >= FLASH_CROSS;
        (flash ? flash_attend : attend)(&head, scratch->projected + first, inner, queries, scratch->mixed + first, inner,
                                        scratch->scores);
    }
}

static void run_layers(const Stack *stack, const Pass *pass, const Scratch *scratch) {
    int64_t count = pass->rows * pass->tokens, width = stack->width, parts = 2 + stack->cross;
    for (int64_t number = 0; number < stack->depth * parts; number++) {
        const Sublayer *sublayer = stack->sublayers + number;
        int64_t part = number % parts, inner = sublayer->output.inputs;
#pragma omp for
        for (int64_t token = 0; token < count; token++) {
            float *x = pass->x + token * width;
            /* A post-norm is owed by the sublayer before. Paying it here saves a barrier. */
            if (!stack->pre_norm && number) normalise(stack, sublayer[-1].norm, x, x);
            for (int64_t i = 0; pass->each_layer && !part && i < width; i++) x[i] += pass->each_layer[token * width + i];
            if (stack->pre_norm) normalise(stack, sublayer->norm, x, scratch->row);
            stage(&sublayer->input, stack->pre_norm ? scratch->row : x, scratch->staged, token);
        }
        multiply(&sublayer->input, scratch->staged, count, scratch->projected, 0);

        if (part == 0) self_attention(stack, pass, scratch, number / parts);
        else if (part < parts - 1) cross_attention(stack, pass, scratch, number / parts);
#pragma omp for
        for (int64_t token = 0; token < count; token++) {
            const float *hidden = scratch->projected + token * sublayer->input.outputs;
            for (int64_t i = 0; part == parts - 1 && i < inner; i += LANES) {
                vec y = activate(load_some(hidden + i, inner - i), stack->activation);
                store(scratch->row + i, stack->gated ? y * load_some(hidden + inner + i, inner - i) : y);
            }
            stage(&sublayer->output, part == parts - 1 ? scratch->row : scratch->mixed + token * inner,
                  scratch->staged, token);
        }
        multiply(&sublayer->output, scratch->staged, count, pass->x, 1);
    }
    Norm last = stack->pre_norm ? stack->last : stack->sublayers[stack->depth * parts - 1].norm;
#pragma omp for nowait
    for (int64_t token = 0; token < count; token++) normalise(stack, last, pass->x + token * width, pass->x + token * width);
}

/* Cut `count` floats from a block of memory, on a cache line of their own. */
static float *take(float **rest, int64_t count) {
    float *start = *rest;
    *rest += round_up(count, 16);
    return start;
}

/* Large blocks come fresh from the system, and faulting in their small pages takes as long as a layer's arithmetic. */
static void use_huge_pages(float *memory, int64_t count) {
    int64_t huge = 2 << 20, start = round_up((intptr_t)memory, huge), end = (intptr_t)(memory + count) / huge * huge;
    if (end - start >= 4 * huge) madvise((void *)start, end - start, MADV_HUGEPAGE);
}

int64_t specdec_panel(void) { return PANEL; }

/* Both return 0, or 1 when out of memory. Scratch belongs to the call, so that threads can share a model. */
int specdec_linear(const Linear *layer, const float *x, int64_t rows, float *out, int64_t threads) {
    int64_t words = rows * staged_stride(steps_of(layer));
    float *memory = aligned_alloc(64, (words + round_up(rows, 16)) * sizeof(float));
    if (!memory) return 1;
    use_huge_pages(out, rows * layer->outputs);
    Staged staged = {memory, memory + words};
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t row = 0; row < rows; row++) stage(layer, x + row * layer->inputs, staged, row);
        multiply(layer, staged, rows, out, 0);
    }
    free(memory);
    return 0;
}

int specdec_stack(const Stack *stack, const Pass *pass) {
    int64_t count = pass->rows * pass->tokens, inner = stack->heads * stack->head_size, widest = stack->width;
    for (int64_t part = 0; part < 2 + stack->cross; part++)
        if (stack->sublayers[part].input.outputs > widest) widest = stack->sublayers[part].input.outputs;
    int64_t words = count * staged_stride(widest), scores = GROUP * scores_stride(pass->most_keys);
    if (scores < flash_scratch(stack->head_size)) scores = flash_scratch(stack->head_size);
    int64_t keys = 2 * pass->tokens * stack->head_size, own = round_up(widest + scores + keys + 3 * 16, 16);
    int64_t shared = round_up(words + count * (1 + widest + inner) + 4 * 16, 16);
    float *memory = aligned_alloc(64, (shared + pass->threads * own) * sizeof(float));
    if (!memory) return 1;
    use_huge_pages(memory, shared);
#pragma omp parallel num_threads(pass->threads)
    {
        Scratch scratch;
        float *rest = memory;
        scratch.staged.words = take(&rest, words);
        scratch.staged.scales = take(&rest, count);
        scratch.projected = take(&rest, count * widest);
        scratch.mixed = take(&rest, count * inner);
        rest = memory + shared + omp_get_thread_num() * own;
        scratch.row = take(&rest, widest);
        scratch.scores = take(&rest, scores);
        scratch.keys = take(&rest, keys);
        run_layers(stack, pass, &scratch);
    }
    free(memory);
    return 0;
}
