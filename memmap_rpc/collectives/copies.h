/* Copies that take account of the caches. Only x86-64 has anything better than memcpy here. */

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <x86intrin.h>

static void copy_past_cache(char *to, const char *source, size_t nbytes) {
    size_t at = nbytes < 64 ? 0 : -(uintptr_t)to & 63;
    memcpy(to, source, at);
    for (; at + 64 <= nbytes; at += 64)
        for (size_t part = at; part < at + 64; part += 16)
            _mm_stream_si128((void *)(to + part), _mm_loadu_si128((void *)(source + part)));
    _mm_sfence();
    memcpy(to + at, source + at, nbytes - at);
}

static uint64_t ticks_after_stores(void) {
    _mm_mfence();
    _mm_lfence();
    return __rdtsc();
}

/* For a buffer that another core has read, and will read again. If the two cores share a cache,
   plain stores are up to twice as fast; if not, they are three times as slow. The scheduler may
   change that at any moment, so each copy first tries both kinds. */
static void copy_for_other_core(char *to, const char *source, size_t nbytes) {
    enum { TRIAL = 4096 };
    if (nbytes < 8 * TRIAL) {
        memcpy(to, source, nbytes);
        return;
    }
    for (size_t at = 0; at < 2 * TRIAL; at += 64) (void)*(const volatile char *)(source + at);
    uint64_t start = ticks_after_stores();
    memcpy(to, source, TRIAL);
    uint64_t middle = ticks_after_stores();
    copy_past_cache(to + TRIAL, source + TRIAL, TRIAL);
    int is_distant = 2 * (middle - start) > 3 * (ticks_after_stores() - middle);
    to += 2 * TRIAL, source += 2 * TRIAL, nbytes -= 2 * TRIAL;
    if (is_distant) copy_past_cache(to, source, nbytes);
    else memcpy(to, source, nbytes);
}
#else
#define copy_past_cache memcpy
#define copy_for_other_core memcpy
#endif
