target_sources(
  gemmate
  PRIVATE calibration.cpp
          coordinator.cpp
          gradient_exchange.cpp
          history.cpp
          inference.cpp
          ledger.cpp
          network.cpp
          parameters.cpp
          program.cpp
          replica.cpp
          settings.cpp
          shared_update.cpp
          stepper.cpp
          timetable.cpp
          trainer.cpp
          whole_steps.cpp)
