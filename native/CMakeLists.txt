cmake_minimum_required(VERSION 3.18)
project(kernelserve LANGUAGES CXX)

set(KERNELSERVE_ONEDNN_ROOT "" CACHE PATH "Link the oneDNN under this prefix; bundle none")
option(KERNELSERVE_WERROR "Treat warnings as errors" OFF)
set(KERNELSERVE_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF) # it would mix the instruction sets of the microkernels

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED)
find_package(Threads REQUIRED)

include_directories(.)
add_compile_options(-Wall -Wextra -Wshadow -Werror=switch)
if(KERNELSERVE_WERROR)
  add_compile_options(-Werror)
endif()
if(KERNELSERVE_SANITIZE)
  set(sanitizers -fsanitize=${KERNELSERVE_SANITIZE} -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS core/*.cpp kernels/*.cpp bindings/*.cpp)
pybind11_add_module(_native NO_EXTRAS ${sources} microkernels/dispatch.cpp)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX Threads::Threads)
install(TARGETS _native DESTINATION kernelserve)

# Eigen is only headers. PyPI's cmeel-eigen puts them under a folder of sys.path.
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';')"
                OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE)
unset(eigen_headers CACHE)
find_path(eigen_headers unsupported/Eigen/SpecialFunctions PATHS ${python_path}
          PATH_SUFFIXES cmeel.prefix/include/eigen3 NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
if(NOT eigen_headers)
  message(FATAL_ERROR "Eigen was not found. With --no-build-isolation, pip install cmeel-eigen.")
endif()

install(FILES EIGEN-NOTICE DESTINATION kernelserve)
set_source_files_properties(kernels/signal/fft.cpp PROPERTIES COMPILE_OPTIONS "-isystem${eigen_headers}")

# Eigen's sine sets this for itself, and GCC inlines nothing into it that was built otherwise.
set_source_files_properties(microkernels/library.cpp PROPERTIES COMPILE_OPTIONS -ftrapping-math)

# The microkernels are compiled once for each instruction set, and one is picked at run time.
function(add_microkernels isa)
  add_library(microkernels_${isa} OBJECT microkernels/microkernels.cpp microkernels/library.cpp)
  target_include_directories(microkernels_${isa} SYSTEM PRIVATE "${eigen_headers}")
  target_compile_definitions(microkernels_${isa} PRIVATE KERNELSERVE_TARGET=${isa})
  target_compile_options(microkernels_${isa} PRIVATE -fopenmp-simd -fno-math-errno -fno-trapping-math
                                              -ffp-contract=fast ${ARGN})
  target_link_libraries(_native PRIVATE microkernels_${isa})
endfunction()

add_microkernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_microkernels(avx2 -mavx2 -mfma -mf16c)
  add_microkernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
endif()

include(onednn.cmake)
