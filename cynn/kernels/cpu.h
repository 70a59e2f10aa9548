/* The CPU's instruction sets, cache sizes and floating-point mode. */
#ifndef CYNN_CPU_H
#define CYNN_CPU_H
#include <unistd.h>

/* Only glibc has these queries, and it reports 0 on many Arm CPUs. */
#ifdef _SC_LEVEL1_DCACHE_SIZE
#define CYNN_QUERY_CACHE_SIZE(name) sysconf(name)
#else
#define CYNN_QUERY_CACHE_SIZE(name) 0
#endif
static inline long cynn_get_l1_data_cache_size(void) {
    long bytes = CYNN_QUERY_CACHE_SIZE(_SC_LEVEL1_DCACHE_SIZE);
    return bytes > 0 ? bytes : 32 * 1024;
}
static inline long cynn_get_l2_cache_size(void) {
    long bytes = CYNN_QUERY_CACHE_SIZE(_SC_LEVEL2_CACHE_SIZE);
    return bytes > 0 ? bytes : 1024 * 1024;
}

#if defined(__x86_64__)
#define cynn_has_avx2() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#define cynn_has_avx512() (__builtin_cpu_supports("avx512f") \
    && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") \
    && __builtin_cpu_supports("avx512bw"))
#define CYNN_FLUSH_BITS 0x8040ul /* flush-to-zero and denormals-are-zero */
static inline unsigned long cynn_get_float_mode(void) {
    unsigned int mode;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode;
}
static inline void cynn_set_float_mode(unsigned long mode) {
    unsigned int word = (unsigned int)mode;
    __asm__ volatile("ldmxcsr %0" : : "m"(word) : "memory");
}
#else
#define cynn_has_avx2() 0
#define cynn_has_avx512() 0
#define CYNN_FLUSH_BITS (1ul << 24)
static inline unsigned long cynn_get_float_mode(void) {
    unsigned long mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void cynn_set_float_mode(unsigned long mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#endif

/* Subnormals are many times slower on some CPUs. Returns what cynn_restore_subnormals takes. */
static inline unsigned long cynn_flush_subnormals(void) {
    unsigned long mode = cynn_get_float_mode();
    if (~mode & CYNN_FLUSH_BITS) cynn_set_float_mode(mode | CYNN_FLUSH_BITS);
    return mode;
}
static inline void cynn_restore_subnormals(unsigned long mode) {
    if (~mode & CYNN_FLUSH_BITS) cynn_set_float_mode(mode);
}
#endif
