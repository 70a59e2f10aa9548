! Gradient descent on a network's input, in Fortran. descent.py calls it.
!
!     gfortran -shared -fPIC $(python -c "import cynn; print(cynn.get_include())")/cynn.f90 \
!         descent.f90 -o libdescent.so

! Return a cynn status, or -1 with a Python exception set.
integer(c_int) function minimize_output(frozen, x, x_size, step_count) result(status) bind(c)
  use, intrinsic :: iso_c_binding
  use cynn
  implicit none
  type(c_ptr), value :: frozen
  integer(c_ptrdiff_t), value :: x_size, step_count
  real(c_double), intent(inout) :: x(x_size)
  real(c_double) :: gradient(x_size)
  integer(c_ptrdiff_t), parameter :: one = 1
  integer(c_ptrdiff_t) :: step
  type(c_ptr) :: network, workspace

  status = -1
  if (.not. cynn_import()) return
  network = cynn_open_network(frozen)
  if (.not. c_associated(network)) return
  workspace = cynn_open_workspace(network, one)
  call cynn_close_network(network)
  if (.not. c_associated(workspace)) return

  status = cynn_ok
  do step = 1, step_count
    status = cynn_vjp(workspace, 8, x, x_size, [1.0_c_double], one, gradient, x_size)
    if (status /= cynn_ok) exit
    x = x - 0.1_c_double * gradient
  end do
  call cynn_close_workspace(workspace)
end function
