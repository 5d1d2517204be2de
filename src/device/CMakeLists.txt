target_sources(gemmate PRIVATE known_answers.cpp known_ops.cpp known_products.cpp planning.cpp
                               plugin.cpp registry.cpp timing.cpp whole_step.cpp)
