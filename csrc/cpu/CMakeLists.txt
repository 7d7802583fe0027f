# Everything under kernels/ is compiled once for each instruction set, into a namespace of that name.
set(paths portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND paths avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  list(APPEND paths neon)
endif()
set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
set(neon_flags -march=armv8.2-a+dotprod)

find_package(Threads REQUIRED)
add_library(dynquant_cpu STATIC paths.cpp runtime.cpp)
target_include_directories(dynquant_cpu PUBLIC . ../include)
target_link_libraries(dynquant_cpu PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

foreach(path IN LISTS paths)
  add_library(dynquant_${path} OBJECT
    kernels/dequantize.cpp kernels/fit.cpp kernels/matmul.cpp kernels/round.cpp kernels/table.cpp kernels/tile.cpp
    kernels/transposed.cpp kernels/step/attend.cpp kernels/step/floats.cpp kernels/step/product.cpp kernels/step/run.cpp
    kernels/trellis/decode.cpp kernels/trellis/product.cpp kernels/trellis/rotation.cpp kernels/trellis/search.cpp)
  target_include_directories(dynquant_${path} PRIVATE . ../include)
  target_compile_definitions(dynquant_${path} PRIVATE DYNQUANT_ISA=${path} DYNQUANT_ISA_HEADER="isa/${path}.h")
  # Only explicit multiply-adds are fused, so a result does not depend on how a loop was unrolled.
  target_compile_options(dynquant_${path} PRIVATE ${${path}_flags} -ffp-contract=off)
  target_sources(dynquant_cpu PRIVATE $<TARGET_OBJECTS:dynquant_${path}>)
  string(TOUPPER ${path} upper)
  target_compile_definitions(dynquant_cpu PRIVATE DYNQUANT_HAS_${upper})
endforeach()

# tests/native builds the library alone, for another processor.
if(COMMAND dynquant_add_module)
  list(JOIN paths "\", \"" names)
  dynquant_add_module(_cpu "\"instruction_sets\": [\"${names}\"]" module.cpp)
  target_link_libraries(_cpu PRIVATE dynquant_cpu)
endif()
