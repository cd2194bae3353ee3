/* Copying and digesting memory, in as many threads as are worth it. */

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#define KERNEL static __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define KERNEL static
#endif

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

/* UMAC's NH hash, taken twice. Two chunks that differ have the same digest for one key in 2^64. */
KERNEL Digest digest_whole(const char *chunk) {
    typedef uint32_t Word __attribute__((aligned(1), may_alias));
    const Word *low = (const Word *)chunk, *high = low + CHUNK_WORDS / 2;
    uint64_t first = 0, second = 0;
    for (size_t i = 0, j = CHUNK_WORDS / 2; i < CHUNK_WORDS / 2; i++, j++) {
        first += (uint64_t)(low[i] + key[0][i]) * (high[i] + key[0][j]);
        second += (uint64_t)(low[i] + key[1][i]) * (high[i] + key[1][j]);
    }
    return (Digest){first, second};
}

static Digest digest_chunk(const char *chunk, size_t nbytes) {
    if (nbytes == CHUNK) return digest_whole(chunk);
    char padded[CHUNK] = {0};
    return digest_whole(memcpy(padded, chunk, nbytes));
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
        const char *chunk = pass.source + at;
        if (pass.target) chunk = memcpy(pass.target + at, chunk, nbytes);
        pass.digests[at / CHUNK] = digest_chunk(chunk, nbytes);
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
