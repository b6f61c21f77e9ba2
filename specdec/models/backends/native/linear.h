/* Linear layers over packed weights.
 *
 * Weights lie in panels of 2 x LANES outputs, each panel in the order in which it is read, and are widened in
 * registers. Every output is summed in the same order however many rows there are, so a token's result does
 * not depend on its block or its batch.
 */
#pragma once
#include <omp.h>

#include "vector.h"

#define PANEL (2 * LANES)
#define BLOCK_BYTES (640 << 10) /* of input rows, which stay in cache while all the weights stream past */
#define AHEAD 4096              /* bytes between the weights being read and those being prefetched */

enum { FLOAT32, FLOAT16, BFLOAT16, INT8 };

typedef struct {
    const char *weights;
    const float *scales; /* int8 only: one for each output */
    const float *bias;   /* or NULL; both are padded to whole panels */
    int64_t inputs, outputs, format;
} Linear;

/* Input rows made ready for one layer: floats, or for int8 weights 16-bit integers with a scale for each row. */
typedef struct {
    float *words, *scales;
} Staged;

INLINE int64_t steps_of(const Linear *layer) { return layer->format == INT8 ? (layer->inputs + 1) / 2 : layer->inputs; }
INLINE int64_t step_bytes(int64_t format) { return format == FLOAT32 ? 4 * PANEL : 2 * PANEL; }

/* An odd number of cache lines, so that the rows of a tile do not evict one another. */
INLINE int64_t staged_stride(int64_t steps) { return round_up(steps, 32) + 16; }

static void stage(const Linear *layer, const float *x, Staged staged, int64_t row) {
    int64_t n = layer->inputs;
    float *words = staged.words + row * staged_stride(steps_of(layer));
    if (layer->format != INT8) {
        memcpy(words, x, n * sizeof(float));
        return;
    }
    vec peaks = {0};
    for (int64_t i = 0; i < n; i += LANES) peaks = greater(peaks, magnitude(load_some(x + i, n - i)));
    /* As many levels as cannot overflow a 32-bit sum. */
    float peak = greatest_of(peaks), levels = MIN(32767, INT32_MAX / 127 / (n + 1));
    float up = peak > 1e-30f ? levels / peak : 0;
    for (int64_t i = 0; i < n; i += LANES) {
        svec rounded = __builtin_convertvector((ivec)X86(cvtps_epi32)(load_some(x + i, n - i) * up), svec);
        memcpy((int16_t *)words + i, &rounded, sizeof rounded);
    }
    staged.scales[row] = peak / levels;
}

/* One step of a panel, as two vectors: floats, or for int8 the bits of pairs of 16-bit integers. */
INLINE void widen(const char *packed, const int format, vec *left, vec *right) {
    const narrow *halves = (const narrow *)packed;
    if (format == FLOAT32) {
        *left = load(packed), *right = load(packed + sizeof(vec));
    } else if (format == FLOAT16) {
        *left = X86(cvtph_ps)(load_narrow(halves)), *right = X86(cvtph_ps)(load_narrow(halves + 1));
    } else if (format == BFLOAT16) { /* interleaved: each 32-bit word holds one of the left and one of the right */
        ivec both = (ivec)load(packed);
        *left = (vec)X86(slli_epi32)((wide)both, 16), *right = (vec)(both & ~0xffff);
    } else {
        *left = (vec)X86(cvtepi8_epi16)(load_narrow(halves));
        *right = (vec)X86(cvtepi8_epi16)(load_narrow(halves + 1));
    }
}

typedef struct {
    const char *panel, *ahead; /* the weights to use, and those to prefetch */
    const float *words;
    int64_t steps, ahead_step;
    vec sums[TILE][2];
} Tile;

INLINE void multiply_tile(Tile *tile, const int format, const int height) {
    const char *panel = tile->panel, *ahead = tile->ahead;
    const float *words = tile->words;
    const int64_t steps = tile->steps, stride = staged_stride(steps), ahead_step = tile->ahead_step;
    vec sums[TILE][2];
    ivec counts[TILE][2];
    UNROLLED for (int row = 0; row < height; row++) {
        sums[row][0] = sums[row][1] = (vec){0};
        counts[row][0] = counts[row][1] = (ivec){0};
    }
    for (int64_t step = 0; step < steps; step++, panel += step_bytes(format), ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        if (step_bytes(format) > 64) __builtin_prefetch(ahead + 64, 0, 2);
        vec left, right;
        widen(panel, format, &left, &right);
        UNROLLED for (int row = 0; row < height; row++) {
            vec x = splat(words[row * stride + step]);
            if (format == INT8) {
                counts[row][0] = add_pair_products(counts[row][0], (ivec)x, (ivec)left);
                counts[row][1] = add_pair_products(counts[row][1], (ivec)x, (ivec)right);
            } else {
                sums[row][0] = fused(x, left, sums[row][0]);
                sums[row][1] = fused(x, right, sums[row][1]);
            }
        }
    }
    UNROLLED for (int row = 0; row < height; row++) UNROLLED for (int half = 0; half < 2; half++) {
        tile->sums[row][half] = format == INT8 ? __builtin_convertvector(counts[row][half], vec) : sums[row][half];
    }
}

/* The compiler keeps the sums in registers only when it knows the format and the height. */
#define FOR_HEIGHT(name, format, n) \
    static void name##_##n(Tile *tile) { multiply_tile(tile, format, MIN(n, TILE)); }
#define NAME_OF(name, format, n) name##_##n,
#define HEIGHTS(F, name, format)                                                                     \
    F(name, format, 1) F(name, format, 2) F(name, format, 3) F(name, format, 4) F(name, format, 5)   \
    F(name, format, 6) F(name, format, 7) F(name, format, 8) F(name, format, 9) F(name, format, 10)  \
    F(name, format, 11) F(name, format, 12)
#define FORMATS(F) HEIGHTS(F, f32, FLOAT32) HEIGHTS(F, f16, FLOAT16) HEIGHTS(F, b16, BFLOAT16) HEIGHTS(F, i8, INT8)
FORMATS(FOR_HEIGHT)
static void (*const tile_kernels[4 * 12])(Tile *) = {FORMATS(NAME_OF)};

INLINE void write_tile(const Linear *layer, const Tile *tile, const float *row_scales, int64_t height,
                       int64_t column, float *out, int accumulate) {
    for (int half = 0; half < 2 && column < layer->outputs; half++, column += LANES) {
        for (int64_t row = 0; row < height; row++) {
            float *to = out + row * layer->outputs + column;
            vec y = tile->sums[row][half];
            if (layer->format == INT8) y *= load(layer->scales + column) * row_scales[row];
            if (layer->bias) y += load(layer->bias + column);
            if (accumulate) y += load_some(to, layer->outputs - column);
            store_some(to, y, layer->outputs - column);
        }
    }
}

/* out = (or +=) the layer applied to `rows` staged rows. All threads of a team call this together. */
static void multiply(const Linear *layer, Staged staged, int64_t rows, float *out, int accumulate) {
    int64_t steps = steps_of(layer), stride = staged_stride(steps), panel_bytes = steps * step_bytes(layer->format);
    int64_t panels = round_up(layer->outputs, PANEL) / PANEL;
    int64_t team = omp_get_num_threads(), member = omp_get_thread_num();
    int64_t tiles = round_up(rows, TILE) / TILE, tiles_per_block = 1 + BLOCK_BYTES / (TILE * stride * 4);
    Tile tile;
    tile.steps = steps;
    for (int64_t block = 0; block < tiles; block += tiles_per_block) {
        int64_t count = MIN(tiles_per_block, tiles - block);
        tile.ahead_step = step_bytes(layer->format) / count;
        for (int64_t panel = panels * member / team; panel < panels * (member + 1) / team; panel++) {
            tile.panel = layer->weights + panel * panel_bytes;
            for (int64_t n = 0; n < count; n++) {
                /* Tiles are of even height. When several share a panel, each prefetches its share of the next. */
                int64_t first = rows * (block + n) / tiles, height = rows * (block + n + 1) / tiles - first;
                tile.ahead = tile.panel + (count == 1 ? AHEAD : panel_bytes + panel_bytes * n / count);
                tile.words = staged.words + first * stride;
                /* The outputs lie a row apart, and are fetched while their sums are made. */
                for (int64_t row = first; count > 1 && row < first + height; row++)
                    __builtin_prefetch(out + row * layer->outputs + panel * PANEL, 1);
                tile_kernels[layer->format * 12 + height - 1](&tile);
                write_tile(layer, &tile, staged.scales + first, height, panel * PANEL, out + first * layer->outputs,
                           accumulate);
            }
        }
    }
#pragma omp barrier
}
