# These are plain arithmetic, so they are built, and tested, without a toolkit.
target_sources(gemmate PRIVATE fusions/claims.cpp fusions/pool_claims.cpp gemm/tiling.cpp
                               gemm/tiling_cost.cpp nvidia/features.cpp
                               nvidia/fusions/persistent/layout.cpp)

file(GLOB portable_kernels CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} fusions/*.cu
     gemm/*.cu layers/*.cu ops/*.cu)
set(portable_host backend.cpp collectives.cpp gemm/gemm.cpp launcher.cpp layers/convolution.cpp
                  layers/layers.cpp stream.cpp)

if(GEMMATE_CUDA)
  include(nvidia/Cuda.cmake)
endif()
if(GEMMATE_HIP)
  add_subdirectory(amd) # A source's language holds for a whole folder, and CUDA has this one.
endif()
