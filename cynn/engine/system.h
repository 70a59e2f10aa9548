/* What differs between builds, and atomic operations. */
#include <sched.h>

#ifdef _OPENMP
#include <omp.h>
#define CYNN_OPENMP 1
#else
#define CYNN_OPENMP 0
#define omp_get_max_threads() 1
#define omp_get_num_procs() 1
#define omp_get_num_threads() 1
#define omp_in_parallel() 0
#endif

#ifdef CYNN_SANITIZE
#define CYNN_SANITIZED 1
#else
#define CYNN_SANITIZED 0
#endif

#ifdef __x86_64__
#define cynn_relax_cpu() __builtin_ia32_pause()
#else
#define cynn_relax_cpu() __asm__ volatile("yield")
#endif

#define cynn_load_acquire(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)
#define cynn_store_release(counter, value) __atomic_store_n(counter, value, __ATOMIC_RELEASE)
#define cynn_add_release(counter, value) __atomic_fetch_add(counter, value, __ATOMIC_RELEASE)
#define cynn_try_lock(flag) (!__atomic_exchange_n(flag, 1, __ATOMIC_ACQUIRE))
#define cynn_unlock(flag) __atomic_store_n(flag, 0, __ATOMIC_RELEASE)
