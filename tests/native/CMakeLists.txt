# The CPU kernels behind a pipe instead of Python, so that an emulator can run them.
cmake_minimum_required(VERSION 3.26)
project(dynquant_driver LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

add_subdirectory(../../csrc/cpu cpu)
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE dynquant_cpu)
