cdef extern from "cynn/engine/system.h" nogil:
    const bint OPENMP "CYNN_OPENMP"
    const bint SANITIZED "CYNN_SANITIZED"
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_num_threads()
    bint omp_in_parallel()
    void prefetch "__builtin_prefetch"(const void* address)
    int sched_yield()
    void relax_cpu "cynn_relax_cpu"()

    unsigned int load_acquire "cynn_load_acquire"(const unsigned int* counter)
    void store_release "cynn_store_release"(unsigned int* counter, unsigned int value)
    void add_release "cynn_add_release"(unsigned int* counter, unsigned int value)

    # A non-blocking lock: try_lock returns false if the flag is set.
    bint try_lock "cynn_try_lock"(int* flag)
    void unlock "cynn_unlock"(int* flag)
