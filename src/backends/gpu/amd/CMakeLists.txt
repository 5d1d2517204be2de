# The HIP plug-in. It links the HIP runtime, and finds hipBLAS, RCCL and SMI when it runs.

if(NOT CMAKE_HIP_COMPILER AND NOT DEFINED ENV{HIPCXX})
  # ROCm's packages put nothing on PATH.
  find_program(hipconfig hipconfig HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES bin NO_CACHE)
  set(version "")
  if(hipconfig)
    execute_process(COMMAND ${hipconfig} --version OUTPUT_VARIABLE version ERROR_QUIET)
  endif()
  if(NOT version VERSION_GREATER_EQUAL 6.3)
    if(NOT GEMMATE_HIP STREQUAL "AUTO")
      message(FATAL_ERROR "gemmate: the HIP plug-in needs ROCm 6.3 or newer; set ROCM_PATH")
    endif()
    message(STATUS "gemmate: no ROCm 6.3 or newer, so no HIP plug-in")
    return()
  endif()
  execute_process(COMMAND ${hipconfig} --hipclangpath OUTPUT_VARIABLE clang_folder
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(ENV{HIPCXX} ${clang_folder}/clang++)
  if(GEMMATE_HIP STREQUAL "AUTO")
    include(CheckLanguage)
    check_language(HIP)
    if(NOT CMAKE_HIP_COMPILER)
      message(WARNING "gemmate: $ENV{HIPCXX} does not work, so no HIP plug-in. "
                      "-DGEMMATE_HIP=ON shows why.")
      unset(CMAKE_HIP_COMPILER CACHE)
      return()
    endif()
  endif()
endif()

if(NOT CMAKE_HIP_ARCHITECTURES OR CMAKE_HIP_ARCHITECTURES STREQUAL "native")
  find_program(enumerator rocm_agent_enumerator HINTS ENV ROCM_PATH PATHS /opt/rocm
               PATH_SUFFIXES bin NO_CACHE)
  execute_process(COMMAND ${enumerator} OUTPUT_VARIABLE agents ERROR_QUIET)
  string(REGEX MATCHALL "gfx[1-9][0-9a-f][0-9a-f]+" CMAKE_HIP_ARCHITECTURES "${agents}")
  list(REMOVE_DUPLICATES CMAKE_HIP_ARCHITECTURES)
endif()
if(NOT CMAKE_HIP_ARCHITECTURES)
  set(CMAKE_HIP_ARCHITECTURES gfx90a gfx942 gfx1011 gfx1030 gfx1100 gfx1101)
endif()
set(CMAKE_HIP_PLATFORM amd)
enable_language(HIP)
string(REGEX MATCHALL "gfx[0-9a-f]+" architectures "${CMAKE_HIP_ARCHITECTURES}")
list(JOIN architectures " " architectures)
message(STATUS "gemmate: HIP with ${CMAKE_HIP_COMPILER} for ${architectures}")

list(TRANSFORM portable_host PREPEND ../)
list(TRANSFORM portable_kernels PREPEND ../ OUTPUT_VARIABLE kernels)
list(APPEND kernels matrix_cores.cu)
gemmate_add_plugin(hip ${portable_host} ${kernels} kernels.cpp instruments.cpp)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE HIP)
set_source_files_properties(../optimizer.cu PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# Hoisting the constants of f64's erf out of the epilogue's loop would spill scalar registers.
set_source_files_properties(../register_tiled.cu PROPERTIES COMPILE_OPTIONS
                                                            "-mllvm;-disable-machine-licm")

set(rocm ${CMAKE_HIP_COMPILER_ROCM_ROOT})
set(has_hipblas 0)
if(EXISTS ${rocm}/include/hipblas/hipblas.h)
  set(has_hipblas 1)
  target_sources(gemmate_hip PRIVATE hipblas.cpp)
else()
  message(STATUS "gemmate: no hipblas.h, so no vendor kernel for HIP")
endif()

target_include_directories(gemmate_hip SYSTEM PRIVATE $<$<COMPILE_LANGUAGE:CXX>:${rocm}/include>)
if(NOT rocm STREQUAL "/usr")
  # clang would look in /usr/include first, where a distribution's older HIP may lie.
  target_compile_options(gemmate_hip PRIVATE $<$<COMPILE_LANGUAGE:HIP>:-isystem${rocm}/include>)
endif()
target_compile_definitions(
  gemmate_hip PRIVATE __HIP_PLATFORM_AMD__=1 GEMMATE_HAS_HIPBLAS=${has_hipblas}
                      GEMMATE_HIP_ARCHITECTURES="${architectures}")
# nvcc includes its runtime's header unasked, and the shared source counts on that.
target_compile_options(
  gemmate_hip
  PRIVATE "$<$<COMPILE_LANGUAGE:HIP>:SHELL:-include hip/hip_runtime.h>"
          $<$<COMPILE_LANGUAGE:HIP>:-fhip-fp32-correctly-rounded-divide-sqrt>
          $<$<COMPILE_LANGUAGE:HIP>:-fno-gpu-flush-denormals-to-zero>)
target_link_libraries(gemmate_hip PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(
  gemmate_hip PROPERTIES HIP_STANDARD 20 HIP_EXTENSIONS OFF BUILD_RPATH_USE_ORIGIN ON
                         CXX_VISIBILITY_PRESET hidden HIP_VISIBILITY_PRESET hidden)
set_property(TARGET gemmate_hip APPEND PROPERTY BUILD_RPATH ${rocm}/lib)
set_property(TARGET gemmate_hip APPEND PROPERTY INSTALL_RPATH ${rocm}/lib)
