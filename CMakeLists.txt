cmake_minimum_required(VERSION 3.18)
project(alloclab LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
add_compile_options(-Wall -Wextra -fno-semantic-interposition)
find_package(Threads REQUIRED)

add_subdirectory(devices/native)
add_subdirectory(allocators/native)
add_subdirectory(traces/native)
add_subdirectory(trials/native)
