target_sources(
  gemmate
  PRIVATE ccl_carrier.cpp
          collectives.cpp
          communicator.cpp
          diagnostics.cpp
          host_sharing.cpp
          job.cpp
          mailbox.cpp
          names.cpp
          ordered_sum.cpp
          pipeline.cpp
          placement.cpp
          ring.cpp
          rounds.cpp
          route_chooser.cpp
          route_survey.cpp
          router.cpp
          self_transport.cpp)

if(GEMMATE_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  if(GEMMATE_MPI STREQUAL "AUTO")
    find_package(MPI COMPONENTS CXX)
  else()
    find_package(MPI REQUIRED COMPONENTS CXX)
  endif()
  if(MPI_CXX_FOUND)
    gemmate_add_plugin(mpi mpi/transport.cpp mpi/window.cpp)
    target_link_libraries(gemmate_mpi PRIVATE MPI::MPI_CXX Threads::Threads ${CMAKE_DL_LIBS})
  endif()
endif()
