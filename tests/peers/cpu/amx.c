/* An emulation of the AMX and AVX-VNNI intrinsics, for processors without them.

   It follows the instructions' definitions, flushing of subnormals included. Where the hardware
   would fault, it counts a fault. */

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

int faults, multiplications;

static __thread struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} shapes;
static __thread uint8_t tiles[8][16][64];

static int require(int holds) {
    if (!holds) __sync_fetch_and_add(&faults, 1);
    return holds;
}

static int usable(uint8_t t) {
    return require(shapes.palette == 1 && t < 8 && shapes.rows[t] && shapes.row_bytes[t] % 4 == 0);
}

void emulated_ldtilecfg(const void *from) {
    require(shapes.palette == 0); /* The last product must have released the registers. */
    memcpy(&shapes, from, 64);
    require(shapes.palette == 1 && shapes.start_row == 0);
    for (int i = 0; i < 14; i++) require(shapes.reserved[i] == 0);
    for (int t = 0; t < 16; t++) {
        require(shapes.rows[t] <= (t < 8 ? 16 : 0) && shapes.row_bytes[t] <= (t < 8 ? 64 : 0));
        require(!shapes.rows[t] == !shapes.row_bytes[t]);
    }
    memset(tiles, 0, sizeof tiles);
}

void emulated_tilerelease(void) { memset(&shapes, 0, sizeof shapes); }

void emulated_tilezero(uint8_t t) {
    if (usable(t)) memset(tiles[t], 0, sizeof tiles[t]);
}

void emulated_tileloadd64(uint8_t t, const char *from, int64_t pitch) {
    if (!usable(t)) return;
    memset(tiles[t], 0, sizeof tiles[t]);
    for (int r = 0; r < shapes.rows[t]; r++) memcpy(tiles[t][r], from + r * pitch, shapes.row_bytes[t]);
}

void emulated_tilestored64(uint8_t t, char *to, int64_t pitch) {
    if (!usable(t)) return;
    for (int r = 0; r < shapes.rows[t]; r++) memcpy(to + r * pitch, tiles[t][r], shapes.row_bytes[t]);
}

static int can_multiply(uint8_t c, uint8_t a, uint8_t b) {
    __sync_fetch_and_add(&multiplications, 1);
    return usable(c) && usable(a) && usable(b) && require(c != a && c != b && a != b) &&
           require(shapes.rows[c] == shapes.rows[a] && shapes.row_bytes[c] == shapes.row_bytes[b]) &&
           require(shapes.row_bytes[a] == 4 * shapes.rows[b]);
}

#define EACH_WORD \
    for (int m = 0; m < shapes.rows[c]; m++) \
        for (int n = 0; n < shapes.row_bytes[c] / 4; n++) \
            for (int k = 0; k < shapes.rows[b]; k++)

#define BYTE_PRODUCT(name, left, right) \
    void emulated_##name(uint8_t c, uint8_t a, uint8_t b) { \
        if (can_multiply(c, a, b)) EACH_WORD for (int i = 0; i < 4; i++) \
            ((uint32_t *)tiles[c][m])[n] += (left)tiles[a][m][4 * k + i] * (right)tiles[b][k][4 * n + i]; \
    }

BYTE_PRODUCT(tdpbssd, int8_t, int8_t)
BYTE_PRODUCT(tdpbsud, int8_t, uint8_t)
BYTE_PRODUCT(tdpbusd, uint8_t, int8_t)
BYTE_PRODUCT(tdpbuud, uint8_t, uint8_t)

static float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 : x; }

static float widened(const uint8_t *row, int at) {
    uint32_t bits = (uint32_t)((const uint16_t *)row)[at] << 16;
    float x;
    memcpy(&x, &bits, 4);
    return flushed(x);
}

void emulated_tdpbf16ps(uint8_t c, uint8_t a, uint8_t b) {
    if (can_multiply(c, a, b)) EACH_WORD for (int i = 0; i < 2; i++) {
        float *sum = (float *)tiles[c][m] + n;
        float left = widened(tiles[a][m], 2 * k + i), right = widened(tiles[b][k], 2 * n + i);
        *sum = flushed(fmaf(left, right, flushed(*sum)));
    }
}

__m256i emulated_vpdpbusd(__m256i sums, __m256i a, __m256i b) {
    multiplications = 1;
    for (int i = 0; i < 32; i++) ((int32_t *)&sums)[i / 4] += ((uint8_t *)&a)[i] * ((int8_t *)&b)[i];
    return sums;
}
