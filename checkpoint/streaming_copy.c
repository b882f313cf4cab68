/* A memcpy whose stores bypass the cache, and so need not read the target first. See copying.py. */

#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { LINE = 64, STRIDE = 2 * LINE, STREAMS = 4 };

void streaming_copy(char *target, const char *source, size_t size) {
    size_t done = 0;
#ifdef __SSE2__
    size_t before_line = -(uintptr_t)target % LINE;
    done = before_line < size ? before_line : size;
    memcpy(target, source, done);
    /* The processor prefetches for each stream apart, so several keep more reads in flight than one. */
    size_t length = (size - done) / (STREAMS * STRIDE) * STRIDE;
    for (size_t step = done; step < done + length; step += STRIDE)
        for (size_t first = step; first < step + STREAMS * length; first += length)
            for (size_t at = first; at < first + STRIDE; at += sizeof(__m128i))
                _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((const __m128i *)(source + at)));
    done += STREAMS * length;
    /* Without this, another thread might not see those stores yet. */
    _mm_sfence();
#endif
    memcpy(target + done, source + done, size - done);
}
