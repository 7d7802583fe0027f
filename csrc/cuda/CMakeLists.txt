if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.2)
  message(FATAL_ERROR "dynquant-hf needs CUDA 12.2 or newer, but ${CMAKE_CUDA_COMPILER} is "
                      "${CMAKE_CUDA_COMPILER_VERSION}. Set CUDACXX to a newer nvcc, or DYNQUANT_BUILD_CUDA to OFF.")
endif()

set(sources module.cpp activations.cu dequantize.cu device.cu experts.cu fit.cu matmul.cu
  step/attend.cu step/attend_tiled.cu step/fused.cu step/graph.cu step/mixing.cu step/products.cu
  train/adapters.cu train/elementwise.cu train/loss.cu
  trellis/dense.cu trellis/product.cu trellis/search.cu trellis/tiled.cu)
# One translation unit for each width, so that they build in parallel.
foreach(bits 2 3 4 5 6 8)
  configure_file(width.cu.in width_${bits}.cu @ONLY)
  list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/width_${bits}.cu)
endforeach()

list(JOIN DYNQUANT_ARCHITECTURES "\", \"" architectures)
dynquant_add_module(_cuda
  "\"cuda\": \"${CMAKE_CUDA_COMPILER_VERSION}\", \"architectures\": [\"${architectures}\"]" ${sources})
target_include_directories(_cuda PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
set_target_properties(_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Our copy of the CUDA runtime must not be confused with torch's.
  target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
endif()
