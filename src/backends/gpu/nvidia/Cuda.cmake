# The CUDA plug-in. It links the runtime statically and finds the driver and cuBLAS when it runs,
# so it loads on a machine that has neither.

# CMake 3.22 would take a variable called `architectures` for its own.
if(CMAKE_CUDA_ARCHITECTURES)
  set(requested ${CMAKE_CUDA_ARCHITECTURES})
else()
  set(requested $ENV{CUDAARCHS})
endif()
# Each file has its own architectures, and older CMakes refuse "90a".
set(CMAKE_CUDA_ARCHITECTURES OFF)

if(GEMMATE_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "gemmate: no working nvcc on PATH, so no CUDA plug-in")
    unset(CMAKE_CUDA_COMPILER CACHE)
    return()
  endif()
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  set(level FATAL_ERROR)
  if(GEMMATE_CUDA STREQUAL "AUTO")
    set(level WARNING)
  endif()
  message(${level} "gemmate: the CUDA plug-in needs CUDA 12.4, not ${CMAKE_CUDA_COMPILER_VERSION}")
  return()
endif()

if(NOT requested OR requested STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" requested "${capabilities}")
  string(REPLACE "." "" requested "${requested}")
  if(failed)
    set(requested "")
  endif()
endif()
if(requested MATCHES "^all")
  set(requested "")
endif()
string(REGEX MATCHALL "[0-9]+" wanted "${requested}")
if(requested AND NOT "${wanted};" MATCHES "^([1-9][0-9][0-9]?;)+$")
  message(FATAL_ERROR "gemmate: '${requested}' are no CUDA architectures; write them as 80;90")
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9]+" known "${known}")
list(SORT known COMPARE NATURAL)
list(GET known 0 nvcc_oldest)
include(${CMAKE_CURRENT_LIST_DIR}/Architectures.cmake)
gemmate_choose_cuda_architectures("${wanted}" "${known}")
message(STATUS "gemmate: CUDA ${CMAKE_CUDA_COMPILER_VERSION}, with machine code for "
               "[${machine_code}] and PTX for [${ptx}]")
foreach(number IN LISTS left_out)
  set(toolkit "CUDA 12 (12.4 to 12.9)")
  if(number LESS 50)
    set(toolkit "CUDA 11 or older, which cannot build gemmate")
  endif()
  message(WARNING "gemmate: sm_${number} is left out, since it needs ${toolkit}")
endforeach()

# Adds FILES, with machine code FOR some architectures, and PTX for some.
function(gemmate_add_kernels)
  cmake_parse_arguments(arg "" "" "FILES;FOR;PTX" ${ARGN})
  list(TRANSFORM arg_FOR REPLACE "^90$" "90a")
  list(TRANSFORM arg_FOR REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0")
  list(TRANSFORM arg_PTX REPLACE ".+" "-gencode=arch=compute_\\0,code=compute_\\0")
  target_sources(gemmate_cuda PRIVATE ${arg_FILES})
  set_property(SOURCE ${arg_FILES} APPEND PROPERTY COMPILE_OPTIONS ${arg_FOR} ${arg_PTX})
endfunction()

gemmate_add_plugin(cuda ${portable_host} nvidia/instruments.cpp nvidia/kernels.cpp
                   nvidia/runtime.cpp)
gemmate_add_kernels(FILES ${portable_kernels} FOR ${machine_code} PTX ${ptx})
set_property(SOURCE ops/optimizer.cu nvidia/fusions/fused_optimizer.cu APPEND
             PROPERTY COMPILE_OPTIONS --fmad=false --prec-div=true --prec-sqrt=true --ftz=false)

# From 90 on, every file must have the same architectures: a kernel that is launched early has to
# wait for the one before it, and older code does not.
set(mma_code ${machine_code})
set(mma_ptx ${ptx})
list(FILTER mma_code EXCLUDE REGEX "^[0-7][0-9]$")
list(FILTER mma_ptx EXCLUDE REGEX "^[0-7][0-9]$")
if(80 IN_LIST mma_code)
  list(REMOVE_ITEM mma_code 86 89) # They run sm_80's machine code, and these files are slow.
  list(TRANSFORM mma_ptx REPLACE "^8[69]$" 80)
  list(REMOVE_DUPLICATES mma_ptx)
endif()
set(has_mma 0)
if(mma_code OR mma_ptx)
  set(has_mma 1)
  gemmate_add_kernels(FILES nvidia/gemm/mma_f64.cu nvidia/gemm/mma.cu nvidia/gemm/thin_gemm.cu
                            nvidia/fusions/persistent/kernel.cu nvidia/fusions/small_images.cu
                            nvidia/gemm/split/mma_parts.cu nvidia/gemm/split/split_bf16.cu
                            nvidia/gemm/split/split_f16.cu nvidia/gemm/ozaki/mma_bytes.cu
                            nvidia/gemm/ozaki/ozaki.cu
                      FOR ${mma_code} PTX ${mma_ptx})
  # It serves only a rank that works alone, so its optimizer need not round as other devices' do.
  set_property(SOURCE nvidia/fusions/persistent/kernel.cu APPEND
               PROPERTY COMPILE_OPTIONS --prec-div=false --prec-sqrt=false)
endif()
set(has_hopper 0)
if(90 IN_LIST machine_code)
  set(has_hopper 1)
  gemmate_add_kernels(
    FILES nvidia/fusions/fused_optimizer.cu nvidia/fusions/fused_loss.cu nvidia/gemm/hopper.cu
          nvidia/gemm/hopper_f64.cu nvidia/gemm/hopper_launch.cu nvidia/gemm/hopper_patches.cu
          nvidia/gemm/hopper_split.cu nvidia/gemm/hopper_tf32.cu nvidia/gemm/ozaki/hopper_bytes.cu
    FOR 90)
endif()

# The header may be another toolkit's, and not compile with this one's.
find_path(GEMMATE_CUBLAS_INCLUDE cublasLt.h HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
unset(GEMMATE_HAS_CUBLAS CACHE)
if(GEMMATE_CUBLAS_INCLUDE)
  include(CheckIncludeFileCXX)
  set(CMAKE_REQUIRED_INCLUDES ${GEMMATE_CUBLAS_INCLUDE} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  check_include_file_cxx(cublasLt.h GEMMATE_HAS_CUBLAS)
endif()
if(GEMMATE_HAS_CUBLAS)
  target_sources(gemmate_cuda PRIVATE nvidia/gemm/cublas.cpp)
  target_include_directories(gemmate_cuda SYSTEM PRIVATE ${GEMMATE_CUBLAS_INCLUDE})
else()
  message(STATUS "gemmate: no cublasLt.h for this toolkit, so no vendor kernel")
endif()

find_package(CUDAToolkit QUIET)
target_compile_definitions(
  gemmate_cuda
  PRIVATE GEMMATE_HAS_MMA=${has_mma} GEMMATE_HAS_HOPPER=${has_hopper}
          GEMMATE_HAS_CUBLAS=$<BOOL:${GEMMATE_HAS_CUBLAS}>)
list(JOIN machine_code "," numbers)
list(APPEND ptx 0)
list(GET ptx 0 oldest_ptx)
set_property(SOURCE nvidia/runtime.cpp PROPERTY COMPILE_DEFINITIONS GEMMATE_MACHINE_CODE=${numbers}
             GEMMATE_OLDEST_PTX=${oldest_ptx} GEMMATE_NVCC_OLDEST=${nvcc_oldest})
target_include_directories(gemmate_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# 554 is a false alarm about a conversion that `requires` rules out.
target_compile_options(
  gemmate_cuda
  PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--diag-suppress=554>"
          $<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>)
target_link_libraries(gemmate_cuda PRIVATE ${CMAKE_DL_LIBS})
# The toolkit's folder is where cuBLAS is looked for after the loader's own path.
set_target_properties(
  gemmate_cuda
  PROPERTIES CUDA_RUNTIME_LIBRARY Static BUILD_RPATH_USE_ORIGIN ON CXX_VISIBILITY_PRESET hidden
             CUDA_VISIBILITY_PRESET hidden)
set_property(TARGET gemmate_cuda APPEND PROPERTY BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
set_property(TARGET gemmate_cuda APPEND PROPERTY INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR})
if(CMAKE_VERSION VERSION_LESS 3.25.2) # These do not know that nvcc has C++20.
  target_compile_options(gemmate_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  set(CMAKE_CUDA_STANDARD_DEFAULT "")
else()
  set_target_properties(gemmate_cuda PROPERTIES CUDA_STANDARD 20)
endif()
