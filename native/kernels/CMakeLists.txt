nanobind_add_module(_kernels NB_STATIC NOMINSIZE NOSTRIP
  assistant.cpp attention.cpp gated_delta.cpp embedding.cpp moe.cpp module.cpp pool.cpp
  head_matrices.cpp indexer.cpp latent_attention.cpp matrix.cpp paged.cpp sparse_attention.cpp
  rope.cpp runner.cpp sampler.cpp variants.cpp)
set(kernel_options -O2 -Wall -Wextra -fno-math-errno)
target_include_directories(_kernels PRIVATE "${PROJECT_SOURCE_DIR}/src/headrace/experts")
target_compile_options(_kernels PRIVATE ${kernel_options})
target_link_libraries(_kernels PRIVATE Threads::Threads)
set_source_files_properties(module.cpp PROPERTIES COMPILE_OPTIONS -O1)
install(TARGETS _kernels LIBRARY DESTINATION headrace/backends/cpu)

# The vector kernels are compiled once for each instruction set; variants.cpp chooses at run time.
function(add_variant name)
  string(TOUPPER ${name} upper_name)
  add_library(kernels_${name} OBJECT vector/variant.cpp)
  set_target_properties(kernels_${name} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_include_directories(kernels_${name} PRIVATE .)
  target_compile_definitions(kernels_${name} PRIVATE HEADRACE_VARIANT=${name} HEADRACE_${upper_name})
  target_compile_options(kernels_${name} PRIVATE ${kernel_options} -ffp-contract=fast ${ARGN})
  target_link_libraries(_kernels PRIVATE kernels_${name})
endfunction()

add_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_variant(avx2 -march=haswell)
  # GCC 12 warns about the deliberately undefined vectors in its own AVX-512 headers.
  add_variant(avx512 -march=cascadelake -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_variant(neon -march=armv8.2-a+dotprod)
endif()
