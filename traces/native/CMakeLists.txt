add_library(traces SHARED circle.cpp reinsert.cpp replay.cpp)
target_include_directories(traces PRIVATE ../../allocators/native)
install(TARGETS traces LIBRARY DESTINATION alloclab/lib)
