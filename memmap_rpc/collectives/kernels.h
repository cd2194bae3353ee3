/* Loops over elements, which the compiler turns into vector instructions. On x86-64, each is
   compiled for several instruction sets, and the loader picks the best that the processor has. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define KERNEL static __attribute__((target_clones("avx512f", "avx2", "default"))) void
#else
#define KERNEL static void
#endif

/* The output of a fold may be one of its inputs, but must not overlap them otherwise. */
typedef void (*Fold)(void *out, const void *left, const void *right, size_t count);

#define FOLD(name, type, result)                                                \
    KERNEL name(void *out, const void *left, const void *right, size_t count) { \
        _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++) {               \
            type a = ((const type *)left)[i], b = ((const type *)right)[i];     \
            ((type *)out)[i] = result;                                          \
        }                                                                       \
    }

/* Signed integers are added and multiplied as unsigned ones, which wrap around. */
#define INTEGERS(bits)                                                          \
    FOLD(sum_u##bits, uint##bits##_t, a + b)                                    \
    FOLD(product_u##bits, uint##bits##_t, 1u * a * b)                           \
    FOLD(min_u##bits, uint##bits##_t, a < b ? a : b)                            \
    FOLD(max_u##bits, uint##bits##_t, a > b ? a : b)                            \
    FOLD(min_i##bits, int##bits##_t, a < b ? a : b)                             \
    FOLD(max_i##bits, int##bits##_t, a > b ? a : b)

/* As in torch, a NaN wins a comparison. */
#define FLOATS(bits, type)                                                      \
    FOLD(sum_f##bits, type, a + b)                                              \
    FOLD(product_f##bits, type, a * b)                                          \
    FOLD(min_f##bits, type, (a <= b) | (a != a) ? a : b)                        \
    FOLD(max_f##bits, type, (a >= b) | (a != a) ? a : b)                        \
    KERNEL divide_f##bits(void *values, size_t count, int divisor) {            \
        for (size_t i = 0; i < count; i++) ((type *)values)[i] /= divisor;      \
    }

INTEGERS(8) INTEGERS(16) INTEGERS(32) INTEGERS(64)
FLOATS(32, float) FLOATS(64, double)
FOLD(and_bytes, uint8_t, a & b) FOLD(or_bytes, uint8_t, a | b) FOLD(xor_bytes, uint8_t, a ^ b)

/* By the kind (unsigned, signed, float), log2 of its bytes, and SUM, PRODUCT, MIN, MAX. */
#define ROW(sums, order) {sum_##sums, product_##sums, min_##order, max_##order}
static Fold arithmetic_fold(int kind, int log2_bytes, int operation) {
    const Fold folds[3][4][4] = {
        {ROW(u8, u8), ROW(u16, u16), ROW(u32, u32), ROW(u64, u64)},
        {ROW(u8, i8), ROW(u16, i16), ROW(u32, i32), ROW(u64, i64)},
        {{0}, {0}, ROW(f32, f32), ROW(f64, f64)},
    };
    return folds[kind][log2_bytes][operation];
}

/* A bfloat16 is the upper half of a float32. */
KERNEL widen_bfloat16(void *out, const void *in, size_t count) {
    for (size_t i = 0; i < count; i++)
        ((uint32_t *)out)[i] = (uint32_t)((const uint16_t *)in)[i] << 16;
}

KERNEL narrow_bfloat16(void *out, const void *in, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = ((const uint32_t *)in)[i], to_even = 0x7FFF + (bits >> 16 & 1);
        int is_nan = (int32_t)(bits & 0x7FFFFFFF) > 0x7F800000;
        ((uint16_t *)out)[i] = (is_nan ? 0x7FC00000 : bits + to_even) >> 16;
    }
}

#if defined(__x86_64__)
#define WITH_F16C static __attribute__((target("avx,f16c"))) void
#define HAS_FLOAT16() __builtin_cpu_supports("avx2") /* Every such processor also has F16C. */

WITH_F16C widen_float16(void *out, const void *in, size_t count) {
    const uint16_t *halves = in;
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        __m128i eight = _mm_loadu_si128((const void *)(halves + i));
        _mm256_storeu_ps((float *)out + i, _mm256_cvtph_ps(eight));
    }
    for (; i < count; i++) ((float *)out)[i] = _cvtsh_ss(halves[i]);
}

WITH_F16C narrow_float16(void *out, const void *in, size_t count) {
    uint16_t *halves = out;
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        __m256 eight = _mm256_loadu_ps((const float *)in + i);
        _mm_storeu_si128((void *)(halves + i), _mm256_cvtps_ph(eight, _MM_FROUND_TO_NEAREST_INT));
    }
    for (; i < count; i++) halves[i] = _cvtss_sh(((const float *)in)[i], _MM_FROUND_TO_NEAREST_INT);
}
#else
#define HAS_FLOAT16() 1

KERNEL widen_float16(void *out, const void *in, size_t count) {
    for (size_t i = 0; i < count; i++) ((float *)out)[i] = ((const _Float16 *)in)[i];
}

KERNEL narrow_float16(void *out, const void *in, size_t count) {
    for (size_t i = 0; i < count; i++) ((_Float16 *)out)[i] = ((const float *)in)[i];
}
#endif
