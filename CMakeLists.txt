# Builds deeptlf_runtime._native and, given a TORCH_ROOT, deeptlf_kernels._C.
cmake_minimum_required(VERSION 3.24)
project(deeptlf_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_RPATH ON) # importing torch loads its library first
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wno-psabi>")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_path(PYBIND11_INCLUDE pybind11/pybind11.h HINTS ${PYBIND11_ROOT}/include REQUIRED)
include_directories(SYSTEM ${PYBIND11_INCLUDE})

# Compiles the sources once for each instruction set, into a library of the given name.
# Never -march=native or fast-math: the modules must run anywhere, and NaN decides routes.
function(add_kernels name)
  set(sets baseline) # first, so the linker keeps its copy of any shared inline function
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND sets avx2 avx512)
  endif()
  set(avx2 -mavx2 -mfma)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "DEFINE")
  foreach(set ${sets})
    add_library(${name}_${set} OBJECT ${arg_UNPARSED_ARGUMENTS})
    target_compile_definitions(${name}_${set} PRIVATE DEEPTLF_ISA=${set} ${arg_DEFINE})
    target_compile_options(${name}_${set} PRIVATE -ffp-contract=fast ${${set}})
    set(${name}_${set} $<TARGET_OBJECTS:${name}_${set}> PARENT_SCOPE)
  endforeach()
endfunction()

add_kernels(forests csrc/cpu/hard_forest.cpp csrc/cpu/tree_shap.cpp)
add_kernels(runtime csrc/cpu/kernels.cpp DEFINE DEEPTLF_RUNTIME)
python_add_library(_native MODULE WITH_SOABI
  csrc/core/flatten.cpp csrc/cpu/dispatch.cpp csrc/core/label_hash.cpp csrc/python/cells.cpp
  csrc/python/derived.cpp csrc/python/hard_forest.cpp csrc/python/links.cpp csrc/python/module.cpp
  csrc/python/records.cpp csrc/python/tree_shap.cpp
  ${forests_baseline} ${runtime_baseline} ${forests_avx2} ${runtime_avx2}
  ${forests_avx512} ${runtime_avx512})
target_link_libraries(_native PRIVATE Threads::Threads)
if(NOT TORCH_ROOT)
  return()
endif()

add_kernels(networks
  csrc/cpu/dense.cpp csrc/cpu/encode.cpp csrc/cpu/features.cpp csrc/cpu/gates.cpp
  csrc/cpu/kernels.cpp csrc/cpu/leaf_weights.cpp csrc/cpu/neurotree.cpp csrc/cpu/program.cpp
  csrc/cpu/soft_forest.cpp csrc/cpu/tree_linear.cpp csrc/cpu/unpack.cpp)
# Interleaves a node's sigmoids, whose chains are otherwise too long for the processor to overlap.
set_source_files_properties(csrc/cpu/soft_forest.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

# The module uses PyTorch's stable ABI alone, so one build runs on every supported release.
find_library(TORCH_CPU torch_cpu PATHS ${TORCH_ROOT}/lib NO_DEFAULT_PATH REQUIRED)
python_add_library(_C MODULE WITH_SOABI
  csrc/cpu/dispatch.cpp csrc/torch/module.cpp csrc/torch/program.cpp
  csrc/torch/encode.cpp csrc/torch/hard_forest.cpp csrc/torch/soft_forest.cpp
  csrc/torch/soft_trees.cpp csrc/torch/training.cpp csrc/torch/tree_linear.cpp
  csrc/torch/tree_shap.cpp
  ${forests_baseline} ${networks_baseline} ${forests_avx2} ${networks_avx2}
  ${forests_avx512} ${networks_avx512})
target_include_directories(_C SYSTEM PRIVATE ${TORCH_ROOT}/include)
target_compile_definitions(_C PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(_C PRIVATE ${TORCH_CPU} ${CMAKE_DL_LIBS} Threads::Threads)

include(csrc/cuda/nvcc.cmake)
if(NVCC)
  include(csrc/cuda/architectures.cmake)
  set(CMAKE_CUDA_COMPILER ${NVCC})
  enable_language(CUDA)
  set_target_properties(_C PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  target_sources(_C PRIVATE
    csrc/cuda/encode.cu csrc/cuda/hard_forest.cu csrc/cuda/soft_forest.cu csrc/cuda/tree_linear.cu
    csrc/cuda/tree_shap.cu csrc/cuda/unpack.cu)
  target_compile_definitions(_C PRIVATE DEEPTLF_CUDA=1)
else()
  target_compile_definitions(_C PRIVATE DEEPTLF_CUDA=0)
endif()
