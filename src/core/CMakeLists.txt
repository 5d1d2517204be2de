target_sources(
  gemmate
  PRIVATE hash.cpp
          host.cpp
          matrix.cpp
          openmp_threads.cpp
          process.cpp
          span_log.cpp
          team.cpp
          text.cpp
          types.cpp)
