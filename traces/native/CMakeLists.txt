add_library(traces SHARED replay.cpp)
target_include_directories(traces PRIVATE ../../allocators/native)
install(TARGETS traces LIBRARY DESTINATION alloclab/lib)
