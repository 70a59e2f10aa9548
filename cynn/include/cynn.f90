! cynn.embed for Fortran 2018 code that Python loads. Compile this file with your own, and call
! cynn_import first. cynn_api.h describes the functions; pass arrays of any rank as they are.
module cynn
  use, intrinsic :: iso_c_binding
  implicit none

  enum, bind(c)
    enumerator :: cynn_ok = 0, cynn_null_pointer, cynn_wrong_dtype, cynn_wrong_size, cynn_overlap
    enumerator :: cynn_in_use, cynn_not_finite, cynn_invalid_index, cynn_unsupported
  end enum

  abstract interface
    function open_network_t(frozen) bind(c)
      import
      type(c_ptr), value :: frozen
      type(c_ptr) :: open_network_t
    end function

    subroutine close_handle_t(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end subroutine

    function open_workspace_t(network, rows) bind(c)
      import
      type(c_ptr), value :: network
      integer(c_ptrdiff_t), value :: rows
      type(c_ptr) :: open_workspace_t
    end function

    function open_learner_t(trainer, sample_shape, target_shape, rows) bind(c)
      import
      type(c_ptr), value :: trainer, sample_shape, target_shape
      integer(c_ptrdiff_t), value :: rows
      type(c_ptr) :: open_learner_t
    end function

    function get_size_t(network) bind(c)
      import
      type(c_ptr), value :: network
      integer(c_ptrdiff_t) :: get_size_t
    end function

    function compute_t(workspace, itemsize, x, x_size, out, out_size) bind(c)
      import
      type(c_ptr), value :: workspace
      integer(c_int), value :: itemsize
      type(*), intent(in) :: x(*)
      integer(c_ptrdiff_t), value :: x_size, out_size
      type(*) :: out(*)
      integer(c_int) :: compute_t
    end function

    function vjp_t(workspace, itemsize, x, x_size, next_grad, next_grad_size, grad, grad_size) &
        bind(c)
      import
      type(c_ptr), value :: workspace
      integer(c_int), value :: itemsize
      type(*), intent(in) :: x(*), next_grad(*)
      integer(c_ptrdiff_t), value :: x_size, next_grad_size, grad_size
      type(*) :: grad(*)
      integer(c_int) :: vjp_t
    end function

    function step_t(learner, itemsize, x, x_size, y, y_size, loss) bind(c)
      import
      type(c_ptr), value :: learner
      integer(c_int), value :: itemsize
      type(*), intent(in) :: x(*), y(*)
      integer(c_ptrdiff_t), value :: x_size, y_size
      real(c_double), intent(out) :: loss
      integer(c_int) :: step_t
    end function

    function reset_state_t(workspace) bind(c)
      import
      type(c_ptr), value :: workspace
      integer(c_int) :: reset_state_t
    end function
  end interface

  procedure(open_network_t), pointer :: cynn_open_network => null()
  procedure(close_handle_t), pointer :: cynn_close_network => null()
  procedure(open_workspace_t), pointer :: cynn_open_workspace => null()
  procedure(close_handle_t), pointer :: cynn_close_workspace => null()
  procedure(open_learner_t), pointer :: cynn_open_learner => null()
  procedure(close_handle_t), pointer :: cynn_close_learner => null()
  procedure(get_size_t), pointer :: cynn_input_size => null()
  procedure(get_size_t), pointer :: cynn_output_size => null()
  procedure(compute_t), pointer :: cynn_predict => null()
  procedure(vjp_t), pointer :: cynn_vjp => null()
  procedure(compute_t), pointer :: cynn_jacobian => null()
  procedure(step_t), pointer :: cynn_step => null()
  procedure(compute_t), pointer :: cynn_process => null()
  procedure(reset_state_t), pointer :: cynn_reset_state => null()

contains

  ! Set the pointers above, or return false with a Python exception set. It needs the GIL.
  logical function cynn_import()
    interface
      type(c_ptr) function import_capsule(name, no_block) bind(c, name="PyCapsule_Import")
        import
        character(kind=c_char), intent(in) :: name(*)
        integer(c_int), value :: no_block
      end function
    end interface
    type, bind(c) :: table
      integer(c_size_t) :: size
      type(c_funptr) :: functions(14)
    end type
    type(table), pointer :: api
    type(c_ptr) :: address

    address = import_capsule("cynn.embed.API_CAPSULE" // c_null_char, 0)
    cynn_import = c_associated(address)
    if (.not. cynn_import) return
    call c_f_pointer(address, api)
    call c_f_procpointer(api%functions(1), cynn_open_network)
    call c_f_procpointer(api%functions(2), cynn_close_network)
    call c_f_procpointer(api%functions(3), cynn_open_workspace)
    call c_f_procpointer(api%functions(4), cynn_close_workspace)
    call c_f_procpointer(api%functions(5), cynn_open_learner)
    call c_f_procpointer(api%functions(6), cynn_close_learner)
    call c_f_procpointer(api%functions(7), cynn_input_size)
    call c_f_procpointer(api%functions(8), cynn_output_size)
    call c_f_procpointer(api%functions(9), cynn_predict)
    call c_f_procpointer(api%functions(10), cynn_vjp)
    call c_f_procpointer(api%functions(11), cynn_jacobian)
    call c_f_procpointer(api%functions(12), cynn_step)
    call c_f_procpointer(api%functions(13), cynn_process)
    call c_f_procpointer(api%functions(14), cynn_reset_state)
  end function
end module
