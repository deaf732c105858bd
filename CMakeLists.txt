# Builds the two native parts of the wheel: the router and the CPU kernels.
cmake_minimum_required(VERSION 3.24...4.5)
project(graft LANGUAGES CXX)

option(GRAFT_BUILD_ROUTER "Off where the router is built apart, as in the Dockerfile" ON)

if(GRAFT_BUILD_ROUTER)
  find_program(CARGO cargo HINTS "$ENV{HOME}/.cargo/bin")
  if(NOT CARGO)
    message(FATAL_ERROR "Graft's router needs Rust: install it from https://rustup.rs")
  endif()

  set(crate "${PROJECT_SOURCE_DIR}/router")
  set(target_dir "$ENV{CARGO_TARGET_DIR}")
  if(NOT target_dir)
    set(target_dir target)
  endif()
  cmake_path(ABSOLUTE_PATH target_dir BASE_DIRECTORY "${crate}")

  # Cargo knows what is out of date, so it is always asked.
  add_custom_target(router ALL
    COMMAND "${CARGO}" build --release --locked --target-dir "${target_dir}"
    WORKING_DIRECTORY "${crate}"
    USES_TERMINAL VERBATIM)
  install(PROGRAMS "${target_dir}/release/graft-router" DESTINATION "${SKBUILD_SCRIPTS_DIR}")
endif()

add_subdirectory(server/csrc)
