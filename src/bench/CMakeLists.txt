target_sources(gemmate PRIVATE ceilings.cpp gemm_bench.cpp scaling_bench.cpp sampled_reference.cpp)
