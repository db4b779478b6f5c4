add_library(allocators SHARED
  books.cpp cuda.cpp overlay.cpp planned.cpp remap.cpp rmm_model.cpp sites.cpp torch_caching.cpp torch_oom.cpp
  torch_oom_old_abi.cpp torch_symbols.cpp wrapper.cpp)
target_link_libraries(allocators PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS allocators LIBRARY DESTINATION alloclab/lib)

# It is loaded into every program that a job starts, so it must not bring a C++ runtime with it.
add_library(keep_path SHARED keep_path.cpp)
target_compile_options(keep_path PRIVATE -fno-exceptions)
target_link_options(keep_path PRIVATE "LINKER:--as-needed")
install(TARGETS keep_path LIBRARY DESTINATION alloclab/lib)
