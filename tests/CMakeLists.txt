file(GLOB sim_sources CONFIGURE_DEPENDS sim/*.cpp)
add_library(convtune_sim SHARED ${sim_sources})
target_include_directories(convtune_sim PRIVATE "${PROJECT_SOURCE_DIR}/csrc" .)
target_link_libraries(convtune_sim PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# The fortified longjmp refuses to change stacks, which is how the fibers switch.
target_compile_options(convtune_sim PRIVATE -fopenmp-simd -U_FORTIFY_SOURCE)
# It exports cuDNN's names, and shares the process with the real cuDNN.
target_link_options(convtune_sim PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)
set_target_properties(convtune_sim PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

file(GLOB test_sources CONFIGURE_DEPENDS cpp/*.cpp)
add_executable(core_tests ${test_sources})
target_link_libraries(core_tests PRIVATE convtune_core)
set_target_properties(core_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
add_test(NAME core_tests COMMAND core_tests)
