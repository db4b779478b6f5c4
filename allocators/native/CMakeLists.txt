add_library(allocators SHARED
  cuda.cpp planned.cpp remap.cpp rmm_model.cpp sites.cpp torch_caching.cpp torch_oom.cpp
  torch_oom_old_abi.cpp wrapper.cpp)
target_link_libraries(allocators PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS allocators LIBRARY DESTINATION alloclab/lib)
