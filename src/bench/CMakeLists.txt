target_sources(gemmate PRIVATE ceilings.cpp gemm_bench.cpp scaling_bench.cpp shared_matrix.cpp sampled_reference.cpp)
target_sources(gemmate PRIVATE loader_bench.cpp step_bench.cpp sync_bench.cpp)
target_sources(gemmate PRIVATE clock_offset.cpp profiler.cpp stress_plan.cpp stressor_process.cpp
                               stressors.cpp utilization_log.cpp)
target_sources(gemmate PRIVATE allreduce_bench.cpp known_reduction.cpp)

add_executable(gemmate_stressor stressor_main.cpp)
target_link_libraries(gemmate_stressor PRIVATE gemmate gemmate_internal Threads::Threads)
set_target_properties(
  gemmate_stressor PROPERTIES OUTPUT_NAME stressor INSTALL_RPATH "$ORIGIN/.." BUILD_RPATH_USE_ORIGIN ON
                              RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/gemmate)
install(TARGETS gemmate_stressor RUNTIME DESTINATION lib/gemmate)
