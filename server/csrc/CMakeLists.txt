# The same sources make one Python module for each instruction set. Separate modules keep the
# linker from sharing an inline function that was compiled for a newer CPU.
if(NOT COMMAND nanobind_add_module)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
endif()
find_package(Threads REQUIRED)

function(add_variant variant)
  set(module _${variant})
  nanobind_add_module(${module} NOMINSIZE
    module.cpp base/thread_pool.cpp matmul/integer_panel.cpp matmul/matrix.cpp matmul/quantized_panel.cpp
    matmul/widened_panel.cpp ops/attention.cpp ops/embedding.cpp ops/linear.cpp ops/moe.cpp ops/pointwise.cpp
    ops/recurrent.cpp ops/sampling.cpp)
  target_include_directories(${module} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_features(${module} PRIVATE cxx_std_20)
  target_compile_definitions(${module} PRIVATE GRAFT_MODULE=${module} GRAFT_VARIANT=${variant})
  # The compiler must not fuse a sum in one tile shape and leave it in another.
  target_compile_options(${module} PRIVATE -ffp-contract=off -Wall -Wextra ${ARGN})
  target_link_libraries(${module} PRIVATE Threads::Threads)
  install(TARGETS ${module} LIBRARY DESTINATION graft_server/kernels/cpu)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_variant(avx2 ${avx2})
  add_variant(avx512 ${avx512})
  add_variant(avx512bf16 ${avx512} -mavx512bf16 -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_variant(neon)
  add_variant(neondot -march=armv8.2-a+dotprod)
else()
  message(WARNING "No CPU kernels for ${CMAKE_SYSTEM_PROCESSOR}: Graft will use plain torch")
endif()
