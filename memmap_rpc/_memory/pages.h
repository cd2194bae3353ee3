/* Copying and digesting memory, in as many threads as are worth it. */

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { CHUNK = 4096, CHUNK_WORDS = CHUNK / 4, MAX_THREADS = 64 };

typedef struct { uint64_t first, second; } Digest;

/* Every process uses the same key. */
static uint32_t key[2][CHUNK_WORDS] __attribute__((aligned(64)));

static void make_key(void) {
    uint64_t state = 0;
    for (size_t i = 0; i < 2 * CHUNK_WORDS; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        key[i % 2][i / 2] = (state ^ state >> 29) * 0xbf58476d1ce4e5b9u >> 32;
    }
}

/* UMAC's NH hash, taken twice. Two chunks that differ have the same digest for one key in 2^64.
   Unless `target` is NULL, the bytes that were digested are also stored there. */
static Digest digest_portably(char *target, const char *chunk) {
    Digest sums = {0, 0};
    for (size_t i = 0; i < CHUNK_WORDS; i += 2) {
        uint32_t pair[2];
        memcpy(pair, chunk + 4 * i, 8);
        if (target) memcpy(target + 4 * i, pair, 8);
        sums.first += (uint64_t)(pair[0] + key[0][i]) * (pair[1] + key[0][i + 1]);
        sums.second += (uint64_t)(pair[0] + key[1][i]) * (pair[1] + key[1][i + 1]);
    }
    return sums;
}

#if defined(__x86_64__)
#include <immintrin.h>

/* The same with vectors of the type `Lanes`. Compilers do not find the instruction `multiply`. */
#define DEFINE_DIGEST(isa, Lanes, multiply)                                                       \
    __attribute__((target(#isa))) static Digest digest_with_##isa(char *to, const char *chunk) {  \
        typedef uint32_t Words __attribute__((vector_size(sizeof(Lanes)), aligned(1), may_alias)); \
        typedef uint64_t Pairs __attribute__((vector_size(sizeof(Lanes))));                       \
        Pairs first = {0}, second = {0};                                                          \
        for (size_t at = 0; at < CHUNK; at += sizeof(Lanes)) {                                    \
            __builtin_prefetch(chunk + at + CHUNK); /* The processor's own stops at each page. */ \
            Words words = *(const Words *)(chunk + at);                                           \
            if (to) __builtin_prefetch(to + at + CHUNK, 1), *(Words *)(to + at) = words;          \
            Pairs keyed = (Pairs)(words + *(const Words *)&key[0][at / 4]);                       \
            first += (Pairs)multiply((Lanes)keyed, (Lanes)(keyed >> 32));                         \
            keyed = (Pairs)(words + *(const Words *)&key[1][at / 4]);                             \
            second += (Pairs)multiply((Lanes)keyed, (Lanes)(keyed >> 32));                        \
        }                                                                                         \
        Digest sums = {0, 0};                                                                     \
        for (size_t i = 0; i < sizeof(Lanes) / 8; i++)                                            \
            sums.first += first[i], sums.second += second[i];                                     \
        return sums;                                                                              \
    }

DEFINE_DIGEST(avx2, __m256i, _mm256_mul_epu32)
DEFINE_DIGEST(avx512f, __m512i, _mm512_mul_epu32)

#define digest_whole                                         \
    (__builtin_cpu_supports("avx512f") ? digest_with_avx512f \
     : __builtin_cpu_supports("avx2")  ? digest_with_avx2    \
                                       : digest_portably)
#else
#define digest_whole digest_portably
#endif

static Digest digest_chunk(char *target, const char *chunk, size_t nbytes) {
    if (nbytes == CHUNK) return digest_whole(target, chunk);
    char padded[CHUNK] = {0};
    memcpy(padded, chunk, nbytes);
    if (target) memcpy(target, padded, nbytes);
    return digest_whole(NULL, padded);
}

/* One thread's share. Without a target it only digests, and without digests it only copies. */
typedef struct {
    char *target;
    const char *source;
    size_t nbytes;
    Digest *digests;
} Pass;

static void *run_pass(void *argument) {
    Pass pass = *(Pass *)argument;
    if (!pass.digests) return memcpy(pass.target, pass.source, pass.nbytes);
    for (size_t at = 0; at < pass.nbytes; at += CHUNK) {
        size_t nbytes = pass.nbytes - at < CHUNK ? pass.nbytes - at : CHUNK;
        char *target = pass.target ? pass.target + at : NULL;
        pass.digests[at / CHUNK] = digest_chunk(target, pass.source + at, nbytes);
    }
    return NULL;
}

static void run_in_threads(Pass whole, size_t threads) {
    Pass parts[MAX_THREADS];
    pthread_t helpers[MAX_THREADS];
    size_t started = 0, share = whole.nbytes / threads / CHUNK * CHUNK;
    for (; started + 1 < threads && started < MAX_THREADS; started++) {
        parts[started] = whole;
        parts[started].nbytes = share;
        if (pthread_create(&helpers[started], NULL, run_pass, &parts[started])) break;
        whole.source += share;
        whole.nbytes -= share;
        if (whole.target) whole.target += share;
        if (whole.digests) whole.digests += share / CHUNK;
    }
    run_pass(&whole);
    while (started) pthread_join(helpers[--started], NULL);
}
