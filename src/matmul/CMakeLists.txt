target_sources(gemmate PRIVATE coordinator.cpp cost.cpp courier.cpp engine.cpp
  executor.cpp gemm.cpp layout.cpp open_device.cpp partition.cpp plan.cpp plan_text.cpp
  product.cpp residual.cpp scheduler.cpp staging.cpp survey.cpp whole_inputs.cpp workbench.cpp)
