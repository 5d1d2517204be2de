target_sources(gemmate PRIVATE idx.cpp idx_folder.cpp loader.cpp paging.cpp sample_order.cpp
                               scaling.cpp sharing.cpp)
