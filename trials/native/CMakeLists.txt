add_library(rehearsal SHARED
  changes.cpp controls.cpp folders.cpp ipc.cpp layer.cpp network.cpp processes.cpp programs.cpp reads.cpp signals.cpp
  sockets.cpp trap.cpp zeros.cpp)
# It is loaded into every program that a job starts, so it must not bring a C++ runtime with it.
# The dlopen wrapper depends on -O2 for its tail call.
target_compile_options(rehearsal PRIVATE -O2 -fno-exceptions -fno-rtti -fno-threadsafe-statics -fvisibility=hidden)
target_link_options(rehearsal PRIVATE "LINKER:--as-needed" "LINKER:-z,initfirst" "LINKER:-z,now")
target_link_libraries(rehearsal PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS rehearsal LIBRARY DESTINATION alloclab/lib)
