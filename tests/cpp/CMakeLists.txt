find_package(GTest REQUIRED)

# One program for each folder: gemmate_test_<folder>. support/ is shared by all.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
file(GLOB test_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*.cpp)
list(FILTER test_sources EXCLUDE REGEX ^support/)

add_library(gemmate_test_support STATIC ${support_sources})
target_include_directories(gemmate_test_support PUBLIC .)
target_link_libraries(gemmate_test_support PUBLIC gemmate gemmate_internal GTest::gtest
                                                  Threads::Threads ZLIB::ZLIB)

foreach(source IN LISTS test_sources)
  get_filename_component(folder ${source} DIRECTORY)
  set(program gemmate_test_${folder})
  if(NOT TARGET ${program})
    add_executable(${program})
    target_link_libraries(${program} PRIVATE gemmate_test_support GTest::gtest_main)
    set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
                                                BUILD_RPATH_USE_ORIGIN ON)
    add_test(NAME ${folder} COMMAND ${program})
    if(NOT first_program)
      set(first_program ${program})
      target_precompile_headers(${program} PRIVATE ${gemmate_common_headers} <random>
                                                   <gtest/gtest.h>)
    else()
      target_precompile_headers(${program} REUSE_FROM ${first_program})
    endif()
  endif()
  target_sources(${program} PRIVATE ${source})
endforeach()
set_source_files_properties(
  train/model_file_test.cpp
  PROPERTIES COMPILE_DEFINITIONS GEMMATE_PYTHON_FIXTURES="${PROJECT_SOURCE_DIR}/tests/python/fixtures")

target_link_libraries(gemmate_test_dropin PRIVATE gemmate_gpu_dispatcher)
if(TARGET gemmate_cuda AND GEMMATE_HAS_CUBLAS)
  target_sources(gemmate_test_dropin PRIVATE dropin/with_cuda/context_test.cpp)
endif()

# The CUDA plug-in's planner, with stand-ins for the few calls that it makes of the driver.
if(TARGET gemmate_cuda)
  get_target_property(cuda_definitions gemmate_cuda COMPILE_DEFINITIONS)
  find_package(CUDAToolkit QUIET)
endif()
if("GEMMATE_HAS_HOPPER=1" IN_LIST cuda_definitions AND TARGET CUDA::cudart_static)
  add_executable(cuda_plans gpu/with_cuda/plans_test.cpp $<TARGET_OBJECTS:gemmate_cuda>)
  set_target_properties(cuda_plans PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None
                                              LINKER_LANGUAGE CXX)
  target_link_libraries(cuda_plans PRIVATE gemmate_test_support GTest::gtest_main
                                           CUDA::cudart_static)
  foreach(function cudaSetDevice cudaFuncSetAttribute dlopen dlsym)
    target_link_options(cuda_plans PRIVATE LINKER:--wrap=${function})
  endforeach()
  add_test(NAME cuda_plans COMMAND cuda_plans)
endif()

if(TARGET gemmate_mpi)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  # Open MPI's settings; other MPIs ignore them.
  set(settings
      OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
      PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe ASAN_OPTIONS=detect_leaks=0)

  function(add_test_under_mpirun name ranks source)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE gemmate ${ARGN})
    add_dependencies(${name} gemmate_mpi)
    add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
                                  $<TARGET_FILE:${name}>)
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${settings}" TIMEOUT 120
                                            SKIP_RETURN_CODE 77)
  endfunction()

  add_test_under_mpirun(matmul_under_mpirun 4 matmul/under_mpirun/caller.cpp MPI::MPI_CXX)
  add_test_under_mpirun(routes_under_mpirun 2 "comm/under_mpirun/routes.cpp;comm/route_trial.cpp"
                        gemmate_test_support)
  add_test_under_mpirun(faults_under_mpirun 2 comm/under_mpirun/faults.cpp gemmate_test_support
                        MPI::MPI_CXX)
  add_test_under_mpirun(huge_message 2 comm/under_mpirun/huge_message.cpp gemmate_internal)
endif()
add_subdirectory(cpu)
