from cynn.kernels.table cimport ActivationParams, Kernels, WinogradTiles


cdef struct OutlierDetector:
    const Kernels* kernels
    const void* images
    bint is_input               # the images are x, read in 6x6 patches; otherwise next_grad, in 4x4
    Py_ssize_t stop             # the end of the partition's range of tiles
    Py_ssize_t image_index      # of the last image scanned, or -1
    double threshold            # that image's OutlierScan.threshold


cdef bint mark_outlier_tiles(OutlierDetector* detector, const WinogradTiles* tiles,
                             char* flags) noexcept nogil

# `outputs` describes the output tiles, and `index` counts from its start.
cdef void forward_tile(const Kernels* kernels, const WinogradTiles* outputs, Py_ssize_t index,
                       const void* x, const void* weights, const void* bias,
                       ActivationParams activation, void* out) noexcept nogil
cdef void backward_tile(const Kernels* kernels, const WinogradTiles* outputs, Py_ssize_t index,
                        const void* x, const void* weights, const void* next_grad, void* grad,
                        void* grad_weights) noexcept nogil
