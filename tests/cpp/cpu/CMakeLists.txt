target_link_libraries(gemmate_test_cpu PRIVATE gemmate_blas OpenMP::OpenMP_CXX)
# With OpenMP's flag, it cannot share the other programs' headers.
set_target_properties(gemmate_test_cpu PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)

add_test(NAME cpu_no_shared_code
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/no_shared_code.sh $<TARGET_OBJECTS:gemmate_cpu_simd>
         COMMAND_EXPAND_LISTS)

# The conformance suite tries every GEMM kernel, but only the best instruction set's other loops.
add_test(NAME cpu_portable_ops COMMAND gemmate_test_conformance --gtest_filter=Ops/*cpu3)
set_tests_properties(cpu_portable_ops PROPERTIES ENVIRONMENT GEMMATE_CPU_ISA=portable)

add_test(NAME cpu_bound_threads COMMAND gemmate_test_cpu --gtest_filter=CpuThreads.*)
set_tests_properties(cpu_bound_threads PROPERTIES ENVIRONMENT OMP_PROC_BIND=true)

# A sanitizer's runtime must be loaded first, and the testers are built for this machine.
if(NOT GEMMATE_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  add_test(NAME blas_netlib COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/netlib.sh $<TARGET_FILE:gemmate_blas>)
  set_tests_properties(blas_netlib PROPERTIES SKIP_RETURN_CODE 77)
endif()
