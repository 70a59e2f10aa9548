# Everything that a variant compiles, and the kernel table that it exports.

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY, NAN, ldexp
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset

from cynn.kernels cimport table as api
from cynn.kernels.cpu cimport get_l1_data_cache_size, get_l2_cache_size
from cynn.kernels.table cimport (
    ActivationKind, ActivationParams, AffineParams, Axis, BinaryKind, CellKind, GemmArgs, GemvArgs,
    GemvKernel, Kernels, LossKind, OptimizerParams, OutlierScan, PoolKind, RecurrentArgs,
    RecurrentPlan, Window, WinogradTiles,
)

include "vector.pxi"
include "elementary.pxi"
include "activation.pxi"
include "activation_loops.pxi"
include "binary.pxi"
include "loss.pxi"
include "softmax.pxi"
include "microkernel.pxi"
include "packing.pxi"
include "gemv.pxi"
include "thin_gemm.pxi"
include "gemm.pxi"
include "normalization.pxi"
include "layer_norm.pxi"
include "pooling.pxi"
include "recurrent_cells.pxi"
include "recurrent.pxi"
include "depthwise.pxi"
include "outliers.pxi"
include "winograd.pxi"
include "elementwise.pxi"
include "attention.pxi"
include "gather.pxi"
include "optimizer.pxi"

cdef Kernels kernels = Kernels(
    itemsize=sizeof(real), lanes=LANES, panel=NR,
    gemm=gemm, gemm_partition=gemm_partition, get_packed_size=get_packed_size, pack=pack,
    transpose=transpose, reduce_sum_rows=reduce_sum_rows,
    get_gemv_packed_size=get_gemv_packed_size, pack_gemv=pack_gemv, select_gemv=select_gemv,
    gemv_partition=gemv_partition,
    activate=activate, activate_backward=activate_backward,
    activate_derivatives=activate_derivatives,
    activate_derivatives_backward=activate_derivatives_backward,
    apply_binary=apply_binary, apply_binary_backward=apply_binary_backward,
    compute_elementwise_loss=compute_elementwise_loss,
    softmax=softmax, softmax_backward=softmax_backward,
    affine_transform=affine_transform, accumulate_moments=accumulate_moments,
    normalize_rows=normalize_rows, normalize_rows_backward=normalize_rows_backward,
    attend=attend, attend_backward=attend_backward,
    pool=pool, pool_backward=pool_backward, pool_affine=pool_affine,
    pool_affine_backward=pool_affine_backward, scan_outliers=scan_outliers,
    plan_recurrent=plan_recurrent, pack_recurrent=pack_recurrent, run_recurrent=run_recurrent,
    run_recurrent_backward=run_recurrent_backward,
    convolve_depthwise=convolve_depthwise,
    winograd_filters=winograd_filters, winograd_filters_backward=winograd_filters_backward,
    winograd_input=winograd_input, winograd_input_backward=winograd_input_backward,
    winograd_output=winograd_output, winograd_output_backward=winograd_output_backward,
    copy_matrix=copy_matrix, gather=gather, scatter_sum=scatter_sum,
    axpby=axpby, sum_squares=sum_squares, dropout=dropout, compute_checksum=compute_checksum,
    sgd=sgd, adam=adam,
)

table = PyCapsule_New(&kernels, "cynn.kernels", NULL)
