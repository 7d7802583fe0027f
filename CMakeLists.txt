# Two limited-API Python modules that include no torch header and link no torch library.
cmake_minimum_required(VERSION 3.26)
project(dynquant_hf LANGUAGES CXX)

# A switch that is read from -D, then from the environment. The value stays out of the cache, so that a second build
# in the same folder follows the environment too.
macro(dynquant_switch name default)
  if(NOT DEFINED ${name})
    set(${name} "$ENV{${name}}")
  endif()
  string(TOUPPER "${${name}}" ${name})
  if(${name} STREQUAL "")
    set(${name} ${default})
  elseif(NOT ${name} MATCHES "^(1|ON|TRUE|YES|0|OFF|FALSE|NO)$")
    message(FATAL_ERROR "dynquant-hf: ${name} is \"${${name}}\", but it must be ON or OFF.")
  endif()
endmacro()

dynquant_switch(DYNQUANT_BUILD_CPU ON)
dynquant_switch(DYNQUANT_BUILD_CUDA ON)  # if there is a toolkit
dynquant_switch(DYNQUANT_REQUIRE_CUDA OFF)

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
  include(csrc/toolkit.cmake)
else()
  set(no_cuda "DYNQUANT_BUILD_CUDA is OFF")
endif()
if(NOT no_cuda)
  include(csrc/cuda/architectures.cmake)
  enable_language(CUDA)
  add_subdirectory(csrc/cuda)
elseif(DYNQUANT_REQUIRE_CUDA)
  message(FATAL_ERROR "dynquant-hf: DYNQUANT_REQUIRE_CUDA is set, but ${no_cuda}.")
else()
  message(STATUS "dynquant-hf: building no CUDA module, because ${no_cuda}.")
endif()

# What `dynquant install-cuda` builds from.
if(NOT SKBUILD_STATE STREQUAL "editable")
  install(FILES CMakeLists.txt DESTINATION dynquant_hf/_source)
  install(DIRECTORY csrc DESTINATION dynquant_hf/_source)
endif()
