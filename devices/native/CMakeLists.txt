find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*(each + '/nvidia' for each in sys.path), sep=chr(59), end='')"
  OUTPUT_VARIABLE nvidia_wheels)
find_path(CUDA_12_HEADERS cuda_runtime_api.h
  PATHS ${nvidia_wheels} PATH_SUFFIXES cuda_runtime/include NO_DEFAULT_PATH REQUIRED)
find_path(CUDA_13_HEADERS cuda_runtime_api.h
  PATHS ${nvidia_wheels} PATH_SUFFIXES cu13/include NO_DEFAULT_PATH REQUIRED)
find_path(CUDA_CRT_HEADERS crt/host_defines.h
  PATHS ${nvidia_wheels} PATH_SUFFIXES cu13/include NO_DEFAULT_PATH REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(nvml|no_card)\.cpp$")

# One library for each major version of CUDA, since they lay out a card's properties differently.
foreach(major 12 13)
  # Every call that the headers declare gets a weak definition that fails loudly; the other files override some.
  file(READ "${CUDA_${major}_HEADERS}/cuda_runtime_api.h" runtime_header)
  file(READ "${CUDA_${major}_HEADERS}/cuda.h" driver_header)
  string(REGEX MATCHALL "cudaError_t CUDARTAPI[ \r\n]+cuda[A-Za-z0-9_]+" runtime_calls "${runtime_header}")
  string(REGEX MATCHALL "CUresult CUDAAPI[ \r\n]+cu[A-Za-z0-9_]+" driver_calls "${driver_header}")
  string(REGEX MATCHALL "[ (]cu(da)?[A-Z][A-Za-z0-9]+_v[0-9]" versions "${runtime_header}${driver_header}")
  set(calls ${runtime_calls} ${driver_calls} ${versions})
  list(TRANSFORM calls REPLACE "^.*[ (\n]" "")
  list(REMOVE_DUPLICATES calls)
  list(TRANSFORM calls REPLACE "^(.+)$" "UNKNOWN(\\1)\n")
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/${major}/declared_calls.inc" ${calls})

  set(library virtual_gpu_${major})
  add_library(${library} SHARED ${sources})
  target_include_directories(${library} SYSTEM PRIVATE "${CUDA_${major}_HEADERS}" "${CUDA_CRT_HEADERS}")
  target_include_directories(${library} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${major}")
  target_link_libraries(${library} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  # With the driver's own soname, a later dlopen of the driver finds this, so no call can reach a real card.
  set_target_properties(${library} PROPERTIES NO_SONAME ON)
  target_link_options(${library} PRIVATE "LINKER:-soname,libcuda.so.1" "LINKER:-Bsymbolic-functions")
endforeach()

add_library(virtual_nvml SHARED nvml.cpp)
add_library(no_card SHARED no_card.cpp)
set_target_properties(virtual_nvml PROPERTIES NO_SONAME ON)
target_link_options(virtual_nvml PRIVATE "LINKER:-soname,libnvidia-ml.so.1")

install(TARGETS virtual_gpu_12 virtual_gpu_13 virtual_nvml no_card LIBRARY DESTINATION alloclab/lib)
