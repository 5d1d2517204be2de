add_library(gemmate_cpu_product OBJECT cpu_product.cpp)
target_link_libraries(gemmate_cpu_product PRIVATE gemmate gemmate_internal OpenMP::OpenMP_CXX)

add_library(gemmate_blas SHARED blas.cpp $<TARGET_OBJECTS:gemmate_cpu_product>)
add_library(gemmate::blas ALIAS gemmate_blas)
target_link_libraries(gemmate_blas PRIVATE gemmate $<BUILD_INTERFACE:gemmate_internal>
                                           OpenMP::OpenMP_CXX Threads::Threads)
target_link_options(gemmate_blas PRIVATE LINKER:-z,nodelete)
set_target_properties(
  gemmate_blas PROPERTIES EXPORT_NAME blas INSTALL_RPATH "$ORIGIN"
                          LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
install(TARGETS gemmate_blas EXPORT gemmate LIBRARY DESTINATION lib)

# `gemmate run` loads this into every process, so it needs only the C library: our C++ and OpenMP
# runtimes would displace the program's own.
gemmate_add_plugin(preload preload/blas_entries.cpp preload/libraries.cpp preload/other_blas.cpp
                   preload/report.cpp)
set_target_properties(gemmate_preload PROPERTIES OUTPUT_NAME gemmate_preload
                                                 LINK_LIBRARIES "gemmate_internal;${CMAKE_DL_LIBS}")
target_include_directories(gemmate_preload PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(gemmate_preload PRIVATE -fno-exceptions -fno-threadsafe-statics)
target_link_options(gemmate_preload PRIVATE LINKER:--as-needed)

# It loads this one for the first product that may be worth taking.
gemmate_add_plugin(run run/take_blas.cpp $<TARGET_OBJECTS:gemmate_cpu_product>)
target_link_libraries(gemmate_run PRIVATE OpenMP::OpenMP_CXX Threads::Threads)
# With a RUNPATH, we would load the system's libstdc++ and not the newer one of a conda program.
target_link_options(gemmate_run PRIVATE LINKER:--disable-new-dtags)

# The dispatcher needs no toolkit, and is tested without one.
add_library(gemmate_gpu_dispatcher STATIC run/gpu_dispatcher.cpp)
target_link_libraries(gemmate_gpu_dispatcher PRIVATE gemmate gemmate_internal)
if(TARGET gemmate_cuda AND GEMMATE_HAS_CUBLAS)
  get_target_property(cuda_headers gemmate_cuda INCLUDE_DIRECTORIES)
  target_include_directories(gemmate_gpu_dispatcher SYSTEM PUBLIC ${cuda_headers})
  target_sources(gemmate_gpu_dispatcher PRIVATE run/cuda_context.cpp run/cuda_driver.cpp)
  target_sources(gemmate_run PRIVATE run/take_cublas.cpp)
  target_link_libraries(gemmate_run PRIVATE gemmate_gpu_dispatcher ${CMAKE_DL_LIBS})
  target_include_directories(gemmate_preload SYSTEM PRIVATE ${cuda_headers})
  target_sources(gemmate_preload PRIVATE preload/cublas_entries.cpp preload/cublaslt_entry.cpp
                                         preload/other_cublas.cpp)
endif()

set_target_properties(gemmate_cpu_product gemmate_blas gemmate_preload gemmate_run
                      gemmate_gpu_dispatcher
                      PROPERTIES CXX_VISIBILITY_PRESET hidden)
