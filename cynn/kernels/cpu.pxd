cdef extern from "cynn/kernels/cpu.h" nogil:
    bint has_avx2 "cynn_has_avx2"()
    bint has_avx512 "cynn_has_avx512"()
    unsigned long flush_subnormals "cynn_flush_subnormals"()
    void restore_subnormals "cynn_restore_subnormals"(unsigned long mode)
    long get_l1_data_cache_size "cynn_get_l1_data_cache_size"()
    long get_l2_cache_size "cynn_get_l2_cache_size"()
