# Finds nvcc and sets CMAKE_CUDA_COMPILER, or else sets `no_cuda` to the reason and the cure.

if(NOT CMAKE_CUDA_COMPILER AND NOT "$ENV{CUDACXX}" STREQUAL "")
  set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}")
endif()
if(CMAKE_CUDA_COMPILER)
  find_program(nvcc ${CMAKE_CUDA_COMPILER} NO_CACHE)
  set(no_cuda "the compiler ${CMAKE_CUDA_COMPILER} does not exist; set CUDACXX to the path of nvcc")
else()
  # NVIDIA's wheels, then system toolkits with the newest first.
  file(GLOB wheels "${Python_SITELIB}/nvidia/cu[0-9]*")
  file(GLOB toolkits /usr/local/cuda-*)
  list(SORT toolkits COMPARE NATURAL ORDER DESCENDING)
  find_program(nvcc nvcc NO_CACHE PATH_SUFFIXES bin
    HINTS ENV CUDA_HOME ENV CUDA_PATH ENV CUDAToolkit_ROOT
    PATHS ENV CONDA_PREFIX ${wheels} /usr/local/cuda /opt/cuda ${toolkits})
  set(no_cuda "no nvcc was found; set CUDACXX or CUDA_HOME, or run `dynquant install-cuda` after installing")
endif()
if(NOT nvcc)
  return()
endif()

# A toolkit that is too old, or that refuses the C++ compiler, must not cost the user the CPU kernels too.
execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
if(NOT banner MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.2)
  set(no_cuda "${nvcc} is not from CUDA 12.2 or newer; set CUDACXX, or run `dynquant install-cuda` after installing")
  return()
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
  set(CMAKE_CUDA_HOST_COMPILER "$ENV{CUDAHOSTCXX}")
elseif(NOT CMAKE_CUDA_HOST_COMPILER AND NOT "$ENV{CXX}" STREQUAL "")
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
set(host "")
if(CMAKE_CUDA_HOST_COMPILER)
  set(host -ccbin ${CMAKE_CUDA_HOST_COMPILER})
endif()
separate_arguments(flags NATIVE_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
file(WRITE ${CMAKE_BINARY_DIR}/trial.cu "__global__ void trial() {}\n")
execute_process(COMMAND ${nvcc} ${host} ${flags} -ptx trial.cu WORKING_DIRECTORY ${CMAKE_BINARY_DIR}
                RESULT_VARIABLE failed OUTPUT_VARIABLE complaint ERROR_VARIABLE complaint)
if(failed)
  set(no_cuda "${nvcc} cannot compile; set CUDAHOSTCXX to a C++ compiler that it supports. It said:\n${complaint}")
  return()
endif()

# The nvcc of NVIDIA's wheels looks for its runtime in lib64, but the wheels put it in lib.
cmake_path(APPEND nvcc .. .. lib OUTPUT_VARIABLE libraries)
cmake_path(NORMAL_PATH libraries)
if(EXISTS "${libraries}/libcudart_static.a")
  set(CMAKE_CUDA_FLAGS "$ENV{CUDAFLAGS} $CACHE{CMAKE_CUDA_FLAGS} \"-L${libraries}\"")
  add_link_options("-L${libraries}")
endif()

set(CMAKE_CUDA_COMPILER ${nvcc})
set(no_cuda "")
