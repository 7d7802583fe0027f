# Two limited-API Python modules that include no torch header and link no torch library.
cmake_minimum_required(VERSION 3.26)
project(dynquant_hf LANGUAGES CXX)

option(DYNQUANT_BUILD_CPU "Build the CPU module" ON)
option(DYNQUANT_BUILD_CUDA "Build the CUDA module if there is a toolkit" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule)

# Adds the module `name`. `stamp` holds its own members of the JSON object in its `BUILD` attribute, which its
# sources get as kBuildStamp from "stamp.h".
function(dynquant_add_module name stamp)
  python_add_library(${name} MODULE USE_SABI 3.10 WITH_SOABI ${ARGN})
  file(CONFIGURE OUTPUT stamp.h CONTENT
    "constexpr char kBuildStamp[] = R\"({\"compiler\": \"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\", ${stamp}})\";\n")
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc/include ${CMAKE_CURRENT_BINARY_DIR})
  install(TARGETS ${name} LIBRARY DESTINATION dynquant_hf_native)
endfunction()

if(DYNQUANT_BUILD_CPU)
  add_subdirectory(csrc/cpu)
endif()
if(DYNQUANT_BUILD_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    include(csrc/cuda/architectures.cmake)
    enable_language(CUDA)
    add_subdirectory(csrc/cuda)
  else()
    message(STATUS "dynquant-hf: no nvcc found, building the CPU kernels only")
  endif()
endif()
