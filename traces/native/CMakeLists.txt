add_library(traces SHARED best_fit.cpp circle.cpp first_fit.cpp reinsert.cpp replay.cpp)
target_include_directories(traces PRIVATE ../../allocators/native)
install(TARGETS traces LIBRARY DESTINATION alloclab/lib)
