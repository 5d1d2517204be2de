target_sources(gemmate PRIVATE communicator.cpp host_sharing.cpp job.cpp names.cpp mailbox.cpp ordered_sum.cpp
                               gradient_sum.cpp placement.cpp
                               self_transport.cpp diagnostics.cpp)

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
