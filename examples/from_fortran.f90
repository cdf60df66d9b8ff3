! mpirun -np 4 ./from_fortran
!
! Sums the odd rows of a matrix over the ranks, where they lie. Built with from_fortran_section.c.
program from_fortran
  use, intrinsic :: iso_c_binding
  implicit none

  interface
    integer(c_int) function comm_from_environment(comm) bind(c, name="wigwagCommFromEnvironment")
      import
      type(c_ptr), intent(out) :: comm
    end function

    integer(c_int) function comm_rank(comm, rank) bind(c, name="wigwagCommRank")
      import
      type(c_ptr), value :: comm
      integer(c_int), intent(out) :: rank
    end function

    integer(c_int) function comm_size(comm, ranks) bind(c, name="wigwagCommSize")
      import
      type(c_ptr), value :: comm
      integer(c_int), intent(out) :: ranks
    end function

    subroutine comm_destroy(comm) bind(c, name="wigwagCommDestroy")
      import
      type(c_ptr), value :: comm
    end subroutine

    ! An assumed-rank argument arrives in C as a descriptor, so the section is not copied.
    integer(c_int) function sum_section(comm, section) bind(c, name="sumSection")
      import
      type(c_ptr), value :: comm
      real(c_double), intent(inout) :: section(..)
    end function

    subroutine require(status) bind(c, name="require")
      import
      integer(c_int), value :: status
    end subroutine
  end interface

  integer, parameter :: n = 7, m = 3
  type(c_ptr) :: world
  integer(c_int) :: rank, ranks
  real(c_double) :: a(n, m), pattern(n, m)
  integer :: i

  call require(comm_from_environment(world))
  call require(comm_rank(world, rank))
  call require(comm_size(world, ranks))

  pattern = reshape([(i, i=1, n*m)], [n, m])
  a = (rank + 1)*pattern
  call require(sum_section(world, a(1:n:2, :)))

  if (any(nint(a(1:n:2, :)) /= nint(ranks*(ranks + 1)/2*pattern(1:n:2, :)))) error stop "wrong sums"
  if (any(nint(a(2:n:2, :)) /= nint((rank + 1)*pattern(2:n:2, :)))) error stop "even rows changed"
  if (rank == 0) print "(a, *(1x, i0))", "first column", nint(a(:, 1))
  call comm_destroy(world)
end program
